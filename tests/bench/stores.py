"""Copies with no node: out of a bucket, between buckets, and between two local folders."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import uploads
from contest import Contender, Run, contest
from copies import Tool, nodeferry
from memory import Peaks
from report import Line, against
from rig import Rig


def compare(
    rig: Rig,
    work: str,
    runs: dict[str, Callable[[], Run]],
    target: float | None,
    peaks: Peaks | None = None,
) -> Line:
    """Times each. The first is nodeferry, and the others are its peers.

    Give `peaks` if the first command is only a client, whose memory is not the host's.
    """
    ours, *peers = (Contender(name, run) for name, run in runs.items())
    ours.peaks = peaks or rig.peaks
    contest(rig, [ours, *peers])
    return against(work, ours, peers, target)


def into_folder(rig: Rig, tool: Tool, place: str, source: Path, large: bool) -> Run:
    """A copy of `place`, which holds what `source` does. See copies.whole_copy on `large`."""
    copy = rig.fresh()
    check = rig.check_and_remove if large else rig.check_same
    return Run(tool(place, str(copy)), partial(check, source, copy))


def inputs(rig: Rig) -> list[tuple[str, Path, bool]]:
    """Each one's name and folder, and whether it is large."""
    return [
        (rig.checkpoint_name, rig.checkpoint, True),
        (rig.few_trials_name, rig.few_trials, False),
    ]


def from_bucket(rig: Rig) -> Iterator[Line]:
    tools: dict[str, Tool] = {
        "nodeferry": nodeferry(rig, "sync"),
        "s5cmd": lambda source, copy: ["s5cmd", "sync", f"{source}/*", f"{copy}/"],
    }

    def into_bucket(tool: Tool, place: str, source: Path) -> Run:
        bucket = uploads.new_bucket(rig)
        check = partial(uploads.check_and_drop, rig, source, bucket)
        return Run(tool(place, f"s3://{bucket}"), check)

    with uploads.minio(rig):
        for name, source, large in inputs(rig):
            place = f"s3://{uploads.bucket_of(rig, source)}"
            target = 1 if large else None
            runs: dict[str, Callable[[], Run]] = {
                label: partial(into_folder, rig, tool, place, source, large)
                for label, tool in tools.items()
            }
            yield compare(rig, f"{name} from a bucket", runs, target)
            runs = {
                label: partial(into_bucket, tool, place, source) for label, tool in tools.items()
            }
            yield compare(rig, f"{name}, bucket to bucket", runs, 1)


def local(rig: Rig) -> Iterator[Line]:
    tools: dict[str, Tool] = {
        "nodeferry": nodeferry(rig, "sync"),
        "rsync -a": lambda source, copy: ["rsync", "-a", f"{source}/", copy],
    }
    for name, source, large in inputs(rig):
        runs: dict[str, Callable[[], Run]] = {
            label: partial(into_folder, rig, tool, str(source), source, large)
            for label, tool in tools.items()
        }
        yield compare(rig, f"{name}, between local folders", runs, 1 if large else None)
