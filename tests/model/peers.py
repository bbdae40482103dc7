"""Copies to pods that pass the data on or fetch it themselves, while one is frozen or deleted."""

import json
import random
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from bucket import Bucket
from cluster import RESULTS, Container, Namespace
from home import read_folder
from host import Host, Outcome, Rig
from promises import Broken, Promise
from proxy import Proxy
from run import POD, Report
from waiting import wait_for

NODES = 4
LARGE = 12 << 20
# Longer than a node waits for a peer that has stalled.
LONGEST_FREEZE_SECONDS = 7


@dataclass(frozen=True)
class Copy:
    command: list[str]
    receivers: list[Container]
    # Says whether the data has taken the way that this copy is meant to try.
    took_its_way: Callable[[Outcome], bool]
    sender: Container | None = None

    def spared_by(self, victim: Container) -> list[Container]:
        """The pods that must get everything, whatever becomes of `victim`."""
        return [] if victim is self.sender else [pod for pod in self.receivers if pod is not victim]


class Scene:
    def __init__(self, rig: Rig, seed: int, report: Report, cleanup: ExitStack) -> None:
        self.random = random.Random(seed)
        self.report = report
        self.namespace = Namespace(rig.namespace(f"peers-{seed}"))
        cleanup.callback(self.namespace.close)
        self.bucket = Bucket(rig.minio_port, self.namespace.name, "data")
        self.proxy = Proxy(rig.minio_port)
        cleanup.callback(self.proxy.close)
        self.host = Host(rig, f"peers-{seed}", self.proxy.url)
        self.pods: list[Container] = []
        self.files: dict[str, bytes] = {}

    def configure(self, jobs: dict[str, object]) -> None:
        config = {
            "cluster": "model",
            "provider": {"plugin": "kubernetes", "config": {"namespace": self.namespace.name}},
            "node_types": {"worker": {"count": NODES, "config": POD}},
            "sync": jobs,
        }
        self.host.configure(json.dumps(config))

    def up(self) -> None:
        self.configure({})
        self.host.must("up")
        self.pods = [self.namespace.container(pod) for pod in sorted(self.namespace.statuses())]

    def renew_files(self) -> None:
        """The names stay, so that each copy but the first replaces files."""
        sizes = {"model.pt": LARGE, "inner/shard.pt": 1 << 20, "inner/config": 100}
        self.files = {
            path: self.random.randbytes(size + self.random.randrange(size // 4))
            for path, size in sizes.items()
        }

    def write(self, folder: Path) -> None:
        for path, data in self.files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(data)

    def lacking(self, pods: list[Container]) -> list[str]:
        """Names each file that a pod does not hold byte for byte."""
        held = {pod.pod: read_folder(pod.results) for pod in pods}
        return [
            f"{pod}:{path}"
            for pod, entries in held.items()
            for path, data in self.files.items()
            if entries.get(path) != data
        ]

    def broke(self, promise: Promise, detail: str) -> None:
        self.report.fail([Broken(promise, detail)])


def names_peer(outcome: Outcome) -> bool:
    return "peer" in json.loads(outcome.stdout)["routes"]


def folder_to_pods(scene: Scene) -> Copy:
    scene.write(scene.host.folder / "data")
    return Copy(["sync", "./data", f"*:{RESULTS}"], scene.pods, names_peer)


def job_to_pods(scene: Scene) -> Copy:
    scene.write(scene.host.folder / "data")
    scene.configure({"data": {"from": "./data", "to": f"*:{RESULTS}"}})
    # A flush names no routes, but a pod that sends this much has passed a file on.
    enough = {pod: pod.traffic()[1] + LARGE for pod in scene.pods}
    return Copy(["flush"], scene.pods, lambda _: any(p.traffic()[1] > enough[p] for p in enough))


def bucket_to_pods(scene: Scene) -> Copy:
    for path, data in scene.files.items():
        scene.bucket.put(path, data)
    scene.configure({"fetch": {"from": scene.bucket.uri, "to": f"*:{RESULTS}"}})
    return Copy(["flush"], scene.pods, lambda _: scene.proxy.has_served_a_pod)


def pod_to_pod(scene: Scene) -> Copy:
    sender, receiver = scene.random.sample(scene.pods, 2)
    scene.write(sender.results.with_name("data"))
    command = ["sync", f"{sender.pod}:/tmp/data", f"{receiver.pod}:{RESULTS}"]
    return Copy(command, [receiver], names_peer, sender)


def begin(scene: Scene, copy: Copy, pool: ThreadPoolExecutor) -> tuple[Container, Future[Outcome]]:
    """Starts a copy, and returns once some of the data has reached or left a pod."""
    victim = scene.random.choice([*copy.receivers, *filter(None, [copy.sender])])
    enough = sum(victim.traffic()) + scene.random.uniform(0.2, 0.8) * LARGE
    running = pool.submit(scene.host.run, *copy.command, "--json")
    wait_for("data to move", lambda: sum(victim.traffic()) > enough or running.done(), pause=0.002)
    return victim, running


def freeze(scene: Scene, copy: Copy, victim: Container, running: Future[Outcome]) -> None:
    """The pod comes back, so only its own copy may fail."""
    with victim.frozen():
        scene.report.log(f"  {victim.pod} is frozen, and lacks {scene.lacking([victim])}")
        time.sleep(scene.random.uniform(0, LONGEST_FREEZE_SECONDS))
    outcome = finish(scene, running)
    check_exact(scene, copy.receivers if outcome.code == 0 else copy.spared_by(victim))


def delete(scene: Scene, copy: Copy, victim: Container, running: Future[Outcome]) -> None:
    with victim.frozen():
        lacking = scene.lacking([victim]) if victim in copy.receivers else []
        scene.report.log(f"  {victim.pod} is deleted, and lacks {lacking}")
        scene.namespace.kubectl("delete", "pod", victim.pod, "--force")
        victim.kill()
    outcome = finish(scene, running)
    if outcome.code == 0 and lacking:
        scene.broke(Promise.HOME, f"it succeeded without {lacking}")
    survivors = [pod for pod in copy.receivers if pod is not victim]
    check_exact(scene, survivors if outcome.code == 0 else copy.spared_by(victim))
    scene.up()


def finish(scene: Scene, running: Future[Outcome]) -> Outcome:
    outcome = running.result()
    scene.report.log(f"  it exits with {outcome.code}. {outcome.complaint()}")
    return outcome


def check_exact(scene: Scene, pods: list[Container]) -> None:
    if lacking := scene.lacking(pods):
        scene.broke(Promise.HOME, f"these differ from the source: {lacking}")


def play(rig: Rig, report: Report, *, seed: int) -> None:
    """Makes each copy under a fault, and then again with none. Two seeds in a row have all."""
    with ExitStack() as cleanup:
        scene = Scene(rig, seed, report, cleanup)
        pool = cleanup.enter_context(ThreadPoolExecutor(1))
        scene.up()
        for turn, prepare in enumerate([folder_to_pods, job_to_pods, bucket_to_pods, pod_to_pod]):
            fault = [delete, freeze][(seed + turn) % 2]
            report.log(f"{prepare.__name__}: {fault.__name__}")
            scene.renew_files()
            copy = prepare(scene)
            fault(scene, copy, *begin(scene, copy, pool))

            report.log(f"{prepare.__name__}: no fault")
            scene.renew_files()
            copy = prepare(scene)
            outcome = finish(scene, pool.submit(scene.host.run, *copy.command, "--json"))
            if outcome.code != 0:
                scene.broke(Promise.PROGRESS, outcome.stderr)
            elif not copy.took_its_way(outcome):
                scene.broke(Promise.ROUTE, f"the driver carried it: {outcome.stdout}")
            check_exact(scene, copy.receivers)
