"""Writes a container's files, and remembers what they hold."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from cluster import Container
from home import Entry, Folder, Link


class File:
    """An inode, with each content that it has had. An append extends the last of them."""

    def __init__(self, data: bytes) -> None:
        self.versions = [data]


Inode = File | Link | Folder


def entry_of(inode: Inode) -> Entry:
    return inode.versions[-1] if isinstance(inode, File) else inode


class Source:
    """The results folder of one life of a container."""

    def __init__(
        self,
        container: Container,
        rank: int,
        life: int,
        on_change: "Callable[[Source, str, Inode | None], None]",
    ) -> None:
        self.container = container
        self.rank = rank
        self.life = life
        self.name = f"n{rank}.{life}"
        # The folder that no other rank writes to.
        self.own = f"n{rank}"
        # Files, links and empty folders, by path.
        self.tree: dict[str, Inode] = {}
        self.open_paths: set[str] = set()
        self._on_change = on_change
        self._writes = 0

    def content(self, size: int) -> bytes:
        """Bytes that no other write has: each line names its writer, its write and its place."""
        self._writes += 1
        prefix = f"{self.name} write {self._writes} line "
        lines = (f"{prefix}{line:07}\n" for line in range(size // (len(prefix) + 8) + 1))
        return "".join(lines).encode()

    def data(self, path: str) -> bytes:
        return self._file(path).versions[-1]

    def below(self, folder: str) -> list[str]:
        return sorted(path for path in self.tree if path.startswith(f"{folder}/"))

    def save(self, path: str, data: bytes) -> None:
        """Writes a file in place."""
        self._prepare(path).write_bytes(data)
        if path in self.tree:
            self.note_rewrite(path, data)
        else:
            self._set(path, File(data))

    def append(self, path: str, size: int) -> None:
        data = self.content(size)
        if path not in self.tree:
            self.save(path, data)
            return
        with self._prepare(path).open("ab") as file:
            file.write(data)
        self._file(path).versions[-1] += data
        self._announce(self._file(path))

    def change_byte(self, path: str, offset: int) -> None:
        with self._prepare(path).open("r+b") as file:
            os.pwrite(file.fileno(), b"#", offset)
        self.note_rewrite(path, self.data(path)[:offset] + b"#" + self.data(path)[offset + 1 :])

    def truncate(self, path: str, size: int) -> None:
        os.truncate(self._prepare(path), size)
        self.note_rewrite(path, self.data(path)[:size])

    def note_rewrite(self, path: str, data: bytes) -> None:
        self._file(path).versions.append(data)
        self._announce(self._file(path))

    def rename(self, old: str, new: str) -> None:
        """Renames a file, a link or a folder."""
        self._prepare(old).rename(self._prepare(new))
        for path in self.below(old) or [old]:
            self._set(new + path.removeprefix(old), self.tree[path])
            self._set(path, None)

    def remove(self, path: str) -> None:
        if path in self.tree:
            self._prepare(path).unlink()
            self._set(path, None)
            return
        # Pruning may be removing the same folder.
        shutil.rmtree(self.container.results / path, ignore_errors=True)
        for inside in self.below(path):
            self._set(inside, None)

    def symlink(self, path: str, target: str) -> None:
        draft = self._outside()
        draft.symlink_to(target)
        draft.rename(self._prepare(path))
        self._set(path, Link(target))

    def hard_link(self, path: str, existing: str) -> None:
        draft = self._outside()
        draft.hardlink_to(self._prepare(existing))
        draft.rename(self._prepare(path))
        # A rename onto another name of the same inode leaves both.
        draft.unlink(missing_ok=True)
        self._set(path, self.tree[existing])

    def make_folder(self, path: str) -> None:
        self._prepare(path).mkdir()
        self._set(path, Folder())

    def set_times(self, folder: str, seconds: float) -> None:
        for path in [*self.below(folder), folder]:
            # The folder may have been pruned.
            with suppress(FileNotFoundError):
                os.utime(self.container.results / path, (seconds, seconds))

    def _file(self, path: str) -> File:
        inode = self.tree[path]
        assert isinstance(inode, File), path
        return inode

    def _prepare(self, path: str) -> Path:
        place = self.container.results / path
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    def _outside(self) -> Path:
        return self.container.results.with_name("draft")

    def _announce(self, file: File) -> None:
        for path, inode in self.tree.items():
            if inode is file:
                self._on_change(self, path, file)

    def _set(self, path: str, inode: Inode | None) -> None:
        if inode is None:
            del self.tree[path]
        else:
            self.tree[path] = inode
        self._on_change(self, path, inode)
