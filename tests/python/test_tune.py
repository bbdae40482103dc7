"""Tune on a head pod and two worker pods that share no folder. Only the head has nodeferry."""

import json
import os
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import nodeferry
import pytest
import ray
from nodeferry.ray import _run
from nodeferry.ray._workers import Workers
from pyarrow.fs import LocalFileSystem

from buckets import bucket
from hosts import LOCAL
from machines import site
from pods import PYTHON, kubectl, wait_for
from ray_pods import start_ray

DRIVER = Path(__file__).with_name("tune_driver.py")
SEARCH = "/home/user/results/search"


@pytest.fixture(scope="module")
def outcome(module_namespace, tmp_path_factory):
    """One experiment, in which a trial loses its pod, and then its driver."""
    folder = tmp_path_factory.mktemp("tune")
    with (
        ThreadPoolExecutor(1) as threads,
        nodeferry.Cluster(namespace=module_namespace) as cluster,
        bucket("experiments", folder) as objects,
    ):
        head = start_ray(module_namespace, cluster, DRIVER, objects.variables)
        first = threads.submit(head.drive, "start")

        def until(text, script):
            def holds():
                assert not first.done(), first.result()
                return text in (seen := head.run(script)) and seen

            return wait_for(holds, 180, pause=0.5)

        try:
            # The logs come home while the trials run.
            until("5 worker", f"cat {SEARCH}/steady/train.log")
            lost = until("2 worker", f"cat {SEARCH}/victim/train.log").split()[-1]
            kubectl("-n", module_namespace, "delete", "pod", lost, "--wait=false")
            until("4 worker", f"cat {SEARCH}/victim/node-2/train.log")
            until(
                "victim/checkpoint_000003",
                f"python3 -c '{CHECKPOINTS}' {SEARCH}/experiment_state-*",
            )
            until("artifact.bin", f"ls {SEARCH}/home")
            # Tune's checkpoints have no marker, so only the callback's hint can have sent this one.
            wait_for(lambda: "victim/checkpoint_000003/weights" in objects.objects("team/search"))
        finally:
            head.run("kill -9 $(cat /tmp/driver.pid)")
        first.result(60)
        restored = head.drive("restore")
        assert restored.exit_code == 0, restored
        assert head.drive("in-bucket").exit_code == 0
        cluster.copy_from("head", SEARCH, folder / "search")
        files = [path for path in (folder / "search").rglob("*") if path.is_file()]
        return {
            "lost": lost,
            "ended": json.loads(head.run("cat /tmp/restore.json")),
            "driver": {str(p.relative_to(folder / "search")): p.read_bytes() for p in files},
            "stored by Tune": objects.objects("own/search"),
            "bucket": objects.objects("team/search"),
        }


# Prints the checkpoints that a restored driver would know of.
CHECKPOINTS = """
import json, sys
for _, metadata in json.load(open(sys.argv[1]))["trial_data"]:
    print(bytes.fromhex(json.loads(metadata)["checkpoint_manager"]["value"]))
"""


def steps(log):
    return [(int(step), pod) for step, pod in map(str.split, log.decode().splitlines())]


@pytest.mark.oldest
def test_every_checkpoint_and_artifact_is_on_the_driver(outcome):
    driver = outcome["driver"]
    for trial, folder in {"steady": "steady", "home": "home", "victim": "victim/node-2"}.items():
        assert outcome["ended"][trial] == f"{SEARCH}/{trial}/checkpoint_000005"
        assert driver[f"{folder}/artifact.bin"] == random.Random(trial).randbytes(100_000)
        for step in range(6):
            weights = driver[f"{trial}/checkpoint_{step:06}/weights"]
            assert weights == random.Random(step).randbytes(100_000)
    assert steps(driver["home/train.log"]) == [(step, "head") for step in range(6)]


def test_what_is_excluded_stays_behind_on_the_drivers_node_too(outcome):
    assert [path for path in outcome["driver"] if path.endswith(".scratch")] == []


def test_a_trial_goes_on_from_its_checkpoint_and_keeps_each_pods_log(outcome):
    lost = outcome["lost"]
    [other] = {"worker-1", "worker-2"} - {lost}
    assert steps(outcome["driver"]["victim/train.log"]) == [(0, lost), (1, lost), (2, lost)]
    resumed = steps(outcome["driver"]["victim/node-2/train.log"])
    assert resumed == [(step, other) for step in (2, 3, 4, 4, 5)]


@pytest.mark.oldest
def test_the_bucket_holds_what_the_driver_holds(outcome):
    assert outcome["bucket"] == outcome["driver"]


def test_with_storage_in_a_bucket_the_logs_go_there_too(outcome):
    stored = outcome["stored by Tune"]
    assert [step for step, _ in steps(stored["steady/train.log"])] == list(range(6))
    assert stored["steady/artifact.bin"] == random.Random("steady").randbytes(100_000)


def test_a_sync_that_cannot_start_is_tried_again_while_its_trial_runs(tmp_path, monkeypatch):
    """The trial's node is not listed at first."""
    monkeypatch.setattr(_run, "_RETRY_SECONDS", 0.05)
    refused, ended = threading.Event(), threading.Event()
    monkeypatch.setattr(_run._log, "warning", lambda *_: refused.set())
    attempt = SimpleNamespace(
        name="trial",
        place=lambda: ("local-1", "ray-node", "out", str(tmp_path)),
        ends_within=ended.wait,
        wait=ended.wait,
    )
    files = SimpleNamespace(storage_filesystem=LocalFileSystem(), experiment_fs_path=str(tmp_path))
    config = LOCAL | {"cluster": "late"}
    run = _run.Run(files, Workers(config, None), None, {"policy": "live"}, staging="")
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "driver")
    run._spawn("the sync", lambda: run._sync(attempt))
    with nodeferry.Cluster(config) as cluster:
        try:
            assert refused.wait(60)
            [node] = cluster.up({"worker": 1})
            cluster.exec(node, ["sh", "-c", "mkdir out && echo one >out/log"], check=True)
            wait_for((tmp_path / "log").exists)
        finally:
            ended.set()
            run.finish()
            cluster.down()
    assert run.errors == []


OVER_SSH = """
from nodeferry.ray._workers import Workers
cluster, node = Workers(None, None).at("10.214.1.2", "ray-node")
cluster.start_job("trial", f"{node}:out", "results", policy="live")
cluster.stop_job("trial")
"""


def test_outside_a_pod_workers_are_reached_as_rays_bootstrap_config_says(tmp_path):
    with site(tmp_path, 1) as machines:
        (machines.home(1) / "out").mkdir()
        (machines.home(1) / "out/train.log").write_text("over ssh")
        auth = {"ssh_user": "worker", "ssh_private_key": f"~/{machines.key.name}"}
        (tmp_path / "ray_bootstrap_config.yaml").write_text(json.dumps({"auth": auth}))
        variables = {"HOME": str(tmp_path), "PATH": f"{machines.programs}:{os.environ['PATH']}"}
        command = [*machines.enter, PYTHON, "-c", OVER_SSH]
        subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True)
    assert (tmp_path / "results/train.log").read_text() == "over ssh"
