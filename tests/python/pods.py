"""Pods on the test cluster that borrow the tests' Python environment, which has no nodeferry."""

import json
import subprocess
import sys
import time
from pathlib import Path

NODE_ADDRESS = "10.213.0.1"
PYTHON = sys.executable
VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_IMPORT_WARNING": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def kubectl(*arguments, stdin=None):
    ended = subprocess.run(["kubectl", *arguments], input=stdin, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def wait_for(condition, seconds=90, pause=0.1):
    """The first true value of `condition`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {condition}"
        time.sleep(pause)
    return value


def busybox_pod():
    container = {"name": "main", "image": "testbed.local/busybox:1", "imagePullPolicy": "Never"}
    return {"spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}}


def python_pod(*, command=None, env=None, mounts=(), memory=None):
    """A node type's config. Its HOME, /tmp and /dev/shm are its own."""
    borrowed = {"/usr": "/usr", "/lib": "/usr/lib", "/lib64": "/usr/lib64"}
    for path in (sys.base_prefix, sys.prefix, *map(str, mounts)):
        if not Path(path).is_relative_to("/usr"):
            borrowed[path] = path
    volumes = [(at, {"hostPath": {"path": path}}) for at, path in borrowed.items()]
    volumes += [("/home/user", {"emptyDir": {}}), ("/dev/shm", {"emptyDir": {"medium": "Memory"}})]
    variables = {
        "HOME": "/home/user",
        "PATH": f"{sys.prefix}/bin:/usr/bin:/usr/sbin:/bin",
        **VARIABLES,
        **(env or {}),
    }
    pod = busybox_pod()
    pod["spec"]["restartPolicy"] = "Never"
    pod["spec"]["volumes"] = [{"name": f"v{n}", **kind} for n, (_, kind) in enumerate(volumes)]
    container = pod["spec"]["containers"][0]
    container["workingDir"] = "/home/user"
    container["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    container["volumeMounts"] = [
        {"name": f"v{n}", "mountPath": at, "readOnly": "hostPath" in kind}
        for n, (at, kind) in enumerate(volumes)
    ]
    if command:
        container["command"] = command
    if memory:
        container["resources"] = {"limits": {"memory": memory}}
    return pod


def start_pod(namespace, name, pod, labels=None):
    metadata = {"name": name, "labels": labels or {}}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, **pod}
    kubectl("-n", namespace, "create", "-f", "-", stdin=json.dumps(manifest))
    kubectl("-n", namespace, "wait", "--for=condition=Ready", "--timeout=90s", f"pod/{name}")


def pod_names(namespace):
    return kubectl(
        "-n", namespace, "get", "pods", "-o", "jsonpath={..items[*].metadata.name}"
    ).split()


def kubernetes_config(namespace, **node_types):
    return {
        "cluster": "test",
        "provider": {"plugin": "kubernetes", "config": {"namespace": namespace}},
        "node_types": {name: {"config": config} for name, config in node_types.items()},
    }
