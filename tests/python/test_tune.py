"""Tune on a head pod and two worker pods that share no folder. Only the head has nodeferry."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nodeferry
import pytest
from nodeferry._binary import find_binary

from buckets import bucket
from pods import PYTHON, kubectl, python_pod, start_pod, wait_for

DRIVER = Path(__file__).with_name("tune_driver.py")
SEARCH = "/home/user/results/search"
RAY = {"RAY_AUTH_TOKEN": "0123456789abcdef" * 4}
START = ["ray", "start", "--block", "--object-store-memory=100000000", "--disable-usage-stats"]


class Head:
    def __init__(self, namespace, cluster):
        self.namespace, self.cluster = namespace, cluster

    def run(self, script):
        return self.cluster.exec("head", ["sh", "-c", script]).stdout.decode()

    def drive(self, verb):
        return self.cluster.exec("head", [PYTHON, str(DRIVER), verb])


def start_ray(namespace, cluster, variables):
    kubectl(
        "-n",
        namespace,
        "create",
        "role",
        "sync",
        "--verb=get,list,create",
        "--resource=pods,pods/exec",
    )
    account = f"--serviceaccount={namespace}:default"
    kubectl("-n", namespace, "create", "rolebinding", "sync", "--role=sync", account)
    site, binary = Path(nodeferry.__file__).parent.parent, find_binary()
    variables = variables | RAY | {"PYTHONPATH": str(site), "NODEFERRY_BINARY": str(binary)}
    variables |= {"TUNE_GLOBAL_CHECKPOINT_S": "1", "HEAD_ADDRESS": "auto"}
    head = [
        *START,
        "--head",
        "--num-cpus=0",
        '--resources={"head": 1}',
        "--include-dashboard=false",
    ]
    mounts = [site, binary, DRIVER]
    start_pod(namespace, "head", python_pod(command=head, env=variables, mounts=mounts))
    address = cluster.find("head").internal_addresses[0]
    worker = python_pod(command=[*START, f"--address={address}:6379", "--num-cpus=1"], env=RAY)
    worker["spec"]["automountServiceAccountToken"] = False
    for name in ("worker-1", "worker-2"):
        start_pod(namespace, name, worker)
    return Head(namespace, cluster)


@pytest.fixture(scope="module")
def outcome(module_namespace, tmp_path_factory):
    """One experiment, in which a trial loses its pod, and then its driver."""
    folder = tmp_path_factory.mktemp("tune")
    with (
        ThreadPoolExecutor(1) as threads,
        nodeferry.Cluster(namespace=module_namespace) as cluster,
        bucket("experiments", folder) as objects,
    ):
        head = start_ray(module_namespace, cluster, objects.variables)
        first = threads.submit(head.drive, "start")

        def until(text, script):
            def holds():
                assert not first.done(), first.result()
                return text in (seen := head.run(script)) and seen

            return wait_for(holds, 180)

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
        finally:
            head.run("kill -9 $(cat /tmp/driver.pid)")
        first.result(60)
        restored = head.drive("restore")
        assert restored.exit_code == 0, restored
        cluster.copy_from("head", SEARCH, folder / "search")
        files = [path for path in (folder / "search").rglob("*") if path.is_file()]
        return {
            "lost": lost,
            "ended": json.loads(head.run("cat /tmp/ended.json")),
            "driver": {str(p.relative_to(folder / "search")): p.read_bytes() for p in files},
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


def test_every_checkpoint_and_artifact_is_on_the_driver(outcome):
    driver = outcome["driver"]
    for trial, folder in {"steady": "steady", "home": "home", "victim": "victim/node-2"}.items():
        assert outcome["ended"][trial] == f"{SEARCH}/{trial}/checkpoint_000005"
        assert driver[f"{folder}/artifact.bin"] == random.Random(trial).randbytes(100_000)
        for step in range(6):
            weights = driver[f"{trial}/checkpoint_{step:06}/weights"]
            assert weights == random.Random(step).randbytes(100_000)
    assert steps(driver["home/train.log"]) == [(step, "head") for step in range(6)]


def test_a_trial_goes_on_from_its_checkpoint_and_keeps_each_pods_log(outcome):
    lost = outcome["lost"]
    [other] = {"worker-1", "worker-2"} - {lost}
    assert steps(outcome["driver"]["victim/train.log"]) == [(0, lost), (1, lost), (2, lost)]
    resumed = steps(outcome["driver"]["victim/node-2/train.log"])
    assert resumed == [(step, other) for step in (2, 3, 4, 4, 5)]


def test_the_bucket_holds_what_the_driver_holds(outcome):
    assert outcome["bucket"] == outcome["driver"]
