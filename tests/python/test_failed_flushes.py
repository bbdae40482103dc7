"""A flush that fails reaches the user, and its job and its node stay."""

import secrets
import shutil
import signal
import threading
from types import SimpleNamespace

import click
import nodeferry
import pytest
import ray
from distributed import Client
from nodeferry import Cluster
from nodeferry.dask import NodeCluster
from nodeferry.ray import _run
from nodeferry.ray._workers import Workers
from pyarrow.fs import LocalFileSystem

from hosts import LOCAL, host_of, server
from launcher import WORKER, open_provider
from pods import PYTHON, wait_for

DORMANT = {"every": "1h"}
WRITE = ["sh", "-c", "mkdir -p out && echo last >out/log"]


@pytest.fixture
def config():
    return LOCAL | {"cluster": f"test-{secrets.token_hex(4)}"}


@pytest.fixture
def cluster(config):
    with Cluster(config) as cluster:
        yield cluster
        cluster.down(force=True)


@pytest.fixture
def obstacle(tmp_path):
    """A file where a job needs a folder."""
    path = tmp_path / "parent"
    path.touch()
    return path


@pytest.fixture
def stopped_trial(config, cluster, obstacle, tmp_path, monkeypatch):
    """A run with one trial, which has ended and whose first flush has failed."""
    monkeypatch.setattr(_run, "_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "driver")
    [node] = cluster.up({"worker": 1})
    cluster.exec(node, WRITE, check=True)
    ended = threading.Event()
    ended.set()
    attempt = SimpleNamespace(
        name="trial",
        place=lambda: (node.id, "ray-node", "out", str(obstacle / "trial")),
        ends_within=ended.wait,
        wait=ended.wait,
    )
    files = SimpleNamespace(storage_filesystem=LocalFileSystem(), experiment_fs_path=str(tmp_path))
    job = {"policy": "periodic", "policy_config": DORMANT}
    run = _run.Run(files, Workers(config, None), None, job, staging="")
    run._spawn("the sync", lambda: run._sync(attempt))
    wait_for(lambda: run.errors)
    return run


def test_a_trials_job_outlasts_a_failed_flush_which_stays_reported(stopped_trial, obstacle):
    obstacle.unlink()
    wait_for((obstacle / "trial/log").exists)
    stopped_trial.finish()
    assert "the flush of trial failed" in stopped_trial.errors[0]


def test_a_trial_that_never_flushes_guards_its_node_and_is_reported_at_the_end(
    stopped_trial, cluster, caplog
):
    with pytest.raises(nodeferry.TransferError, match="not every node was terminated"):
        cluster.down()
    stopped_trial.finish()
    assert "the last flush failed" in stopped_trial.errors[-1]
    assert "may not all be home" in caplog.records[-1].getMessage()


def test_stop_job_raises_and_keeps_the_job(cluster, obstacle):
    [node] = cluster.up({"worker": 1})
    cluster.exec(node, WRITE, check=True)
    cluster.start_job("logs", "*:out", obstacle / "logs", policy_config=DORMANT)
    with pytest.raises(nodeferry.TransferError, match="Not a directory"):
        cluster.stop_job("logs")
    obstacle.unlink()
    cluster.stop_job("logs")
    assert (obstacle / "logs/log").read_text() == "last\n"


def test_close_raises_the_failed_flush_of_an_earlier_host(config, cluster, obstacle):
    [node] = cluster.up({"worker": 1})
    cluster.exec(node, WRITE, check=True)
    other = Cluster(config)
    other.start_job("logs", "*:out", obstacle / "logs", policy_config=DORMANT)
    first = host_of(other)
    first.send_signal(signal.SIGTERM)
    assert first.wait(60) == 1
    obstacle.unlink()
    other.flush()
    with pytest.raises(nodeferry.TransferError, match="Not a directory"):
        other.close()
    other.close()


def test_a_failed_hop_is_raised_even_if_its_node_is_terminated(monkeypatch):
    """The reply is that for a node which had ended with files unsent."""
    hop = {"job": "logs", "node": "gone", "error": "it ended with files unsent"}
    reply = [{"id": "gone", "found": True, "terminated": True, "error": None, "flushed": [hop]}]
    with open_provider({"plugin": "local"}) as provider, monkeypatch.context() as patch:
        patch.setattr(provider._cluster, "_call", lambda _, path, *__: reply * (path == "/down"))
        with pytest.raises(nodeferry.TransferError, match="logs: gone: it ended"):
            provider._cluster.down(["gone"])
        with pytest.raises(nodeferry.Error, match="logs: gone: it ended"):
            provider.terminate_nodes(["gone"])


def test_ray_down_spares_workers_if_no_head_can_flush_them():
    with open_provider({"plugin": "local"}, sync={"out": {"from": "*:out", "to": "out"}}) as user:
        workers = list(user.create_node({}, WORKER | {"ray-runtime-config": "a"}, 1))
        with pytest.raises(click.ClickException, match="no head is running"):
            user.terminate_nodes(workers)
        assert user.non_terminated_nodes({}) == workers


def test_dasks_close_raises_and_spares_the_node(cluster, tmp_path):
    dask = NodeCluster(cluster, n_workers=1, host="127.0.0.1", python=PYTHON)
    with Client(dask) as client:
        client.wait_for_workers(1, 120)
    [node] = cluster.nodes()
    cluster.start_job("logs", "*:out", tmp_path / "parent/logs", policy_config=DORMANT)
    cluster.flush()
    shutil.rmtree(tmp_path / "parent", ignore_errors=True)
    (tmp_path / "parent").touch()
    cluster.exec(node, WRITE, check=True)
    with pytest.raises(nodeferry.TransferError, match=f"nodeferry down {node.id}"):
        dask.close()
    (tmp_path / "parent").unlink()
    cluster.down()
    assert (tmp_path / "parent/logs/log").read_text() == "last\n"


def test_a_mapping_stops_no_job_on_a_server(config, tmp_path):
    with server(tmp_path) as served:
        access = {"server": served.url, "token": served.token("write")}
        Cluster(config | {"sync": {"theirs": {"from": "*:out", "to": "out"}}}, **access)
        assert [job.name for job in Cluster(config, **access).jobs()] == ["theirs"]
