"""The benchmark's pods. Each mounts a folder of the machine, where set-up and checks are done."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

import memory
from rig import Rig

#: The pod of most rows. It has the rig's whole folder at /data.
MAIN = "main"
#: The peers need GNU tar and rsync, so the pods borrow the machine's programs.
BORROWED = {"/usr": "/usr", "/lib": "/usr/lib", "/lib64": "/usr/lib64"}
REMOTE_SHELL = '#!/bin/sh\npod=$1\nshift\nexec kubectl exec -i "$pod" -- "$@"\n'


@contextlib.contextmanager
def namespace(rig: Rig) -> Iterator[None]:
    """Makes the namespace and the main pod, and removes them at the end."""
    (rig.folder / "rsh").write_text(REMOTE_SHELL)
    (rig.folder / "rsh").chmod(0o755)
    rig.run(["kubectl", "create", "namespace", rig.namespace])
    try:
        rig.run(["kubectl", "config", "set-context", "--current", "--namespace", rig.namespace])
        rig.run(["kubectl", "wait", "--for=create", "serviceaccount/default", "--timeout=60s"])
        start(rig, MAIN, {MAIN: rig.folder})
        yield
    finally:
        rig.run(["kubectl", "delete", "namespace", rig.namespace, "--wait=false"])


def start(
    rig: Rig,
    group: str,
    data: dict[str, Path],
    agent: bool = True,
    variables: dict[str, str] | None = None,
) -> None:
    """Starts a pod for each name in `data`, with that folder at /data, labelled `group=`."""
    items = [manifest(rig, name, group, folder, variables or {}) for name, folder in data.items()]
    listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    rig.run(["kubectl", "create", "-f", "-"], stdin=listing)
    rig.run(["kubectl", "wait", "--for=condition=Ready", "pods", *data, "--timeout=180s"])
    if agent:
        rig.run([rig.nodeferry, "exec", "--all", "-l", f"group={group}", "--", "true"])


def stop(rig: Rig, group: str) -> None:
    rig.run(["kubectl", "delete", "pods", "-l", f"group={group}"])


def manifest(
    rig: Rig, name: str, group: str, data: Path, variables: dict[str, str]
) -> dict[str, object]:
    mounts = {at: path for at, path in BORROWED.items() if Path(path).exists()}
    mounts["/data"] = str(data)
    variables = variables | {memory.MARK: rig.namespace}
    container = {
        "name": "main",
        "image": "testbed.local/busybox:1",
        "imagePullPolicy": "Never",
        "env": [{"name": key, "value": value} for key, value in variables.items()],
        "volumeMounts": [
            {"name": at[1:], "mountPath": at, "readOnly": at in BORROWED} for at in mounts
        ],
    }
    volumes = [{"name": at[1:], "hostPath": {"path": path}} for at, path in mounts.items()]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {"group": group}},
        "spec": {"terminationGracePeriodSeconds": 0, "containers": [container], "volumes": volumes},
    }


def on_main(rig: Rig, path: Path) -> str:
    """The main pod's name for a path in the rig's folder."""
    return f"{MAIN}:/data/{path.relative_to(rig.folder)}"


def rsync(rig: Rig, flags: str, source: str, destination: str) -> list[str]:
    shell = ["--blocking-io", "-e", f"{rig.folder}/rsh"]
    return ["rsync", *flags.split(), *shell, f"{source}/", destination]
