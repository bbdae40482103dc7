"""Runs torchrun in a pod without importing the frameworks again, which would take ten seconds.

A pod runs `warm_torchrun.py`, which connects to this server. The server has imported everything.
It forks a process that joins the pod's namespaces, takes the caller's arguments, environment and
output, and calls the real torchrun. That process sees only the pod's files and network, shows in
the pod's /proc, and dies with the pod.
"""

import gc
import json
import multiprocessing
import os
import select
import signal
import socket
import struct
import sys
import tempfile
import traceback
from contextlib import contextmanager, suppress

import torch._dynamo  # The first optimizer would import it.
import torch.distributed.run

SOCKET = "torchrun.socket"


@contextmanager
def server(folder):
    """Listens in `folder`, which the pods mount."""
    folder.mkdir()
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(folder / SOCKET))
        listener.listen()
        # A collection would touch every object, and so copy each fork's memory.
        gc.freeze()
        process = multiprocessing.get_context("fork").Process(target=serve, args=[listener])
        process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def fork(function, *arguments):
    """Calls the function in a new process, and returns the process's id."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        function(*arguments)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stderr.flush()
        os._exit(code)


def serve(listener):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        with connection:
            fork(supervise, connection)


def supervise(connection):
    """Runs one torchrun until it ends or its caller hangs up, and answers with its exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    message, streams, _, _ = socket.recv_fds(connection, 1 << 16, 3)
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    caller, _, _ = struct.unpack("3i", credentials)
    # A PID namespace applies only to the children of the process that joins it.
    join_namespace(caller, "pid")
    child = fork(torchrun, caller, json.loads(message), streams)
    while not os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if select.select([connection], [], [], 0.05)[0]:
            break
    for kill in (os.kill, os.killpg):
        with suppress(ProcessLookupError):
            kill(child, signal.SIGKILL)
    _, status = os.waitpid(child, 0)
    with suppress(BrokenPipeError):
        connection.send(b"0" if status == 0 else b"1")


def join_namespace(pid, kind):
    with open(f"/proc/{pid}/ns/{kind}") as namespace:
        os.setns(namespace)


def torchrun(caller, request, streams):
    os.setsid()
    # The mounts come last, since they bring the pod's own /proc.
    for kind in ("net", "uts", "ipc", "mnt"):
        join_namespace(caller, kind)
    os.chdir(request["folder"])
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    os.environ.clear()
    os.environ.update(request["environment"])
    tempfile.tempdir = None
    torch.distributed.run.main(["--start-method=fork", "--run-path", *request["arguments"]])
