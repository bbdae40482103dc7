"""`Cluster` does the same through a private host and through a server."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from types import MappingProxyType

import nodeferry
import pytest
from nodeferry import Cluster

from hosts import LOCAL, server
from pods import busybox_pod, kubernetes_config, pod_names, start_pod, wait_for

BYTES = random.Random(1).randbytes(300_000) + b"\r\n\0\x04\xff"


@pytest.fixture(scope="module", params=["private host", "server"])
def cluster(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    if request.param == "private host":
        with Cluster(LOCAL) as cluster:
            cluster.up({"worker": 2})
            cluster.results = folder
            yield cluster
            cluster.down()
        return
    with server(folder, folder=str(folder / "files")) as served:
        cluster = Cluster(LOCAL, server=served.url, token=served.token("write"))
        cluster.up({"worker": 2})
        cluster.results = folder / "files"
        yield cluster
        cluster.down()


def test_exec_gives_exact_bytes_and_the_exit_code(cluster):
    node = cluster.nodes()[0]
    ended = cluster.exec(node, ["sh", "-c", "cat; printf oops >&2; exit 7"], stdin=BYTES)
    assert ended == nodeferry.Completed(7, BYTES, b"oops")


def test_arguments_stay_text(cluster):
    words = ["$(touch x); *", "a b\n", "-n", "é", ""]
    ended = cluster.exec(cluster.nodes()[0], ["printf", "%s\\0", *words], check=True)
    assert ended.stdout.decode().split("\0")[:-1] == words


def test_many_threads_each_get_their_own_answer(cluster):
    nodes = cluster.nodes()

    def echo(number):
        return cluster.exec(nodes[number % 2], ["cat"], stdin=b"%d" % number).stdout

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(echo, range(40))) == [b"%d" % number for number in range(40)]


def test_copies_and_syncs_go_both_ways(cluster, tmp_path):
    node, here, back = cluster.nodes()[0], tmp_path / "he:re", tmp_path / "back"
    here.mkdir()
    (here / "model.bin").write_bytes(BYTES)
    (here / "skip.tmp").write_text("no")
    assert cluster.sync_up(node, here, "data", exclude="*.tmp").bytes == len(BYTES)
    assert cluster.sync_up(node, here, "data", exclude=["*.tmp"]).files == 0
    cluster.copy_to(node, here / "model.bin", "data/second.bin")
    cluster.copy_from(node, "data/second.bin", tmp_path / "second.bin")
    assert (tmp_path / "second.bin").read_bytes() == BYTES

    back.mkdir()
    (back / "stale").write_text("old")
    assert cluster.sync_down(node, "data", back, delete=True).deleted == 1
    assert sorted(os.listdir(back)) == ["model.bin", "second.bin"]


def test_a_job_is_listed_flushed_and_stopped(cluster):
    node, home = cluster.nodes()[0], cluster.results / "out"
    cluster.start_job("logs", "*:out", home if cluster._api.host else "out")
    cluster.exec(node, ["sh", "-c", "mkdir out && echo one >out/log"], check=True)
    cluster.flush()
    assert (home / "log").read_text() == "one\n"
    [job] = cluster.jobs()
    assert (job.name, job.policy, job.watching) == ("logs", "checkpoints", True)
    assert next(hop for hop in job.hops if hop.node == node.id).last_success

    cluster.exec(node, ["sh", "-c", "echo two >>out/log"], check=True)
    cluster.stop_job("logs")
    assert (home / "log").read_text() == "one\ntwo\n"
    assert cluster.jobs() == []


def test_nodes_are_created_tagged_and_ended(cluster):
    [node] = cluster.create("worker", config=MappingProxyType({}), tags={"stage": "a b=c&d"})
    cluster.tag(node, {"extra": "é"})
    [found] = cluster.nodes({"stage": "a b=c&d"})
    assert (found.id, found.type, found.tags["extra"]) == (node.id, "worker", "é")
    assert len({found, cluster.find(node.id)}) == 1
    cluster.down([node])
    assert node.id not in [each.id for each in cluster.nodes()]


def test_each_failure_has_its_type(cluster, tmp_path):
    node = cluster.nodes()[0]
    with pytest.raises(nodeferry.NotFoundError, match="nobody"):
        cluster.find("nobody")
    with pytest.raises(nodeferry.NotFoundError, match="nobody"):
        cluster.copy_from("nobody", "x", tmp_path)
    with pytest.raises(nodeferry.UsageError, match="list of words"):
        cluster.exec(node, "ls -l")
    with pytest.raises(nodeferry.UsageError, match="worker"):
        cluster.up({"wroker": 1})
    with pytest.raises(nodeferry.UsageError, match="JSON"):
        cluster.tag(node, {"stage": object()})
    with pytest.raises(nodeferry.TransferError, match="absent"):
        cluster.copy_from(node, "absent", tmp_path)
    with pytest.raises(nodeferry.CommandError, match="exited with 3") as failed:
        cluster.exec(node, ["sh", "-c", "echo why >&2; exit 3"], check=True)
    assert failed.value.completed.stderr == b"why\n"


def test_a_server_refuses_by_token_and_by_quota(tmp_path):
    with server(tmp_path, quotas={"nodes": 1}) as served:
        cluster = Cluster(LOCAL, server=served.url, token=served.token("write"))
        with pytest.raises(nodeferry.QuotaError) as refused:
            cluster.up({"worker": 2})
        assert refused.value.quota == "nodes"
        with pytest.raises(nodeferry.UsageError, match="not 'other'"):
            Cluster(LOCAL, server=served.url, name="other")
        reader = Cluster(server=served.url, token=served.token("read"))
        assert reader.name == "test"
        with pytest.raises(nodeferry.DeniedError, match="role"):
            reader.up({"worker": 1})
        with pytest.raises(nodeferry.DeniedError, match="token"):
            Cluster(server=served.url, token="wrong")
    with pytest.raises(nodeferry.HostError, match="cannot reach"):
        cluster.nodes()


def test_a_token_never_travels_in_clear():
    with pytest.raises(nodeferry.UsageError, match="https"):
        Cluster(server="http://ferry.invalid", token="secret")


def test_a_wrong_config_file_is_named_with_its_line(tmp_path):
    (tmp_path / "wrong.yaml").write_text("cluster: test\nprovder: {plugin: local}\n")
    with pytest.raises(nodeferry.UsageError, match=r"wrong\.yaml.*2.*provider"):
        Cluster(tmp_path / "wrong.yaml").nodes()


def test_pods_need_no_config_file(namespace, tmp_path):
    start_pod(namespace, "mine", busybox_pod(), {"app": "ray"})
    start_pod(namespace, "other", busybox_pod())
    with Cluster(namespace=namespace, selector="app=ray") as cluster:
        [node] = cluster.nodes()
        assert cluster.find(f"tcp://{node.internal_addresses[0]}:4021").id == "mine"
        cluster.exec(node, ["sh", "-c", "cat >/tmp/blob"], stdin=BYTES, check=True)
        cluster.copy_from(node.internal_addresses[0], "/tmp/blob", tmp_path / "blob")
        assert (tmp_path / "blob").read_bytes() == BYTES
        with pytest.raises(nodeferry.Error, match="does not terminate"):
            cluster.down()
    assert sorted(pod_names(namespace)) == ["mine", "other"]


def test_pods_are_made_from_a_mapping(namespace):
    with Cluster(kubernetes_config(namespace, worker=busybox_pod())) as cluster:
        [node] = cluster.up({"worker": 1})
        assert node.state == "running"
        cluster.down()
    wait_for(lambda: not pod_names(namespace))
