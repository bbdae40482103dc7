"""Ray Train v2 on two worker pods that share no folder. Only the head pod has nodeferry."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import nodeferry
import pytest

from buckets import bucket
from pods import kubectl, wait_for
from ray_pods import start_ray

DRIVER = Path(__file__).with_name("train_driver.py")
RESULTS = "/home/user/results"
QUICK = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.2",
    # So that Ray gives up on a deleted pod in seconds.
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    with bucket("experiments", tmp_path_factory.mktemp("train")) as made:
        yield made


@pytest.fixture(scope="module")
def head(module_namespace, objects):
    with nodeferry.Cluster(namespace=module_namespace) as cluster:
        yield start_ray(module_namespace, cluster, DRIVER, objects.variables | QUICK)


@contextmanager
def stalled(head, name):
    """Runs until only rank 0 has stored its part of step 1. Yields the pod of rank 1."""
    with ThreadPoolExecutor(1) as threads:
        driver = threads.submit(head.drive, name)

        def has_stalled():
            assert not driver.done(), driver.result()
            seen = head.run(f"cd {RESULTS}/{name} && ls */shard-0 node-2/stalled.log")
            return len(seen.split()) == 3

        try:
            wait_for(has_stalled, 180, pause=0.5)
            yield wait_for(lambda: head.run(f"cat {RESULTS}/{name}/node-2/train.log")).split()[1]
            driver.result(180)
        finally:
            if not driver.done():
                head.run("kill -9 $(cat /tmp/driver.pid)")


def ended(head, name):
    return json.loads(head.run(f"cat /tmp/{name}.json"))


def on_driver(head, name, folder):
    head.cluster.copy_from("head", f"{RESULTS}/{name}", folder / name)
    files = [path for path in (folder / name).rglob("*") if path.is_file()]
    return {str(path.relative_to(folder / name)): path.read_bytes() for path in files}


def checkpoints(files):
    """The step of each checkpoint, oldest first, with the ranks whose shards are right."""
    found = []
    for folder in sorted({path.split("/")[0] for path in files if "/shard-" in path}):
        step = int(files.get(f"{folder}/step-0", -1))
        shards = {rank: random.Random(f"{step} {rank}").randbytes(100_000) for rank in (0, 1)}
        found.append((step, [n for n in shards if files.get(f"{folder}/shard-{n}") == shards[n]]))
    return found


def whole(*steps):
    return [(step, [0, 1]) for step in steps]


@pytest.mark.oldest
def test_a_checkpoint_is_uploaded_once_every_rank_has_reported_it(head, objects, tmp_path):
    def uploaded():
        return objects.objects("team/torn")

    with stalled(head, "torn") as pod:
        wait_for(lambda: checkpoints(uploaded()) == whole(0))
        # Logs that were written seconds after rank 0's part have come, and the part has not.
        lines = head.run(f"cat {RESULTS}/torn/node-2/stalled.log").count("\n")
        wait_for(lambda: uploaded().get("node-2/stalled.log", b"").count(b"\n") > lines + 15)
        assert checkpoints(uploaded()) == whole(0)
        head.cluster.exec(pod, ["touch", "/tmp/fail"], check=True)

    driver = on_driver(head, "torn", tmp_path)
    assert ended(head, "torn")["errors"] == []
    assert checkpoints(driver) == [*whole(0), (1, [0]), *whole(1, 2)]
    assert checkpoints(uploaded()) == whole(0, 1, 2)
    torn = sorted(path for path in driver if path.endswith("/shard-0"))[1].split("/")[0]
    assert uploaded() == {path: data for path, data in driver.items() if torn not in path}

    [other] = {"worker-1", "worker-2"} - {pod}
    for folder, name in {"node-1": other, "node-2": pod}.items():
        assert driver[f"{folder}/artifact.bin"].decode() == name
        assert driver[f"{folder}/train.log"].decode().endswith(f"1 {name}\n2 {name}\n")
        assert f"{folder}/big.scratch" not in driver


def test_an_interrupted_run_is_flushed_and_a_new_driver_resumes_it(head, objects):
    with stalled(head, "interrupted"):
        head.run("kill -INT $(cat /tmp/driver.pid)")
    uploaded = objects.objects("team/interrupted")
    assert checkpoints(uploaded) == whole(0)
    assert uploaded["node-2/stalled.log"].decode() == head.run(
        f"cat {RESULTS}/interrupted/node-2/stalled.log"
    )

    assert head.drive("resumed").exit_code == 0
    assert checkpoints(objects.objects("other/interrupted")) == whole(0, 1)


def test_with_storage_in_a_bucket_the_logs_go_there_too(head, objects):
    assert head.drive("in-bucket").exit_code == 0
    stored = objects.objects("own/in-bucket")
    assert checkpoints(stored) == whole(0)
    assert {stored[f"node-{n}/artifact.bin"] for n in (1, 2)} == {b"worker-1", b"worker-2"}


def test_workers_on_the_drivers_node_share_one_folder(head, objects):
    assert head.drive("on-head").exit_code == 0
    uploaded = objects.objects("team/on-head")
    assert checkpoints(uploaded) == whole(0)
    assert [path for path in uploaded if path.endswith(".log")] == ["node-1/train.log"]
    assert uploaded["node-1/train.log"] == b"0 head\n0 head\n"


def test_a_failed_sync_reaches_the_drivers_callback_and_spares_the_run(head):
    assert head.drive("denied").exit_code == 0
    errors = ended(head, "denied")["errors"]
    assert len(errors) == 2
    assert all("the sync of node" in error and "default" in error for error in errors)


def test_a_run_goes_on_after_a_pod_is_lost_and_keeps_each_pods_log(head, objects, tmp_path):
    with stalled(head, "lost") as pod:
        kubectl("-n", head.namespace, "delete", "pod", pod)
        head.start_worker("worker-3")
    driver = on_driver(head, "lost", tmp_path)
    assert driver["node-2/train.log"].decode() == f"0 {pod}\n1 {pod}\n"
    assert driver["node-3/train.log"].decode() == "1 worker-3\n2 worker-3\n"
    assert checkpoints(objects.objects("team/lost")) == whole(0, 1, 2)
