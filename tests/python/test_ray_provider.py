"""Ray's provider interface, called as Ray calls it."""

import inspect
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import pytest
from nodeferry import Cluster, DeniedError, Error, HostError, UsageError
from nodeferry.ray import NodeProvider
from ray.autoscaler import node_provider
from ray.autoscaler._private.autoscaler import NonTerminatedNodes
from ray.autoscaler.node_launch_exception import NodeLaunchException

from hosts import LOCAL, host_of, is_alive
from launcher import WORKER, block, open_provider
from pods import busybox_pod, pod_names, wait_for

pytestmark = pytest.mark.oldest

ROGUE = str(Path(__file__).parents[1] / "plugins/components/rogue-provider.wasm")
HEAD = {"ray-node-type": "head"}


@pytest.fixture
def provider():
    with open_provider({"plugin": "local"}, limits={"max_nodes": 12}) as opened:
        yield opened


def intercept(provider, after):
    """Calls `after` with each request, once the host has answered it."""
    call = provider._cluster._call

    def intercepted(method, path, body=None):
        reply = call(method, path, body)
        after(method, path)
        return reply

    provider._cluster._call = intercepted


def test_every_method_of_the_interface_is_there_with_its_parameters():
    for name, theirs in vars(node_provider.NodeProvider).items():
        if not name.startswith("_"):
            assert name in vars(NodeProvider)
            if not isinstance(theirs, property):
                parameters = [
                    list(inspect.signature(getattr(kind, name)).parameters)
                    for kind in (NodeProvider, node_provider.NodeProvider)
                ]
                assert parameters[0] == parameters[1]


def test_a_loop_asks_once_and_sees_its_own_changes_at_once(provider):
    provider._cluster.create(config={})
    with ThreadPoolExecutor(2) as pool:
        made = list(pool.map(lambda _: provider.create_node({}, WORKER, 5), range(2)))
    first, *others = ids = sorted(made[0] | made[1])
    assert not provider.is_readonly()

    requests = []
    intercept(provider, lambda *request: requests.append(request))
    assert sorted(NonTerminatedNodes(provider).worker_ids) == ids and len(ids) == 10
    assert provider.safe_to_scale()
    for id in ids:
        provider.node_tags(id).clear()
        assert provider.node_tags(id).items() >= WORKER.items()
        assert provider.is_running(id) and not provider.is_terminated(id)
    provider.post_process()
    assert requests == [("GET", "/nodes")]

    provider.set_node_tags(first, {"note": "a b" * 30})
    assert provider.node_tags(first)["note"] == "a b" * 30
    assert provider.non_terminated_nodes({"note": "a b" * 30}) == [first]
    provider.terminate_nodes(["no such node", first])
    assert provider.is_terminated(first) and provider.is_terminated("never")
    provider.terminate_node(first)
    assert sorted(provider.non_terminated_nodes({})) == others


def test_a_slow_list_does_not_undo_the_changes_that_overtook_it(provider):
    tagged, ended = provider.create_node({}, WORKER, 2)
    made = {}

    def overtake(method, _):
        if method == "GET" and not made:
            made.update(provider.create_node({}, WORKER, 1))
            provider.set_node_tags(tagged, {"ray-node-status": "up-to-date"})
            provider.terminate_node(ended)

    # As on a head, where terminating lists nothing itself.
    provider._take_leave_of_head = lambda _: None
    intercept(provider, overtake)
    assert provider.non_terminated_nodes({}) == [tagged, *made]
    assert provider.node_tags(tagged)["ray-node-status"] == "up-to-date"


def test_a_launch_whose_answer_is_lost_with_its_host_is_made_once(provider):
    first = host_of(provider._cluster)

    def die(*_):
        if first.poll() is None:
            first.send_signal(signal.SIGKILL)
            first.wait()
            raise HostError("it went away")

    intercept(provider, die)
    made = provider.create_node({}, WORKER, 2)
    assert sorted(provider.non_terminated_nodes({})) == sorted(made) and len(made) == 2


def test_a_refused_or_short_launch_is_rays_launch_exception(provider):
    with pytest.raises(NodeLaunchException, match="max_nodes"):
        provider.create_node({}, WORKER, 13)
    with open_provider({"plugin": ROGUE, "config": {"do": {"nodes": []}}}) as rogue:
        with pytest.raises(NodeLaunchException):
            rogue.create_node({}, WORKER, 3)
        assert rogue.safe_to_scale() is False


def test_pods_have_addresses_and_teardown_takes_those_that_ended(namespace):
    failing = busybox_pod()
    failing["spec"]["restartPolicy"] = "Never"
    failing["spec"]["containers"][0]["command"] = ["false"]
    with open_provider({"plugin": "kubernetes", "config": {"namespace": namespace}}) as provider:
        [living] = provider.create_node(busybox_pod(), WORKER, 1)
        [dead] = provider.create_node(failing, WORKER, 1)
        assert provider.internal_ip(living) is None
        wait_for(
            lambda: provider.non_terminated_nodes({}) == [living] and provider.is_running(living)
        )
        address = provider.internal_ip(living)
        assert provider.external_ip(living) == address and provider.get_node_id(address) == living

        assert sorted(provider.nodes_for_teardown(WORKER)) == sorted([living, dead])
        provider.terminate_nodes([living, dead])
        assert provider.nodes_for_teardown(WORKER) == []
        with pytest.raises(ValueError, match=address):
            provider.get_node_id(address)
    wait_for(lambda: not pod_names(namespace))


def test_resources_come_from_the_provider_unless_they_are_written():
    pod = busybox_pod()
    pod["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "1500m", "memory": "1Gi"}}
    config = {
        "cluster_name": "test",
        "provider": block({"plugin": "kubernetes"}),
        "available_node_types": {"worker": {"node_config": pod, "resources": {"CPU": 8}}},
    }
    filled = NodeProvider.fillout_available_node_types_resources(config)
    assert filled["available_node_types"]["worker"]["resources"] == {"CPU": 8, "memory": 2**30}
    once = NodeProvider.bootstrap_config(filled)
    assert NodeProvider.bootstrap_config(once) == once
    with pytest.raises(UsageError, match="Take out `docker`"):
        NodeProvider.bootstrap_config(config | {"docker": {"container_name": "ray"}})


def test_a_provider_cannot_have_a_file_read_into_its_config(provider, monkeypatch):
    [head] = provider.create_node({}, HEAD, 1)
    runner = provider.get_command_runner("", head, {}, "test", subprocess, True)
    config = {"cluster_name": "test", "provider": provider.provider_config}
    reply = {"config": {"notes": [{"$file": "token"}]}, "node_types": {}}
    with monkeypatch.context() as patch:
        patch.setattr(Cluster, "_call", lambda *_: reply)
        with pytest.raises(DeniedError, match="Do not use this plugin"):
            NodeProvider.bootstrap_config(config | {"available_node_types": {}})
        with pytest.raises(click.ClickException, match="Do not use this plugin"):
            runner.run_init(as_head=True, file_mounts={}, sync_run_yet=True)


def test_up_gives_up_on_a_head_that_ends_while_it_waits(provider):
    [head] = provider.create_node({}, HEAD, 1)
    provider._cluster.down([head])
    assert not provider.is_terminated(head)
    runner = provider.get_command_runner("", head, {}, "test", subprocess, True)
    with pytest.raises(Error):
        runner.run("uptime", timeout=10, run_env="host")
    assert provider.is_terminated(head)


def test_down_terminates_nothing_if_the_head_cannot_flush():
    with open_provider({"plugin": "local"}, sync={"out": {"from": "*:out", "to": "out"}}) as user:
        # It says that it was set up, but has no config.
        nodes = [*user.create_node({}, HEAD | {"ray-runtime-config": "a"}, 1)]
        nodes += user.create_node({}, WORKER, 1)
        with pytest.raises(click.ClickException, match="nothing was terminated"):
            user.terminate_nodes(nodes)
        assert sorted(user.non_terminated_nodes({})) == sorted(nodes)


AUTOSCALER = """
import sys
from nodeferry.ray import NodeProvider
provider = NodeProvider({"on_head": True}, "head")
for line in sys.stdin:
    provider.terminate_nodes(line.split())
    print(provider._watch._process.pid if provider.non_terminated_nodes({}) else 0, flush=True)
"""


def test_an_autoscaler_runs_the_jobs_and_spares_its_head_and_a_node_that_it_cannot_flush(
    home, tmp_path
):
    job = {"from": "*:out", "to": f"{tmp_path}/{{node}}", "policy": {"plugin": "periodic"}}
    config = home / "nodeferry-ray.yaml"
    config.write_text(json.dumps(LOCAL | {"cluster": "head", "sync": {"out": job}}))
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with (
        Cluster(config) as cluster,
        subprocess.Popen([sys.executable, "-c", AUTOSCALER], text=True, **pipes) as autoscaler,
    ):

        def loop(*doomed):
            print(*doomed, file=autoscaler.stdin, flush=True)
            return int(autoscaler.stdout.readline())

        try:
            saved, stuck = (node.id for node in cluster.create(count=2, tags=WORKER))
            [head] = cluster.create(tags=HEAD)
            first = loop()
            wait_for(lambda: cluster.jobs()[0].watching)
            os.kill(first, signal.SIGKILL)
            wait_for(lambda: loop() != first)
            wait_for(lambda: cluster.jobs()[0].watching)

            (tmp_path / stuck).write_text("in the way")
            for node in (saved, stuck):
                cluster.exec(node, ["sh", "-c", "mkdir out; echo 1 >out/result"], check=True)
            watch = loop(head.id, saved, stuck)
            assert {node.id for node in cluster.nodes()} == {head.id, stuck}
            assert (tmp_path / saved / "result").read_text() == "1\n"

            (tmp_path / stuck).unlink()
            autoscaler.kill()
            assert f"{stuck} was spared" in autoscaler.stderr.read()
            wait_for(lambda: not is_alive(watch))
            assert (tmp_path / stuck / "result").read_text() == "1\n"
        finally:
            cluster.down(force=True)
            config.unlink()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"nodeferry": None}, "nodeferry ray-config"),
        ({"head_credentials": ["absent"]}, "must be a list of names"),
        ({"nodeferry": {"provider": {"plugin": "local"}, "limts": {}}}, "limts"),
    ],
)
def test_a_wrong_provider_block_names_its_fault(change, fault):
    with pytest.raises(UsageError, match=fault):
        NodeProvider(block({"plugin": "local"}) | change, "test")
