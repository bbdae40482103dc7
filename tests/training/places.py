"""What a user can see of the checkpoints in a folder or a bucket.

`visible` gives, for each checkpoint, a version of each of its files by their paths. A version
changes whenever the file does.
"""

import os
from collections import defaultdict
from contextlib import suppress

from bucket import Bucket


class Folder:
    """A checkpoint is visible here as soon as anything has its name."""

    pause_seconds = 0.03

    def __init__(self, root, framework):
        self.uri = str(root)
        self._root = root
        self._framework = framework

    def visible(self):
        found = {}
        for path, entry in walk(self._root):
            if checkpoint := self._framework.checkpoint_of(path):
                files = found.setdefault(checkpoint, {})
                with suppress(FileNotFoundError):
                    if not entry.is_dir():
                        status = entry.stat()
                        files[path] = (status.st_ino, status.st_size, status.st_ctime_ns)
        return found

    def read(self, path):
        return (self._root / path).read_bytes()


def walk(folder, prefix=""):
    try:
        entries = list(os.scandir(folder))
    except FileNotFoundError:
        return
    for entry in entries:
        if entry.name != ".nodeferry":
            yield prefix + entry.name, entry
            if entry.is_dir():
                yield from walk(entry.path, f"{prefix}{entry.name}/")


class Prefix(Bucket):
    """A checkpoint is visible here once its marker is."""

    pause_seconds = 0.2

    def __init__(self, port, name, framework):
        super().__init__(port, name, "results")
        self._framework = framework

    def visible(self):
        found = defaultdict(dict)
        for key, etag in self._list():
            path = key.removeprefix(self.prefix)
            if checkpoint := self._framework.checkpoint_of(path):
                found[checkpoint][path] = etag
        marker = self._framework.marker
        return {name: files for name, files in found.items() if name + marker in files}

    def read(self, path):
        return self._request("GET", self.prefix + path)
