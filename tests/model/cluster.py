"""A namespace of the test cluster, and the containers of its pods."""

import json
import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from waiting import wait_for

IMAGE = "testbed.local/busybox:1"
RESULTS = "/tmp/results"
# The cluster's one node, at which pods reach this machine.
NODE_ADDRESS = "10.213.0.1"
CGROUPS = Path("/sys/fs/cgroup")


class Namespace:
    def __init__(self, name: str) -> None:
        self.name = name
        self.kubectl("create", "namespace", name)
        self.kubectl("wait", "--for=create", "serviceaccount/default", "--timeout=120s")

    def close(self) -> None:
        self.kubectl("delete", "pods", "--all", "--force", "--wait=false")
        self.kubectl("delete", "namespace", self.name, "--wait=false")

    def kubectl(self, *arguments: str) -> str:
        command = ["kubectl", "-n", self.name, *arguments]
        ended = subprocess.run(command, capture_output=True, text=True)
        if ended.returncode != 0:
            raise OSError(f"{' '.join(command)}: {ended.stderr}")
        return ended.stdout

    def statuses(self) -> dict[str, Any]:
        """The status of each pod's container, by the pod's name."""
        pods = json.loads(self.kubectl("get", "--raw", f"/api/v1/namespaces/{self.name}/pods"))
        return {
            pod["metadata"]["name"]: pod["status"].get("containerStatuses", [{"state": {}}])[0]
            for pod in pods["items"]
        }

    def container(self, pod: str, after: "Container | None" = None) -> "Container":
        """Waits until the pod runs a container other than `after`."""

        def running() -> Container | None:
            status = self.statuses()[pod]
            if "running" not in status["state"]:
                return None
            identity = status["containerID"].removeprefix("containerd://")
            if after and after.identity == identity:
                return None
            return Container(self, pod, identity)

        return wait_for(f"a container in {pod}", running, pause=0.7)


class Container:
    """One life of a pod's container. It is reached through /proc, which is cheaper than exec."""

    def __init__(self, namespace: Namespace, pod: str, identity: str) -> None:
        self.namespace = namespace
        self.pod = pod
        self.identity = identity
        version_1 = CGROUPS / "freezer/k8s.io" / identity
        self._cgroup = version_1 if version_1.exists() else CGROUPS / "k8s.io" / identity
        self._main = next(pid for pid in self._processes() if is_first_process(pid))
        self.results = Path(f"/proc/{self._main}/root{RESULTS}")

    def traffic(self) -> tuple[int, int]:
        """The bytes that the pod has received and sent over its network."""
        counters = Path(f"/proc/{self._main}/net/dev").read_text().split("eth0:")[1].split()
        return int(counters[0]), int(counters[8])

    def kill(self) -> None:
        kill(self._main)

    def kill_agents(self) -> None:
        for pid in self._processes():
            if pid != self._main:
                kill(pid)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        control = self._cgroup / "freezer.state"
        freeze, thaw = "FROZEN", "THAWED"
        report, done = control, "FROZEN"
        if not control.exists():
            control = self._cgroup / "cgroup.freeze"
            freeze, thaw = "1", "0"
            report, done = self._cgroup / "cgroup.events", "frozen 1"
        control.write_text(freeze)
        try:
            wait_for(f"{self.pod} to freeze", lambda: done in report.read_text())
            yield
        finally:
            control.write_text(thaw)

    @contextmanager
    def holding_open(self, path: str) -> Iterator[None]:
        """Has a process of the container keep the file open for writing."""
        script = f"exec 3>>{RESULTS}/{path}; echo opened; read line; exec 3>&-; echo closed"
        command = ["kubectl", "-n", self.namespace.name, "exec", "-i", self.pod, "--"]
        pipe = subprocess.PIPE
        with subprocess.Popen([*command, "sh", "-c", script], stdin=pipe, stdout=pipe) as shell:
            assert shell.stdout and shell.stdout.readline() == b"opened\n"
            yield
            assert shell.communicate(b"\n")[0] == b"closed\n"

    def _processes(self) -> list[int]:
        return [int(pid) for pid in (self._cgroup / "cgroup.procs").read_text().split()]


def is_first_process(pid: int) -> bool:
    """Whether the process has the id 1 in its own PID namespace."""
    with suppress(FileNotFoundError, ProcessLookupError):
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
        return any(line.startswith("NSpid:") and line.endswith("\t1") for line in lines)
    return False


def kill(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
