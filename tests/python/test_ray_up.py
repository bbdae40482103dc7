"""Unmodified Ray, launched and scaled through nodeferry. No node has nodeferry to begin with."""

import hashlib
import json
import os
import pty
import secrets
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from launcher import COMPONENTS, Launcher
from machines import site
from pods import VARIABLES, kubectl, kubernetes_config, pod_names, python_pod, wait_for

HERE = Path(__file__).parent
QUICK = {"AUTOSCALER_UPDATE_INTERVAL_S": "1"}
# No pass is due while a test runs, so what a worker writes comes only by a flush.
RESULTS = {
    "from": "*:/tmp/results",
    "to": "./results",
    "policy": {"plugin": "periodic", "config": {"every": "1h"}},
}


def pods(namespace, account="ray-head"):
    kubectl("-n", namespace, "apply", "-f", HERE.parents[1] / "examples/ray/head-rights.yaml")
    head, worker = (
        python_pod(command=["bash", "-c", "sleep infinity & wait"], env=QUICK),
        python_pod(),
    )
    head["spec"]["serviceAccountName"] = account
    config = kubernetes_config(namespace, head=head, worker=worker)
    config["node_types"]["worker"]["count"] = 3
    return config | {"sync": {"results": RESULTS}}


@contextmanager
def load(ray):
    """Yields the head and the two workers that the load has brought."""
    [head] = ray.nodes("head")
    assert ray.nodes("worker") == []
    with ray.start("submit", HERE / "ray_load.py", stdin=subprocess.DEVNULL) as driver:
        try:
            ray.wait_for(lambda: "busy" in ray.shell(head, "ls ~").split() or driver.poll())
            workers = ray.nodes("worker")
            assert len(workers) == 2
            yield head, workers
        finally:
            ray.shell(head, "touch ~/enough")
    assert driver.returncode == 0


def idleness_removes_workers_but_not_their_results(ray, head):
    ray.wait_for(lambda: not ray.nodes("worker"))
    assert len(set(ray.shell(head, "cd ~/results; cat one; echo; cat two").split())) == 2


def down_leaves_nothing(ray, namespace):
    ray.run("down", "--yes")
    wait_for(lambda: not pod_names(namespace))


def attach(ray, typed):
    ours, theirs = pty.openpty()
    with ray.start("attach", stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.write(ours, typed)
        shown = b""
        with suppress(OSError):
            while piece := os.read(ours, 4096):
                shown += piece
    os.close(ours)
    return process.returncode, shown.decode()


def test_pods_under_the_second_autoscaler_and_every_command(namespace, tmp_path):
    ray = Launcher(tmp_path, pods(namespace))
    (tmp_path / "code/.git").mkdir(parents=True)
    for name, text in {"train.py": "", ".gitignore": "*.tmp", "a.tmp": "", ".git/HEAD": ""}.items():
        (tmp_path / "code" / name).write_text(text)
    ray.config["file_mounts"] = {"~/code": str(tmp_path / "code")}
    ray.config["setup_commands"] = ["echo done >>~/set-up"]
    ray.run("up", "--yes")

    with load(ray) as (head, workers):
        for worker in workers:
            found = ray.shell(worker, "cd; cat set-up; ls -A code; ls -A | grep nodeferry; true")
            assert found.split() == ["done", ".gitignore", "train.py"]
    idleness_removes_workers_but_not_their_results(ray, head)
    assert "Using Autoscaling Config" in ray.autoscaler_log()

    assert f"PIPED on {head['id']}" in ray.run(
        "exec", "echo $(tr a-z A-Z) on $(hostname); exit 7", stdin="piped", code=7
    )
    code, shown = attach(ray, b"tty; exit 3\n")
    assert code == 3 and "/dev/pts/" in shown, shown
    blob = secrets.token_bytes(300_000)
    (tmp_path / "code/blob").write_bytes(blob)
    ray.run("rsync-up", tmp_path / "code", "~/copy")
    ray.run("rsync-down", "~/copy/code/", tmp_path / "back")
    assert (tmp_path / "back/blob").read_bytes() == blob
    assert ray.run("get-head-ip").split()[-1] == head["internal_addresses"][0]

    kubectl("-n", namespace, "run", "by-hand", "--image=testbed.local/busybox:1")
    ray.shell(head, "cd ~/results; mkdir -p .nodeferry/replaced; echo old >.nodeferry/replaced/one")
    ray.run("down", "--yes")
    [fetched] = ray.elsewhere.glob("nodeferry-results/*/results")
    assert {"one", "two"} <= {file.name for file in (fetched / "files").iterdir()}
    assert (fetched / "kept/.nodeferry%2Freplaced/one").read_text() == "old\n"
    wait_for(lambda: pod_names(namespace) == ["by-hand"])


def test_provider_from_a_file_under_the_first_autoscaler_with_a_credential(namespace, tmp_path):
    config = pods(namespace)
    component = (COMPONENTS / "kubernetes.wasm").read_bytes()
    (tmp_path / "stranger.wasm").write_bytes(component)
    verbs = ["get", "list", "create", "patch", "delete"]
    rule = {"resources": ["pods"], "verbs": verbs, "namespaces": [namespace]}
    grants = {"kubernetes": [rule], "connect": {"pods": [namespace]}}
    config["provider"] |= {"plugin": "./stranger.wasm", "grants": grants}
    config["credentials"] = {name: {"env": name, "hosts": ["a.test"]} for name in ("SENT", "KEPT")}
    hidden = {name: secrets.token_hex(16) for name in config["credentials"]}
    variables = hidden | {"RAY_UP_enable_autoscaler_v2": "0"}
    ray = Launcher(tmp_path, config, "--head-credential=SENT", variables=variables)
    printed = ray.run("up", "--yes")

    def holders(node, name):
        return ray.shell(node, f"grep -rlIF -D skip {hidden[name]} ~ /tmp; true").split()

    with load(ray) as (head, workers):
        [file] = holders(head, "SENT")
        assert ray.shell(head, f"stat -c %a {file}") == "600\n"
        assert holders(head, "KEPT") == []
        assert not any(holders(worker, name) for worker in workers for name in hidden)
    idleness_removes_workers_but_not_their_results(ray, head)
    assert "StandardAutoscaler: Terminating" in ray.autoscaler_log()

    nodeferry = "~/.nodeferry-ray/site/bin/nodeferry -f ~/nodeferry-ray.yaml"
    listed = ray.shell(head, f"{nodeferry} plugin list --json")
    digest = hashlib.sha256(component).hexdigest()
    [loaded] = [plugin for plugin in json.loads(listed) if digest in plugin["source"]]
    assert loaded["digest"] == f"sha256:{digest}"
    written = [ray.file, *ray.elsewhere.glob("ray-config-*")]
    assert hidden["SENT"] not in printed + "".join(file.read_text() for file in written)
    down_leaves_nothing(ray, namespace)


@pytest.mark.oldest
def test_up_fails_loudly_where_the_head_has_no_rights(namespace, tmp_path):
    ray = Launcher(tmp_path, pods(namespace, account="default"))
    printed = ray.run("up", "--yes", code=1)
    assert f"system:serviceaccount:{namespace}:default" in printed
    assert "provider does not work on the head" in printed
    down_leaves_nothing(ray, namespace)


@pytest.fixture
def pool(tmp_path):
    with site(tmp_path, 3) as made:
        exports = {"PATH": f"{sys.prefix}/bin:$PATH", **VARIABLES, **QUICK}
        lines = ["case $- in *i*) ;; *) return ;; esac"]
        lines += [f"export {name}={value}" for name, value in exports.items()]
        for number in (1, 2, 3):
            (made.home(number) / ".bashrc").write_text("\n".join(lines))
        yield made


def test_ssh_machines_are_claimed_flushed_by_ray_down_and_released(pool, tmp_path):
    hosts = [
        {"name": f"m{n}", "host": f"10.215.{n}.2", "internal": f"10.214.{n}.2"} for n in (1, 2, 3)
    ]
    settings = {"hosts": hosts, "user": "worker", "key_file": "./key", "state_host": "m1"}
    config = {
        "cluster": "test",
        "provider": {"plugin": "ssh", "config": settings},
        "node_types": {"head": {}, "worker": {"count": 2}},
        "sync": {"results": RESULTS},
    }
    variables = {"PATH": f"{pool.programs}:{os.environ['PATH']}"}
    ray = Launcher(tmp_path, config, "--head-credential=ssh", enter=pool.enter, variables=variables)
    ray.config["idle_timeout_minutes"] = 60
    ray.run("up", "--yes")

    with load(ray) as (head, workers):
        assert [node["id"] for node in (head, *workers)] == ["m1", "m2", "m3"]
    assert not list(pool.home(1).glob("results/*"))
    ray.run("down", "--yes")
    results = {file.read_text() for file in pool.home(1).glob("results/*")}
    assert results == {"machine2", "machine3"}
    assert json.loads(ray.nodeferry("nodes", "--json")) == []
    files = [file for n in (1, 2, 3) for file in pool.home(n).rglob("*") if file.is_file()]
    assert not [file for file in files if file.read_bytes() == pool.key.read_bytes()]
