"""What a hop holds, by the paths that its files had on the nodes."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Folder:
    pass


Entry = bytes | Link | Folder

KEPT_FOLDER = r"(?:conflicts/(?:\.nodeferry/replaced/)?[^/]+|replaced|incomplete)/"
KEPT_PREFIX = re.compile(rf"^\.nodeferry/{KEPT_FOLDER}(?:(?:\.nodeferry/)?{KEPT_FOLDER})*")
KEPT_SUFFIX = re.compile(r"(?:\.~\w+~)+(?=/|$)")


def read_folder(top: Path) -> dict[str, Entry]:
    entries: dict[str, Entry] = {}
    for parent, folders, files in os.walk(top):
        for name in folders + files:
            path = Path(parent, name)
            relative = str(path.relative_to(top))
            if path.is_symlink():
                entries[relative] = Link(os.readlink(path))
            elif name in folders:
                entries[relative] = Folder()
            else:
                entries[relative] = path.read_bytes()
    return entries


def describe(entry: Entry) -> str:
    """Names an entry. A file's first and last lines say which writes made it."""
    if not isinstance(entry, bytes):
        return repr(entry)
    lines = entry.splitlines() or [b""]
    return f"{len(entry)} bytes, {lines[0][:60]!r} to {lines[-2:][0][:60]!r}"


class Hop:
    def __init__(self, name: str, entries: Mapping[str, Entry]) -> None:
        self.name = name
        self.entries = entries
        # For each path of a node, its copies by the names that they have here.
        self.copies: dict[str, dict[str, Entry]] = defaultdict(dict)
        for stored, entry in entries.items():
            path = KEPT_SUFFIX.sub("", KEPT_PREFIX.sub("", stored))
            if ".nodeferry" not in path.split("/"):
                self.copies[path][stored] = entry

    def holds(self, path: str, entry: Entry, *, or_longer: bool = False) -> bool:
        copies = self.copies.get(path, {}).values()
        return any(extends(copy, entry) if or_longer else copy == entry for copy in copies)

    def lacks(self, path: str, entry: Entry) -> str:
        """Says what is missing, and what is there instead."""
        lines = [f"the {self.name} lacks {path} ({describe(entry)})"]
        for stored, copy in self.copies.get(path, {}).items():
            lines.append(f"it has {stored} ({describe(copy)})")
        return "\n      ".join(lines)


def extends(new: Entry | None, old: Entry) -> bool:
    """Whether `new` is `old`, or is `old` with more appended."""
    if isinstance(new, bytes) and isinstance(old, bytes):
        return new.startswith(old)
    return new == old
