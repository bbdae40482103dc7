"""`describe` and `NodeCluster`, with a real scheduler and with workers in pods."""

import dataclasses
import os
import pickle
import random
import socket
import subprocess
import time

import dask.config
import nodeferry
import pytest
from distributed import Client, Event, wait
from nodeferry.dask import NodeCluster, describe, keep_history

from hosts import LOCAL
from pods import NODE_ADDRESS, PYTHON, kubernetes_config, pod_names, python_pod, start_pod, wait_for

pytestmark = pytest.mark.oldest

OPTIONS = {"nthreads": 1, "memory_limit": 0, "dashboard": False}


def by_value(function):
    """Workers cannot import this file."""
    function.__module__ = "__main__"
    return function


@by_value
def hold(name):
    with open("/tmp/model.bin", "wb") as file:
        file.write(random.Random(1).randbytes(1 << 20))
    Event(f"{name} began").set()
    Event(name).wait()


@by_value
def nap():
    time.sleep(0.2)
    return socket.gethostname()


@by_value
def fail():
    raise ValueError("<b>no\x1b[31m good</b>")


def node_cluster(namespace, **options):
    config = kubernetes_config(namespace, worker=python_pod())
    return NodeCluster(config, host=NODE_ADDRESS, python=PYTHON, worker_options=OPTIONS, **options)


@pytest.fixture(scope="module")
def client(module_namespace):
    with node_cluster(module_namespace, n_workers=1) as dask, Client(dask) as client:
        client.wait_for_workers(1, 120)
        yield client


def test_a_finished_future_has_its_duration_and_pod(client):
    future = client.submit(nap, key=("nap", 1))
    pod = future.result()
    [task] = describe(future)
    assert (task.key, task.state, task.node.id) == (("nap", 1), "finished", pod)
    assert task.worker == next(iter(client.nthreads()))
    assert task.duration >= 0.2
    assert (task.exception, task.traceback, task.caused_by, task.dead_worker) == (None,) * 4
    # pandas makes its rows so.
    assert dataclasses.asdict(task)["node"]["id"] == pod
    assert {pickle.loads(pickle.dumps(task))} == {task}


def test_running_and_waiting_are_told_apart_and_the_pod_is_reached(client, tmp_path):
    running = client.submit(hold, "first")
    Event("first began").wait()
    queued, dependent = client.submit(nap, pure=False), client.submit(str, running)
    tasks = describe([running, queued, dependent])
    assert [task.state for task in tasks] == ["running", "waiting", "waiting"]
    assert [task.duration is None for task in tasks] == [False, True, True]
    assert tasks[0].exec(["hostname"]).stdout.decode().strip() == tasks[0].node.id
    tasks[0].copy_from("/tmp/model.bin", tmp_path / "model.bin")
    assert (tmp_path / "model.bin").read_bytes() == random.Random(1).randbytes(1 << 20)
    with pytest.raises(nodeferry.NotFoundError, match="no known worker"):
        tasks[2].exec(["true"])
    Event("first").set()
    wait([running, queued, dependent])


def test_an_inherited_failure_names_its_source_and_prints_as_text(client):
    source = client.submit(fail)
    heir = client.submit(str, source)
    wait(heir)
    tasks = failed, inherited = describe([source, heir])
    assert (failed.state, failed.caused_by, inherited.state) == ("failed", None, "failed")
    assert "ValueError" in failed.exception and "in fail" in failed.traceback
    assert failed.node and failed.duration is not None
    assert (inherited.caused_by, inherited.exception) == (source.key, failed.exception)
    assert (inherited.worker, inherited.node, inherited.duration) == (None, None, None)

    assert str(tasks).split()[:2] == ["KEY", "STATE"]
    assert f"caused by {source.key}" in str(tasks) and "\x1b" not in str(tasks)
    assert "&lt;b&gt;no" in tasks._repr_html_() and "<b>" not in tasks._repr_html_()


def test_a_cancelled_future_keeps_the_pod_where_it_may_still_run(client):
    running = client.submit(hold, "second")
    Event("second began").wait()
    never = client.submit(str, running)
    # In older versions a cancellation can overtake the submission, which then holds `running`.
    wait_for(lambda: never.key in client.cluster.scheduler.tasks)
    client.cancel([running, never])
    wait_for(lambda: running.key not in client.cluster.scheduler.tasks)
    tasks = describe([running, never])
    Event("second").set()
    assert [(task.state, bool(task.node)) for task in tasks] == [
        ("cancelled", True),
        ("cancelled", False),
    ]


def test_only_the_history_knows_a_released_task(client):
    def released():
        future = client.submit(nap, pure=False)
        key, _ = future.key, future.result()
        future.release()
        wait_for(lambda: key not in client.cluster.scheduler.tasks)
        return describe([key], client=client)[0]

    client.unregister_scheduler_plugin("nodeferry-history")
    unknown = released()
    assert (unknown.state, unknown.duration, unknown.node) == (None, None, None)
    keep_history(client)
    known = released()
    assert known.state == "finished" and known.duration >= 0.2 and known.node


def test_many_futures_take_one_listing(client, monkeypatch):
    futures = client.map(abs, range(200))
    wait(futures)
    api, calls = client.cluster.cluster._api, []
    real = api.call
    monkeypatch.setattr(api, "call", lambda *call: calls.append(call[0]) or real(*call))
    tasks = describe(futures)
    assert calls == ["GET"]
    assert [task.key for task in tasks] == [future.key for future in futures]
    assert str(tasks).endswith("and 150 more")


@by_value
def gorge():
    blocks = []
    while True:
        blocks.append(os.urandom(1 << 20) * 16)


def test_a_worker_that_ran_out_of_memory_shows_its_pods_reason(namespace):
    """On a cluster that nodeferry did not make, and whose scheduler does not have it."""
    scheduler = [PYTHON, "-m", "distributed.cli.dask_scheduler", "--no-dashboard"]
    strict = {"DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "0"}
    start_pod(namespace, "scheduler", python_pod(command=scheduler, env=strict))
    with nodeferry.Cluster(namespace=namespace) as cluster:
        address = f"tcp://{cluster.find('scheduler').internal_addresses[0]}:8786"
        worker = [PYTHON, "-m", "distributed.cli.dask_worker", address, "--no-nanny"]
        worker += ["--no-dashboard", "--memory-limit=0"]
        start_pod(namespace, "greedy", python_pod(command=worker, memory="400Mi"))
        with Client(address, timeout=90) as client:
            keep_history(client)
            source = client.submit(gorge)
            heir = client.submit(str, source)
            wait(heir, 120)
            wait_for(lambda: any(node.reason for node in cluster.nodes(terminated=True)))
            killed, inherited = tasks = describe([source, heir], cluster)
    assert (killed.state, killed.node.id, killed.reason) == ("failed", "greedy", "OOMKilled")
    assert "KilledWorker" in killed.exception and killed.dead_worker == killed.worker
    assert (inherited.caused_by, inherited.reason) == (source.key, "OOMKilled")
    assert "worker died (OOMKilled)" in str(tasks)


def test_adapt_adds_pods_under_load_and_removes_them(namespace):
    with node_cluster(namespace) as dask, Client(dask) as client:
        dask.adapt(minimum=0, maximum=2, interval="200ms", wait_count=5, target_duration="100ms")
        futures = client.map(hold, ["a", "b"]) + client.map(abs, range(4))
        wait_for(lambda: len(client.nthreads()) == 2)
        assert len(pod_names(namespace)) == 2
        Event("a").set()
        Event("b").set()
        wait(futures)
        client.cancel(futures)
        wait_for(lambda: not pod_names(namespace))


def local_cluster(cluster=LOCAL, python=PYTHON, **options):
    return NodeCluster(cluster, host="127.0.0.1", python=python, worker_options=OPTIONS, **options)


def local_nodes():
    with nodeferry.Cluster(LOCAL) as cluster:
        return cluster.nodes()


def test_scale_and_close_on_local_nodes():
    with local_cluster() as dask:
        with Client(dask) as client:
            dask.scale(2)
            client.wait_for_workers(2, 120)
            futures = [client.submit(nap, workers=[at], pure=False) for at in client.nthreads()]
            wait(futures)
            nodes = {node.id for node in dask.cluster.nodes()}
            assert {task.node.id for task in describe(futures)} == nodes and len(nodes) == 2
        dask.scale(1)
        wait_for(lambda: len(dask.cluster.nodes()) == 1)
    assert local_nodes() == []
    with pytest.raises(nodeferry.UsageError, match="closed"):
        dask.cluster.nodes()


@by_value
def pause(name):
    Event(f"{name} began").set()
    Event(name).wait()


def test_history_follows_a_stolen_task_and_takes_no_retirement_for_a_death():
    with local_cluster(n_workers=2) as dask, Client(dask) as client:
        client.wait_for_workers(2, 120)
        busy, idle = client.nthreads()
        prefer = {"workers": [busy], "allow_other_workers": True}
        first = client.submit(pause, "first", **prefer)
        Event("first began").wait()
        stolen = client.submit(nap, key="stolen", **prefer)
        stolen.result(60)
        assert "confirm" in dask.scheduler.extensions["stealing"].story("stolen")[-1]
        assert describe(stolen)[0].worker == idle

        client.retire_workers([busy], close_workers=False)
        Event("first").set()
        wait(first, 60)
        [task] = describe(first)
        assert (task.state, task.worker, task.dead_worker) == ("finished", idle, None)


def test_a_future_that_the_scheduler_has_yet_to_hear_of_is_waiting(client, monkeypatch):
    earlier = client.submit(abs, -1, key="again")
    wait(earlier)
    earlier.release()
    wait_for(lambda: "again" not in client.cluster.scheduler.tasks)
    with monkeypatch.context() as patch:
        held = []
        patch.setattr(client, "_send_to_scheduler", held.append)
        future = client.submit(abs, -2, key="again")
        [task] = describe(future)
    assert (task.state, task.duration, task.worker) == ("waiting", None, None)
    for message in held:
        client._send_to_scheduler(message)
    assert future.result(60) == 2


def test_the_node_of_a_worker_that_never_joined_is_ended(caplog):
    hasty = dask.config.set({"distributed.deploy.lost-worker-timeout": "100ms"})
    with hasty, local_cluster(python="no-such-python", n_workers=1) as cluster:
        wait_for(lambda: "no-such-python" in caplog.text and not cluster.cluster.nodes())
        assert cluster.requested == set()


def test_a_wrong_node_type_is_raised():
    with pytest.raises(nodeferry.UsageError, match="worker"):
        local_cluster(node_type="wroker", n_workers=1)


UNCLOSED = f"""
from distributed import Client
from nodeferry.dask import NodeCluster
cluster = NodeCluster({LOCAL}, n_workers=1, host="127.0.0.1", python={PYTHON!r})
Client(cluster).wait_for_workers(1, 120)
"""


def test_a_program_that_never_closes_its_cluster_leaves_no_node():
    subprocess.run([PYTHON, "-c", UNCLOSED], check=True)
    assert local_nodes() == []
