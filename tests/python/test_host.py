"""The private host's life."""

import gc
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nodeferry
import pytest
from nodeferry import Cluster, _host

from hosts import LOCAL, host_of, is_alive
from pods import wait_for


@pytest.fixture
def cluster():
    with Cluster(LOCAL) as cluster:
        cluster.up({"worker": 1})
        yield cluster
        cluster.down(force=True)


def test_after_a_death_many_callers_start_one_host(cluster):
    before, dead = cluster.nodes(), host_of(cluster)
    dead.kill()
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda _: (cluster.nodes(), host_of(cluster).pid), range(8)))
    assert answers == [(before, host_of(cluster).pid)] * 8
    assert host_of(cluster).pid != dead.pid


def test_a_call_under_way_fails_clearly(cluster):
    [node], host, started = cluster.nodes(), host_of(cluster), threading.Event()
    with ThreadPoolExecutor(1) as threads:
        argv = ["sh", "-c", "echo started; exec sleep 600"]
        call = threads.submit(cluster.exec, node, argv, on_stdout=lambda _: started.set())
        assert started.wait(60)
        host.kill()
        with pytest.raises(nodeferry.HostError, match="went away"):
            call.result(60)
    host.wait()
    assert cluster.exec(node, ["true"]).exit_code == 0


def test_a_job_goes_on_in_the_next_host(cluster, tmp_path):
    [node] = cluster.nodes()
    cluster.start_job("logs", "*:out", tmp_path, policy="live")
    dead = host_of(cluster)
    dead.kill()
    dead.wait()
    cluster.exec(node, ["sh", "-c", "mkdir out && echo late >out/log"], check=True)
    wait_for((tmp_path / "log").exists)


def idle_job(cluster, destination, **options):
    """It copies only when it is flushed, and has a file to copy."""
    cluster.start_job("logs", "*:out", destination, policy_config={"every": "1h"}, **options)
    cluster.flush()
    cluster.exec(cluster.nodes()[0], ["sh", "-c", "mkdir out && echo last >out/log"], check=True)


def test_closing_flushes_the_jobs_of_a_host_that_has_died(cluster, tmp_path):
    with Cluster(LOCAL) as other:
        idle_job(other, tmp_path)
        host_of(other).kill()
    assert (tmp_path / "log").read_text() == "last\n"


def test_down_and_close_say_why_a_flush_failed(cluster, tmp_path):
    other = Cluster(LOCAL)
    idle_job(other, tmp_path / "parent/logs")
    shutil.rmtree(tmp_path / "parent", ignore_errors=True)
    (tmp_path / "parent").touch()
    for call in (other.down, other.close):
        with pytest.raises(nodeferry.TransferError, match="Not a directory"):
            call()
    other.close()


def test_no_node_ends_unflushed_while_a_new_host_cannot_take_up_a_job(cluster, tmp_path):
    [built] = Path(__file__).parents[2].glob("providers/**/periodic.wasm")
    policy = shutil.copy(built, tmp_path)
    idle_job(cluster, tmp_path / "logs", policy=policy)
    dead = host_of(cluster)
    os.unlink(policy)
    dead.kill()
    dead.wait()
    with pytest.raises(nodeferry.HostError, match=r"jobs/logs.*periodic\.wasm"):
        cluster.down()
    shutil.copy(built, tmp_path)
    wait_for((tmp_path / "logs/log").exists)


def test_a_failure_that_is_not_the_hosts_death_spares_it(cluster):
    host = host_of(cluster)
    with pytest.raises(nodeferry.Error, match="414"):
        cluster.nodes({"long": "x" * 70_000})
    assert host_of(cluster) is host


def test_closing_does_not_wait_for_a_child_forked_while_the_host_started(monkeypatch):
    children, greeting = [], _host._Process._greeting

    def fork_first(*arguments):
        if (child := os.fork()) == 0:
            signal.pause()
            os._exit(0)
        children.append(child)
        return greeting(*arguments)

    monkeypatch.setattr(_host._Process, "_greeting", fork_first)
    with ThreadPoolExecutor(1) as threads:
        try:
            threads.submit(Cluster(LOCAL).close).result(60)
        finally:
            os.kill(children[0], signal.SIGKILL)
            os.waitpid(children[0], 0)


def test_the_collector_ends_a_host_without_waiting_for_it():
    cluster = Cluster(LOCAL)
    host = host_of(cluster)
    host.send_signal(signal.SIGSTOP)
    del cluster
    gc.collect()
    host.send_signal(signal.SIGCONT)
    assert host.wait(60) == 0


def test_a_default_socket_timeout_does_not_reach_the_host():
    socket.setdefaulttimeout(60)
    try:
        with Cluster(LOCAL) as cluster:
            host = host_of(cluster)
            assert cluster.nodes() == [] and host_of(cluster) is host
    finally:
        socket.setdefaulttimeout(None)


def test_a_lost_socket_gets_a_new_host(cluster):
    os.unlink(cluster._api.endpoint().url.removeprefix("unix:"))
    assert len(cluster.nodes()) == 1


def test_a_host_that_cannot_start_says_why(tmp_path, monkeypatch):
    program = tmp_path / "nodeferry"
    monkeypatch.setenv("NODEFERRY_BINARY", str(program))
    with pytest.raises(nodeferry.HostError, match="NODEFERRY_BINARY"):
        Cluster()
    program.write_text("#!/bin/sh\necho no such library >&2; exit 127\n")
    program.chmod(0o700)
    with pytest.raises(nodeferry.HostError, match=r"exit code 127\)\nno such library"):
        Cluster()


def test_a_closed_cluster_starts_no_host():
    with Cluster(LOCAL) as cluster:
        host = host_of(cluster)
    assert host.returncode == 0
    with pytest.raises(nodeferry.UsageError, match="closed"):
        cluster.nodes()


PARENT = f"""
import os, sys, nodeferry
cluster = nodeferry.Cluster({LOCAL})
[node] = cluster.nodes()
cluster.start_job("logs", "*:out", sys.argv[1], policy_config={{"every": "1h"}})
cluster.flush()
cluster.exec(node, ["sh", "-c", "mkdir -p out && echo last >out/log"], check=True)
if os.fork() > 0:
    print(cluster._api.host.running().popen.pid, flush=True)
sys.stdin.read()
"""


def test_the_host_flushes_and_ends_with_a_killed_parent_despite_its_fork(cluster, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path], **pipes) as parent:
        host = int(parent.stdout.readline())
        assert not (tmp_path / "log").exists()
        parent.send_signal(signal.SIGKILL)
        wait_for(lambda: not is_alive(host))
    assert (tmp_path / "log").read_text() == "last\n"
