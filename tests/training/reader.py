"""Loads every checkpoint that a place shows, for as long as a scenario runs."""

import threading
from contextlib import contextmanager, suppress

from frameworks import Failure
from stamps import Stamp
from waiting import wait_for


class Reader:
    """Judges only what has really been there.

    Neither a listing nor the reading of several files is atomic. So it lists, reads, and lists
    again, and judges a checkpoint only if both listings agree on it. One that was replaced or
    removed meanwhile is left to the next look.
    """

    def __init__(self, name, place, framework, log):
        self.name = name
        self.place = place
        #: The highest stamp that has been seen here.
        self.newest = Stamp(0, 0)
        #: How many versions of checkpoints have been loaded.
        self.loads = 0
        self._framework = framework
        self._log = log
        # The files' versions and the stamp of each checkpoint, by its path.
        self._loaded = {}
        # What the place showed when it last held still, and the stamps of that.
        self._last_listing = {}
        self._last_seen = {}
        self._error = None
        self._lock = threading.Lock()

    @contextmanager
    def running(self):
        stop = threading.Event()

        def keep_looking():
            try:
                while not stop.wait(self.place.pause_seconds):
                    self._look()
            except Exception as error:
                self._error = error

        thread = threading.Thread(target=keep_looking)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
        self.check()

    def check(self):
        """Raises what the thread has found."""
        if self._error:
            raise self._error

    def checkpoints(self):
        """The stamp of each checkpoint that is visible now, by its path."""
        wait_for(f"{self.name} to hold still", self._look)
        return self._last_seen

    def _look(self):
        """Loads what is new, and returns whether the place held still meanwhile."""
        with self._lock:
            before = self.place.visible()
            if before == self._last_listing:
                return True
            contents = self._read_changed(before)
            after = self.place.visible()
            for path, content in contents.items():
                if before[path] == after.get(path):
                    self._load(path, before[path], content)
            if before != after or any(self._is_new(*each) for each in after.items()):
                return False
            self._loaded = {path: self._loaded[path] for path in after}
            self._last_listing = after
            self._last_seen = {path: stamp for path, (_, stamp) in self._loaded.items()}
            self._check_newest_is_there()
            return True

    def _is_new(self, path, files):
        return path not in self._loaded or self._loaded[path][0] != files

    def _read_changed(self, visible):
        contents = {}
        for path, files in visible.items():
            if self._is_new(path, files):
                with suppress(FileNotFoundError):
                    contents[path] = {file: self.place.read(file) for file in files}
        return contents

    def _load(self, path, files, content):
        try:
            stamp = self._framework.load(path, content)
        except Failure as failure:
            if self._is_being_removed(path, files):
                self._log(f"  {self.name}: {path} was removed while it was read")
                return
            self._log(f"  {self.name}: {path} is broken")
            raise Failure(f"{self.name}: {failure}") from failure
        self._log(f"    {self.name} shows {path}: {stamp}, in {len(files)} files")
        self._loaded[path] = (files, stamp)
        self.loads += 1
        self.newest = max(self.newest, stamp)

    def _is_being_removed(self, path, files):
        """Whether a checkpoint that had loaded was losing files, and has lost more since."""
        if path not in self._loaded or not files.keys() < self._loaded[path][0].keys():
            return False
        now = self.place.visible().get(path)
        return now is None or now.keys() < files.keys()

    def _check_newest_is_there(self):
        """From the first commit on there is always a checkpoint, and never only older ones."""
        stamps = self._last_seen
        if max((stamp.step for stamp in stamps.values()), default=0) < self.newest.step:
            left = ", ".join(f"{path} ({stamp})" for path, stamp in stamps.items()) or "nothing"
            raise Failure(f"{self.name} had {self.newest}, and now has {left}")
