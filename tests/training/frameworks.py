"""The three frameworks, and how each names and loads its checkpoints."""

import hashlib
import re
import tempfile
import threading
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from torch.distributed.checkpoint import CheckpointException

import train_dcp
import train_lightning
import train_transformers

# Loading a model changes PyTorch's global settings for a while.
LOADING = threading.Lock()
# The stamp of everything that has loaded, by its digest. Both hops mostly show the same bytes.
LOADED = {}

warnings.filterwarnings("ignore", "torch.distributed is disabled")


class Failure(Exception):
    """nodeferry did not do what it promises."""


@dataclass(frozen=True)
class Framework:
    name: str
    #: The training program. Its `load` returns the stamp of a checkpoint.
    program: ModuleType
    #: A regular expression for a checkpoint's path below the results.
    pattern: str
    #: What follows that path in the name of the file that makes it visible in a bucket.
    marker: str
    #: How many files a save writes on all nodes together.
    files: int
    rotates: bool = False

    def checkpoint_of(self, path):
        """The checkpoint that a path is or is part of, if any."""
        match = re.match(f"({self.pattern})(/|$)", path)
        return match and match[1]

    def load(self, checkpoint, files):
        """Loads a checkpoint from its files' bytes, by their paths, and returns its stamp."""
        digests = frozenset((path, hashlib.md5(data).digest()) for path, data in files.items())
        with LOADING:
            if digests not in LOADED:
                LOADED[digests] = self._load(checkpoint, files)
            return LOADED[digests]

    def _load(self, checkpoint, files):
        with tempfile.TemporaryDirectory() as folder:
            for path, data in files.items():
                Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, path).write_bytes(data)
            try:
                assert files, "it is an empty folder"
                return self.program.load(Path(folder, checkpoint))
            except (Exception, CheckpointException) as error:
                sizes = {path: len(data) for path, data in sorted(files.items())}
                raise Failure(f"{checkpoint} does not load: {error!r}. It has {sizes}") from error


FRAMEWORKS = [
    Framework("DCP", train_dcp, r"step_\d+", "/.metadata", files=4),
    Framework(
        "Trainer",
        train_transformers,
        r"checkpoint-\d+",
        "/trainer_state.json",
        files=10,
        rotates=True,
    ),
    Framework("Lightning", train_lightning, r"checkpoints/last\.ckpt", "", files=1),
]
