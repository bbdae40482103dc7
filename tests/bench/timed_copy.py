"""Times one copy made from Python, for entrances.py: `timed_copy.py RESULT VERB ARGUMENT...`.

The seconds go to the file RESULT. They leave out imports, and the start of a private host.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path

import nodeferry


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def by_cluster(method: str, pod: str, source: str, copy: str) -> float:
    with nodeferry.Cluster(selector=f"group={pod}") as cluster:
        cluster.nodes()
        return seconds(lambda: getattr(cluster, method)(pod, source, copy))


def by_pyarrow(verb: str, source: str, copy: str) -> float:
    """Copies as Ray does when it saves or restores a checkpoint."""
    import pyarrow.fs
    from nodeferry.ray import storage
    from ray.train._internal.storage import _download_from_fs_path, _upload_to_fs_path

    way, store = verb.split("_")
    if store == "s3":
        remote = pyarrow.fs.S3FileSystem(
            access_key=os.environ["AWS_ACCESS_KEY_ID"],
            secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
            region=os.environ["AWS_REGION"],
            endpoint_override=os.environ["AWS_ENDPOINT_URL"],
        )
    else:
        remote = storage(copy if way == "to" else source, address="127.0.0.1")
    if way == "to":
        return seconds(lambda: _upload_to_fs_path(source, remote, copy))
    return seconds(lambda: _download_from_fs_path(remote, source, copy))


if __name__ == "__main__":
    result, verb, *arguments = sys.argv[1:]
    measure = by_cluster if verb.startswith("copy_") else by_pyarrow
    Path(result).write_text(str(measure(verb, *arguments)))
