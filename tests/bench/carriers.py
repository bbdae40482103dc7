"""Copies whose bytes need not cross the driver's link: to and from buckets, and between pods."""

import contextlib
import shutil
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import links
import pods
import uploads
import workloads
from contest import Contender, Run, contest
from far import metered
from links import Link, Traffic
from report import Line, against
from rig import Command, Rig
from workloads import MIB

MEGABITS = 100


def shards(rig: Rig, mib: int, seed: int, folder: Path | None = None) -> Path:
    """Four shards that share no bytes with those of another seed."""
    folder = folder or rig.fresh()
    workloads.checkpoint(folder, mib, seed)
    return folder


def race(
    rig: Rig, link: Link, runs: dict[str, Callable[[], Run]]
) -> tuple[list[Contender], list[Traffic]]:
    """Times each behind the link. The first is nodeferry, whose traffic is returned too."""
    traffic: dict[str, list[Traffic]] = {name: [] for name in runs}
    contenders = [
        Contender(name, partial(metered, link, run, traffic[name]), named_by_target=True)
        for name, run in runs.items()
    ]
    contenders[0].peaks = rig.peaks
    contest(rig, contenders)
    return contenders, traffic[contenders[0].name]


def share_of_data(traffic: list[Traffic], mib: int) -> Line:
    share = statistics.median(each.total for each in traffic) / (mib * MIB)
    work = "The same, bytes over the driver's link"
    return Line(work, f"{share:.1%} of the data", target="< 2%", met=share < 0.02)


def s5cmd_on(rig: Rig, pod: str, *arguments: str) -> Command:
    """Unlike nodeferry, this gives the pod the bucket's key. /data must hold the program."""
    settings = [f"{k}={v}" for k, v in rig.environment.items() if k.startswith(("AWS_", "S3_"))]
    return ["kubectl", "exec", pod, "--", "env", *settings, "/data/s5cmd", *arguments]


def lend_s5cmd(folder: Path) -> None:
    shutil.copy(shutil.which("s5cmd") or "s5cmd", folder / "s5cmd")


@contextlib.contextmanager
def group(rig: Rig, name: str, data: dict[str, Path]) -> Iterator[None]:
    try:
        pods.start(rig, name, data)
        yield
    finally:
        pods.stop(rig, name)


def pod_and_bucket(rig: Rig) -> Iterator[Line]:
    mib = 4 * rig.scaled(32, least=2)
    source = shards(rig, mib, seed=10)
    lend_s5cmd(rig.folder)

    def on_pod(path: Path) -> str:
        return pods.on_main(rig, path).partition(":")[2]

    def up(command: Callable[[str], Command]) -> Run:
        bucket = uploads.new_bucket(rig)
        return Run(command(f"s3://{bucket}/"), partial(uploads.check_and_drop, rig, source, bucket))

    def down(command: Callable[[Path], Command]) -> Run:
        copy = rig.fresh()
        return Run(command(copy), partial(rig.check_and_remove, source, copy))

    sync = [rig.nodeferry, "sync"]
    s5cmd = partial(s5cmd_on, rig, pods.MAIN, "sync")
    with uploads.minio(rig, links.NODE), links.far() as link:
        full = f"s3://{uploads.bucket_of(rig, source)}/"
        ways: dict[str, tuple[Callable[[], Run], Callable[[], Run]]] = {
            "pod to bucket": (
                partial(up, lambda to: [*sync, pods.on_main(rig, source), to]),
                partial(up, lambda to: s5cmd(f"{on_pod(source)}/", to)),
            ),
            "bucket to pod": (
                partial(down, lambda to: [*sync, full, pods.on_main(rig, to)]),
                partial(down, lambda to: s5cmd(f"{full}*", f"{on_pod(to)}/")),
            ),
        }
        for way, (ours, peer) in ways.items():
            timed, traffic = race(rig, link, {"nodeferry": ours, "s5cmd on the pod": peer})
            yield against(f"Far: {mib} MiB, {way}", timed[0], timed[1:], None)
            yield share_of_data(traffic, mib)


def pod_to_pod(rig: Rig) -> Iterator[Line]:
    mib = 4 * rig.scaled(32, least=2)
    data = {"sender": rig.fresh(), "receiver": rig.fresh()}
    source = shards(rig, mib, seed=11, folder=data["sender"] / "out")
    data["receiver"].mkdir()
    pipe = (
        "kubectl exec sender -- tar -C /data/out -c . | kubectl exec -i receiver -- tar -C {to} -x"
    )

    def run(command: Callable[[str], Command]) -> Run:
        copy = data["receiver"] / rig.fresh().name
        copy.mkdir()
        return Run(command(f"/data/{copy.name}"), partial(rig.check_and_remove, source, copy))

    runs: dict[str, Callable[[], Run]] = {
        "nodeferry": partial(
            run, lambda to: [rig.nodeferry, "sync", "sender:/data/out", f"receiver:{to}"]
        ),
        "tar through two kubectl execs": partial(
            run, lambda to: ["bash", "-o", "pipefail", "-c", pipe.format(to=to)]
        ),
    }
    with group(rig, "pair", data), links.far() as link:
        (ours, *peers), traffic = race(rig, link, runs)
    yield against(f"Far: {mib} MiB, pod to pod", ours, peers, None)
    yield share_of_data(traffic, mib)


@contextlib.contextmanager
def narrow_group(rig: Rig, name: str, data: dict[str, Path]) -> Iterator[Link]:
    """Starts pods, limits their links and the driver's, and yields the driver's."""
    with (
        group(rig, name, data),
        links.narrow_pods(rig, data, MEGABITS),
        links.narrow_driver(rig, MEGABITS) as link,
    ):
        yield link


def for_each(rig: Rig, data: dict[str, Path], at_once: int, command: Command) -> Command:
    """Runs a command for each pod, whose name takes the place of `{}`."""
    names = rig.fresh()
    names.write_text("\n".join(data))
    return ["xargs", "-a", names, f"-P{at_once}", "-I{}", *command]


def shard_uploads(rig: Rig) -> Iterator[Line]:
    count, mib = 8, 4 * rig.scaled(8, least=1)
    data = {f"uploader-{number}": rig.fresh() for number in range(count)}
    expected = rig.fresh()
    expected.mkdir()
    for number, (name, folder) in enumerate(data.items()):
        rig.copy_of(shards(rig, mib, 20 + number, folder / "out"), expected / name)
        lend_s5cmd(folder)

    def run(command: Callable[[str], Command]) -> Run:
        bucket = uploads.new_bucket(rig)
        return Run(command(bucket), partial(uploads.check_and_drop, rig, expected, bucket))

    def sync(route: str, bucket: str) -> Command:
        flags = ["-l", "group=uploaders", "--route", route]
        return [rig.nodeferry, "sync", *flags, "*:/data/out", f"s3://{bucket}/{{node}}"]

    def s5cmds(bucket: str) -> Command:
        each = s5cmd_on(rig, "{}", "sync", "/data/out/", f"s3://{bucket}/{{}}/")
        return for_each(rig, data, count, each)

    runs: dict[str, Callable[[], Run]] = {
        "nodeferry": partial(run, partial(sync, "auto")),
        "s5cmd on each pod": partial(run, s5cmds),
        "`--route exec`": partial(run, partial(sync, "exec")),
    }
    with uploads.minio(rig, links.NODE), narrow_group(rig, "uploaders", data) as link:
        (ours, s5cmd, relay), traffic = race(rig, link, runs)
    work = f"{count} pods upload {mib} MiB each, every link {MEGABITS} Mbit/s"
    yield against(work, ours, [s5cmd], 1)
    yield against("The same, against the relay through the driver", ours, [relay], 6)
    yield share_of_data(traffic, count * mib)


def fan_out(rig: Rig) -> Iterator[Line]:
    count, mib = rig.scaled(16, least=3), 4 * rig.scaled(8, least=1)
    source = shards(rig, mib, seed=12)
    data = {f"reader-{number}": rig.fresh() for number in range(count)}
    for folder in data.values():
        folder.mkdir()

    def run(command: Callable[[str], Command]) -> Run:
        name = rig.fresh().name

        def check() -> None:
            for folder in data.values():
                rig.check_and_remove(source, folder / name)

        return Run(command(f"/data/{name}"), check)

    def sync(to: str) -> Command:
        return [rig.nodeferry, "sync", "-l", "group=readers", source, f"*:{to}"]

    def rsyncs(to: str) -> Command:
        return for_each(rig, data, 8, pods.rsync(rig, "-aW", str(source), f"{{}}:{to}"))

    with narrow_group(rig, "readers", data) as link:
        (ours, *peers), traffic = race(
            rig, link, {"nodeferry": partial(run, sync), "8 rsync -aW": partial(run, rsyncs)}
        )
    yield against(f"{mib} MiB to {count} pods, every link {MEGABITS} Mbit/s", ours, peers, 10)
    copies = statistics.median(each.total for each in traffic) / (mib * MIB)
    work = "The same, bytes over the driver's link"
    yield Line(work, f"{copies:.2f} copies", target="< 1.3", met=copies < 1.3)
