"""Says what must be home. It knows only what was written, and which flushes succeeded."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from home import Entry, Folder, Hop, Link, describe, extends
from promises import Broken, Promise
from source import File, Inode, Source, entry_of

CHECKPOINT = re.compile(r"(?P<series>.*)/checkpoint-(?P<step>\w+)/")
# `replaced/` keeps a path's first version, and this many of the newest.
NEWEST_KEPT = 3

Written = dict[tuple[Source, str], Entry]


@dataclass(eq=False)
class Claim:
    """A version that was home, and has to stay there."""

    source: Source
    path: str
    entry: Entry
    # How many versions the path had had when this one came home.
    version: int
    # Whether a shorter version has come home since, which put this one out of its writer's reach.
    is_replaced: bool = False


class Oracle:
    def __init__(self, *, delete: bool, keep: int) -> None:
        self.delete = delete
        self.keep = keep
        self.may_have_pruned = False
        self.records_are_damaged = False
        # The steps of each series that have been saved whole.
        self.whole: dict[str, set[int]] = defaultdict(set)
        # Paths that come and go during a flush, so that neither name is owed.
        self.moving: set[str] = set()
        self._inodes: dict[str, set[Inode]] = defaultdict(set)
        self._latest: Written = {}
        self._versions: Counter[str] = Counter()
        self._claims: list[Claim] = []
        self._foreign: list[tuple[str, str, bytes]] = []

    def note_change(self, source: Source, path: str, inode: Inode | None) -> None:
        """Records what a path holds now, and ends the claims that the change may lawfully undo."""
        old = self._latest.pop((source, path), None)
        new = None
        if inode is not None:
            new = entry_of(inode)
            self._inodes[path].add(inode)
            self._latest[source, path] = new
            if old is None or not extends(new, old):
                self._versions[path] += 1
        self._claims = [
            claim
            for claim in self._claims
            if claim.path != path or self._survives(claim, source, new)
        ]

    def note_foreign(self, hop: str, path: str, data: bytes) -> None:
        """Records a file that someone else has put on a hop, or changed there."""
        self._inodes[path].add(File(data))
        self._foreign.append((hop, path, data))
        self._claims = [claim for claim in self._claims if claim.path != path]

    def note_damage(self) -> None:
        """Without its records the host may set each copy aside once more, which uses up places."""
        self.records_are_damaged = True
        self._versions.update(list(self._versions))

    def written(self, sources: list[Source]) -> Written:
        return {
            (source, path): entry
            for (source, path), entry in self._latest.items()
            if source in sources and path not in self.moving
        }

    def may_be_pruned(self, path: str) -> bool:
        found = CHECKPOINT.match(path)
        if not self.may_have_pruned or not found or not found["step"].isdigit():
            return False
        newer = [step for step in self.whole[found["series"]] if step > int(found["step"])]
        return len(newer) >= self.keep

    def check(self, hop: Hop, written: Written) -> Iterator[Broken]:
        """Judges a hop after a flush that succeeded, and that began when `written` was taken."""
        yield from self._check_bytes(hop)
        yield from self._check_written(hop, written)
        yield from self._check_claims(hop)
        for name, path, data in list(self._foreign):
            if name == hop.name and not hop.holds(path, data):
                self._foreign.remove((name, path, data))
                yield Broken(Promise.DELETING, f"{hop.lacks(path, data)}, which was not the job's")

    def check_node(self, source: Source) -> Iterator[Broken]:
        for path in source.tree:
            if not (os.path.lexists(source.container.results / path) or self.may_be_pruned(path)):
                promise = Promise.WHOLE if CHECKPOINT.match(path) else Promise.DELETING
                yield Broken(promise, f"{path} was removed from {source.name}")

    def confirm(self, written: Written, hops: list[Hop]) -> None:
        """Records that a flush has brought `written` home."""
        self.records_are_damaged = False
        for claim in list(self._claims):
            now = written.get((claim.source, claim.path))
            if claim.is_replaced or now is None:
                continue
            if extends(now, claim.entry):
                self._claims.remove(claim)
            elif claim.path not in claim.source.open_paths:
                claim.is_replaced = True
        for (source, path), entry in written.items():
            is_current = extends(self._latest.get((source, path)), entry)
            if is_current and all(hop.holds(path, entry, or_longer=True) for hop in hops):
                self._claims.append(Claim(source, path, entry, self._versions[path]))

    def _survives(self, claim: Claim, writer: Source, new: Entry | None) -> bool:
        if not isinstance(claim.entry, bytes):
            return False
        if claim.is_replaced or claim.source is not writer:
            return True
        if new is None:
            # A checkpoint is one group, so its copy may follow a removal even without `delete`.
            return not self.delete and not CHECKPOINT.match(claim.path)
        if not isinstance(new, bytes):
            return False
        return len(new) < len(claim.entry) or new.startswith(claim.entry)

    def _check_bytes(self, hop: Hop) -> Iterator[Broken]:
        for path, copies in hop.copies.items():
            for stored, copy in copies.items():
                if not self._was_written(path, copy):
                    self._inodes[path].add(File(copy) if isinstance(copy, bytes) else copy)
                    yield Broken(Promise.BYTES, f"the {hop.name} has {stored} ({describe(copy)})")

    def _was_written(self, path: str, copy: Entry) -> bool:
        """A file that was read while it was being written is a prefix of one of its versions."""
        if isinstance(copy, Folder):
            return True
        if isinstance(copy, Link):
            return copy in self._inodes[path]
        files = [inode for inode in self._inodes[path] if isinstance(inode, File)]
        return any(version.startswith(copy) for file in files for version in file.versions)

    def _check_written(self, hop: Hop, written: Written) -> Iterator[Broken]:
        for (source, path), entry in written.items():
            now = self._latest.get((source, path))
            if not extends(now, entry) or self.may_be_pruned(path):
                continue
            if not hop.holds(path, entry, or_longer=now != entry):
                promise = Promise.HOME
                if self.may_have_pruned and CHECKPOINT.match(path):
                    promise = Promise.WHOLE
                elif path.endswith(".mapped"):
                    promise = Promise.RECORDS
                yield Broken(promise, hop.lacks(path, entry))

    def _check_claims(self, hop: Hop) -> Iterator[Broken]:
        for claim in list(self._claims):
            later_versions = self._versions[claim.path] - claim.version
            is_within_bound = claim.version == 1 or later_versions <= NEWEST_KEPT
            if not is_within_bound or self.may_be_pruned(claim.path):
                continue
            if not hop.holds(claim.path, claim.entry, or_longer=True):
                self._claims.remove(claim)
                detail = f"{hop.lacks(claim.path, claim.entry)}, and it was home before"
                yield Broken(self._promise_of_loss(claim, later_versions), detail)

    def _promise_of_loss(self, claim: Claim, later_versions: int) -> Promise:
        if self.records_are_damaged:
            return Promise.RECORDS
        if later_versions > 0:
            return Promise.KEPT
        if self.may_have_pruned and CHECKPOINT.match(claim.path):
            return Promise.WHOLE
        return Promise.DELETING
