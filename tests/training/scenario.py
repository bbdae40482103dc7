"""One seed's cluster, job and training, and what must hold when it resumes and when it ends."""

import json
import os
import random
import time
from pathlib import Path

import warm
from cluster import RESULTS, Namespace
from driver import Attempt, Driver
from frameworks import FRAMEWORKS, Failure
from places import Folder, Prefix
from pods import kubernetes_config, python_pod
from proxy import Proxy
from reader import Reader
from stamps import Stamp
from waiting import wait_for

HERE = Path(__file__).resolve().parent
NODES = 3
# Enough for Trainer to rotate away checkpoints of the same attempt.
LAST_STEPS = 4


def framework_of(seed):
    return FRAMEWORKS[seed % len(FRAMEWORKS)]


def is_straight(seed):
    """Whether the job goes from the pods to the bucket, with no end on the driver."""
    return seed % 4 == 2


def expect(what, found, wanted):
    if found != wanted:
        raise Failure(f"{what} is {found}, and should be {wanted}")


class Scenario:
    def __init__(self, rig, seed, log, counts, cleanup):
        self.random = random.Random(seed)
        self.log = log
        self.counts = counts
        self.framework = framework_of(seed)
        self.namespace = Namespace(f"training-{os.getpid()}-{seed}")
        cleanup.callback(self.namespace.close)
        # Pods cannot reach MinIO's own address.
        self._proxy = Proxy(rig.minio_port)
        cleanup.callback(self._proxy.close)
        self.driver = Driver(rig, str(seed), self._proxy.url if is_straight(seed) else None)
        cleanup.callback(self.driver.kill_watch)
        self.attempt = None
        cleanup.callback(lambda: self.attempt and self.attempt.stop())
        #: The pods' containers, in the order of their ranks.
        self.containers = []
        self._rig = rig
        self._seed = seed
        self._shared = rig.scratch / "shared"
        self._plan = self._shared / f"plan-{seed}.json"

        bucket = Prefix(rig.minio_port, self.namespace.name, self.framework)
        self.in_bucket = self._reader("the bucket", bucket)
        on_driver = self._reader("the driver", Folder(self.driver.results, self.framework))
        #: The job's destination, from which it restores.
        self.home = self.in_bucket if is_straight(seed) else on_driver
        self._readers = {self.home, self.in_bucket}
        for reader in self._readers:
            cleanup.callback(self._count_loads, reader)
            cleanup.enter_context(reader.running())

    def start(self):
        self.driver.configure(json.dumps(self._config()))
        self.driver.output("up")
        self.driver.start_watch()
        self._train()
        self.wait_for_commit(self.home)

    def resume(self, steps=-1):
        """Replaces the lost pods, and checks that training goes on from the newest checkpoint."""
        known = self._newest(self.home)
        self.log("up")
        self.driver.output("up")
        newest = self._newest(self.home)
        self.log(f"  up has returned, and the newest that {self.home.name} has is {newest}")
        if newest < known:
            raise Failure(f"{self.home.name} had {known} before `up`, and has {newest} after it")
        # Trainer would load one that lacks a lost rank's part. Only the first may, since no
        # earlier one tells how many parts to expect.
        if newest.step > 1:
            self._check_has_whole(self.home, newest)
        self._train(newest, steps)

    def finish(self):
        """Lets a last attempt end by itself, and looks for its last step everywhere."""
        self.resume(LAST_STEPS)
        self.wait("the training to end", lambda: self.attempt.exit_code == 0)
        last = self.attempt.events("saved")[-1].stamp
        self._flush_past_loss()
        self.log("down")
        self.driver.output("down", "--yes")
        for reader in self._readers:
            self._check_end(reader, last)
        self._check_restore_elsewhere(last)
        self.counts["seeds with signed requests"] += self._proxy.has_served_a_pod

    def wait(self, what, condition):
        """Waits for a condition, while nothing else may go wrong."""

        def holds():
            for reader in self._readers:
                reader.check()
            self.driver.check_watch()
            has_ended = self.attempt.exit_code is not None
            if not (value := condition()) and has_ended:
                code = self.attempt.exit_code
                raise Failure(f"the training exited with {code}:\n{self.attempt.last_lines()}")
            return value

        try:
            wait_for(what, holds, pause=0.01)
        except TimeoutError as error:
            status = self.driver.run("status")
            said = f"{self.attempt.last_lines()}\n{status.stdout}{status.stderr}"
            raise Failure(f"{error}. The training, and then `status`, said:\n{said}") from error

    def train_for(self, seconds):
        end = time.monotonic() + seconds
        self.wait("time to pass", lambda: time.monotonic() >= end)

    def wait_for_commit(self, reader):
        number = self.attempt.number
        what = f"{reader.name} to show a checkpoint of attempt {number}"
        self.wait(what, lambda: reader.newest.attempt == number)

    def _config(self):
        variables = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        pod = python_pod(env=variables, mounts=[HERE, self._shared])
        # Lightning writes in /tmp and moves the file. Onto a volume, that overwrites it in place.
        if self._seed // len(FRAMEWORKS) % 2 == 0:
            pod["spec"]["volumes"].append({"name": "results", "emptyDir": {}})
            mount = {"name": "results", "mountPath": RESULTS}
            pod["spec"]["containers"][0]["volumeMounts"].append(mount)
        config = kubernetes_config(self.namespace.name, worker=pod)
        config["node_types"]["worker"]["count"] = NODES
        job = {"from": f"*:{RESULTS}", "to": self.in_bucket.place.uri, "restore": True}
        if self.home is not self.in_bucket:
            job |= {"to": "./results", "upload": self.in_bucket.place.uri}
        if self.framework.rotates:
            job["delete"] = True
        return config | {"sync": {"results": job}}

    def _train(self, resumed=None, steps=-1):
        """Starts the training command, which is the same for every attempt."""
        number = self.attempt.number + 1 if self.attempt else 1
        self._plan.write_text(json.dumps({"seed": self._seed, "attempt": number, "steps": steps}))
        command = (
            f"exec python -IS {HERE}/warm_torchrun.py {self._shared / warm.SOCKET}"
            " --nnodes $NODEFERRY_NODES --node-rank $NODEFERRY_RANK"
            " --master-addr $NODEFERRY_HEAD_ADDRESS"
            f" {self.framework.program.__file__} {RESULTS} {self._plan}"
        )
        self.attempt = Attempt(self.driver, number, command)
        self._find_containers()
        self.wait("every rank to begin", lambda: len(self.attempt.events("began")) == NODES)
        for event in sorted(self.attempt.events("began")):
            self.log(f"  attempt {number}: {event.pod} is rank {event.rank}, from {event.stamp}")
            expect(f"the pod of rank {event.rank}", event.pod, self.containers[event.rank].pod)
            expect(f"what {event.pod} resumed from", event.stamp, resumed or Stamp(0, 0))
        self.counts["resumptions"] += bool(resumed)

    def _find_containers(self):
        known = {container.pod: container for container in self.containers}
        pods = sorted(self.namespace.statuses())
        expect("the number of pods", len(pods), NODES)
        self.containers = [known.get(pod) or self.namespace.container(pod) for pod in pods]

    def _flush_past_loss(self):
        """The first flush after a loss may fail, but only to report it."""
        self.log("flush")
        outcome = self.driver.flush()
        if outcome.code != 0:
            failed = [hop for hop in json.loads(outcome.stdout or "[]") if hop["error"]]
            if not failed or not all(hop["lost"] for hop in failed):
                raise Failure(f"`flush` failed, and not only for a loss: {outcome.complaint()}")

    def _check_end(self, reader, last):
        path = self._check_has_whole(reader, last)
        place = reader.place.uri
        latest = self.driver.output("checkpoints", place, "--latest").strip()
        expect(f"`checkpoints {place} --latest`", latest, f"{place}/{path}")
        listed = json.loads(self.driver.output("checkpoints", place, "--json"))
        whole = sorted(each["path"] for each in listed if each["state"] == "whole")
        expect(f"what `checkpoints {place}` calls whole", whole, sorted(reader.checkpoints()))

    def _check_restore_elsewhere(self, last):
        """Another machine has the bucket's address and key, and nothing else."""
        self.log("restore on another machine")
        other = Driver(self._rig, f"{self._seed}-elsewhere")
        unshared = {"XDG_CACHE_HOME": f"{other.folder}/cache", "KUBECONFIG": f"{other.folder}/none"}
        other.output("restore", self.in_bucket.place.uri, "results", **unshared)
        reader = self._reader("the restored folder", Folder(other.results, self.framework))
        path = self._check_has_whole(reader, last)
        expect("what was restored", list(reader.checkpoints()), [path])

    def _check_has_whole(self, reader, stamp):
        """Checks that the newest checkpoint is this one, with every file, and returns its path."""
        expect(f"the newest that {reader.name} has", self._newest(reader), stamp)
        path = next(path for path, found in reader.checkpoints().items() if found == stamp)
        files = sorted(reader.place.visible()[path])
        expect(f"the number of files in {files}", len(files), self.framework.files)
        return path

    def _newest(self, reader):
        return max(reader.checkpoints().values(), default=None)

    def _reader(self, name, place):
        return Reader(name, place, self.framework, self.log)

    def _count_loads(self, reader):
        self.counts[f"checkpoints loaded from {reader.name}"] += reader.loads
