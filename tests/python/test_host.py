"""The private host's life."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import nodeferry
import pytest
from nodeferry import Cluster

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
