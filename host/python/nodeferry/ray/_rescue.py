"""Fetches the results that only a head holds, before it is terminated."""

from __future__ import annotations

import os
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import quote

from ..cluster import Cluster
from ..errors import TransferError

FOLDER = "nodeferry-results"
_KEPT = ("conflicts", "incomplete", "replaced")
_MISSING = 3
_FIND_KEPT = (
    f'cd; [ -e "$1" ] || exit {_MISSING}; cd "$1" && '
    "find . -path '*/.nodeferry/*' -prune -type d -print0"
)


def rescue(cluster: Cluster, head: str, jobs: Mapping[str, Any], into: Path) -> bool:
    """Returns whether there was anything to fetch."""
    roots = {name: _root(job["to"]) for name, job in jobs.items() if _ends_on_the_driver(job)}
    return any([_fetch(cluster, head, root, into / name) for name, root in roots.items()])


def _ends_on_the_driver(job: Mapping[str, Any]) -> bool:
    def is_far(place: str) -> bool:
        return ":" in place and not place.startswith((".", "/", "~"))

    from_nodes = is_far(job["from"]) and "://" not in job["from"]
    return from_nodes and not is_far(job["to"]) and not job.get("upload")


def _root(destination: str) -> str:
    """Up to the first name that differs between nodes."""
    names = PurePosixPath(destination.removeprefix("~/")).parts
    return f"{PurePosixPath(*takewhile(lambda name: '{node}' not in name, names))}/"


def _fetch(cluster: Cluster, head: str, root: str, into: Path) -> bool:
    found = cluster.exec(head, ["sh", "-c", _FIND_KEPT, "sh", root])
    if found.exit_code == _MISSING:
        return False
    if found.exit_code != 0:
        raise TransferError(f"cannot search {root} on {head}: {os.fsdecode(found.stderr)}")
    cluster.sync_down(head, root, into / "files", links="keep")
    # No copy takes these along. Each gets one name, since the head chose its path.
    for path in map(PurePosixPath, os.fsdecode(found.stdout).split("\0")):
        if path.name in _KEPT:
            name = quote(str(path), safe="")
            cluster.sync_down(head, f"{root}{path}", into / "kept" / name, links="keep")
    return True
