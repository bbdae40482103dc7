"""One seed's cluster, job and history, and the flush after which the oracle is asked."""

import json
import random
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field

from bucket import Bucket
from cluster import IMAGE, RESULTS, Container, Namespace
from home import Entry, Hop, read_folder
from host import Host, Outcome, Rig
from oracle import Oracle, Written
from promises import Broken, Promise
from proxy import Proxy
from source import Source

POLICIES = ["periodic", "live", "checkpoints"]
MARKER = ".done"
NODES = 3
# The size from which a pod sends a file to the bucket itself.
SIGNED_FROM = 512 << 10
# The size from which an earlier checkpoint's blocks are reused, and only a log's tail is compared.
REUSED_FROM = 4 << 20
# How often a command may fail for no reason that the model knows.
TRIES = 3
# A folder of the results that is in memory. On the disk that the pods share with the driver, each
# flush writes back a mapped page, and then the next write to it changes the file's times after all.
IN_MEMORY = "shm"
POD = {
    "spec": {
        "terminationGracePeriodSeconds": 0,
        "volumes": [{"name": "memory", "emptyDir": {"medium": "Memory"}}],
        "containers": [
            {
                "name": "main",
                "image": IMAGE,
                "imagePullPolicy": "Never",
                "volumeMounts": [{"name": "memory", "mountPath": f"{RESULTS}/{IN_MEMORY}"}],
            }
        ],
    }
}


@dataclass
class Report:
    """What happened in one test."""

    keep_going: bool
    history: list[str] = field(default_factory=list)
    broken: list[Broken] = field(default_factory=list)
    started: float = field(default_factory=time.monotonic)

    def log(self, line: str) -> None:
        self.history.append(f"{time.monotonic() - self.started:6.1f} s  {line}")

    def fail(self, found: Iterable[Broken]) -> None:
        for broken in found:
            self.log(f"BROKEN {broken}")
            self.broken.append(broken)
            if not self.keep_going:
                raise broken


@dataclass(frozen=True)
class Job:
    """The job that a seed starts with. Any sixty seeds in a row have every combination."""

    policy: str
    delete: bool
    prune: bool
    # Whether it goes from the pods to the bucket, with no end on the driver.
    straight: bool

    @staticmethod
    def of(seed: int) -> "Job":
        return Job(
            POLICIES[seed % 3],
            delete=bool(seed // 3 % 2),
            prune=bool(seed // 6 % 2),
            straight=seed % 5 in (2, 3),
        )

    @property
    def hops(self) -> list[str]:
        return ["bucket"] if self.straight else ["driver", "bucket"]

    def __str__(self) -> str:
        options = ", delete" * self.delete + ", prune" * self.prune
        return self.policy + options + ", straight to the bucket" * self.straight


class Run:
    def __init__(self, rig: Rig, seed: int, report: Report, cleanup: ExitStack) -> None:
        self.random = random.Random(seed)
        self.report = report
        self.job = Job.of(seed)
        self.oracle = Oracle(delete=self.job.delete, keep=self.random.choice([1, 2]))
        self.namespace = Namespace(rig.namespace(str(seed)))
        cleanup.callback(self.namespace.close)
        self.bucket = Bucket(rig.minio_port, self.namespace.name, "results")
        self.proxy = Proxy(rig.minio_port)
        cleanup.callback(self.proxy.close)
        self.host = Host(rig, str(seed), self.proxy.url)
        cleanup.callback(self.host.kill_watch)
        self.sources: list[Source] = []
        # The sources that a flush has seen. The host cannot miss the end of one of these.
        self.flushed: list[Source] = []
        # Pods whose loss the next flush has to report.
        self.unreported: set[str] = set()
        self.restarted: set[str] = set()
        # The last step that was begun in each series of checkpoints.
        self.steps: dict[str, int] = {}
        self.policy = self.job.policy
        self.waits_for_markers = False
        self._names = 0
        self._downloaded: dict[str, Entry] = {}
        self._downloaded_for: Written | None = {}

    def start(self) -> None:
        self.set_policy(self.job.policy)
        self.host.must("up")
        for rank, pod in enumerate(sorted(self.namespace.statuses())):
            self.sources.append(self.new_source(self.namespace.container(pod), rank, life=0))
        self.host.start_watch()

    def new_source(self, container: Container, rank: int, life: int) -> Source:
        source = Source(container, rank, life, self.oracle.note_change)
        self.report.log(f"  {source.name} runs in {container.pod}, and begins train.log")
        source.append("train.log", self.size())
        return source

    def set_policy(self, policy: str) -> None:
        settings: dict[str, object] = {"upload_debounce": "300ms"}
        if policy == "periodic":
            settings = {"every": "3s"}
        if policy == "checkpoints":
            settings["marker"] = MARKER
            if self.job.prune:
                settings["keep"] = self.oracle.keep
                self.oracle.may_have_pruned = True
            if self.random.random() < 0.3:
                settings["quiet"] = "200ms"
        self.policy = policy
        self.waits_for_markers = policy == "checkpoints" and "quiet" not in settings
        self.report.log(f"  the policy is {policy} {settings}")
        through_driver = {"to": "./results", "upload": self.bucket.uri}
        job = {
            "from": f"*:{RESULTS}",
            **({"to": self.bucket.uri} if self.job.straight else through_driver),
            "delete": self.job.delete,
            "prune": ["node", *self.job.hops] if self.job.prune else [],
            "policy": {"plugin": policy, "config": settings},
        }
        config = {
            "cluster": "model",
            "provider": {"plugin": "kubernetes", "config": {"namespace": self.namespace.name}},
            "node_types": {"worker": {"count": NODES, "config": POD}},
            "sync": {"results": job},
        }
        self.host.configure(json.dumps(config))

    def pick(self) -> Source:
        return self.random.choice(self.sources)

    def size(self) -> int:
        """Mostly small, and now and then several of the blocks that files are compared in."""
        if self.job.straight and self.random.random() < 0.25:
            return self.random.randint(SIGNED_FROM, 2 * SIGNED_FROM)
        return self.random.randint(100, 700_000 if self.random.random() < 0.1 else 5_000)

    def unique(self, stem: str) -> str:
        self._names += 1
        return f"{stem}-{self._names}"

    def broke(self, promise: Promise, detail: str) -> None:
        self.report.fail([Broken(promise, detail)])

    def flush(self, command: Callable[[], Outcome] | None = None) -> list[Hop]:
        """Ends any outage, repeats a command until it succeeds, and returns the judged hops."""
        if self.proxy.is_down:
            self.report.log("  the bucket is back")
            self.proxy.is_down = False
        for _ in range(TRIES + bool(self.unreported)):
            if hops := self.try_flush(command or self.host.flush):
                return hops
        self.broke(Promise.PROGRESS, f"it failed {TRIES} times")
        return []

    def try_flush(self, command: Callable[[], Outcome]) -> list[Hop]:
        """Runs a command that flushes. Returns the judged hops, or none if the command fails."""
        written = self.oracle.written(self.sources)
        outcome = command()
        with self.host.paused():
            complaint = outcome.complaint() if outcome.code else ""
            self.report.log(f"  {command.__name__} exits with {outcome.code}. {complaint}")
            unnamed = sorted(pod for pod in self.unreported if pod not in complaint)
            self.unreported.clear()
            if unnamed:
                self.broke(Promise.HOME, f"the loss of {', '.join(unnamed)} was not reported")
            if outcome.code != 0:
                return []
            hops = [] if self.job.straight else [Hop("driver", read_folder(self.host.results))]
            hops.append(self._read_bucket(written))
        for hop in hops:
            self.report.fail(self.oracle.check(hop, written))
        self.oracle.confirm(written, hops)
        self.flushed = list(self.sources)
        return hops

    def finish(self) -> None:
        self._downloaded_for = None
        self.flush(self.host.down)
        if self.job.straight and not self.proxy.has_served_a_pod:
            self.broke(Promise.ROUTE, "no pod sent anything by a signed request")

    def write_foreign(self, hop: str, path: str, data: bytes) -> None:
        """Writes a file on a hop, as someone other than the job."""
        self.oracle.note_foreign(hop, path, data)
        if hop == "bucket":
            self.bucket.put(path, data)
        else:
            (self.host.results / path).parent.mkdir(parents=True, exist_ok=True)
            (self.host.results / path).write_bytes(data)

    def _read_bucket(self, written: Written) -> Hop:
        """Reads the files with our own client. Only nodeferry can read links and empty folders."""
        # A download costs as much as a flush, so it waits for a change to those, or for the end.
        others: Written = {key: got for key, got in written.items() if not isinstance(got, bytes)}
        if others != self._downloaded_for:
            self._downloaded = self._download_links_and_folders()
            self._downloaded_for = others
        hop = Hop("bucket", self.bucket.objects())
        for path, copies in Hop("download", self._downloaded).copies.items():
            hop.copies[path] |= {f"{name}, once downloaded": copy for name, copy in copies.items()}
        return hop

    def _download_links_and_folders(self) -> dict[str, Entry]:
        folder = self.host.folder / "download"
        outcome = self.host.run(
            "sync",
            self.bucket.uri,
            str(folder / "results"),
            XDG_STATE_HOME=str(folder / "state"),
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{self.bucket.port}",
        )
        if outcome.code != 0:
            self.broke(Promise.PROGRESS, f"the download failed: {outcome.complaint()}")
        entries = read_folder(folder / "results")
        shutil.rmtree(folder, ignore_errors=True)
        return {path: entry for path, entry in entries.items() if not isinstance(entry, bytes)}
