"""Uploads to a MinIO server on the same machine."""

import contextlib
import itertools
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from contest import Contender, Run, contest
from report import Line, against
from rig import BenchError, Command, Rig

KEY, SECRET = "benchmark", "not-a-secret"
TUNED_RCLONE = [
    *("--transfers", "32", "--checkers", "32", "--s3-no-check-bucket", "--s3-no-head"),
    *("--fast-list", "--use-server-modtime", "--update"),
]


@contextlib.contextmanager
def minio(rig: Rig, host: str = "127.0.0.1") -> Iterator[None]:
    """Runs a server, and points every client in the rig at it."""
    with socket.create_server((host, 0)) as probe:
        address = f"{host}:{probe.getsockname()[1]}"
    endpoint = f"http://{address}"
    rig.environment |= {
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "S3_ENDPOINT_URL": endpoint,
        "RCLONE_CONFIG_S3_TYPE": "s3",
        "RCLONE_CONFIG_S3_PROVIDER": "Minio",
        "RCLONE_CONFIG_S3_ENV_AUTH": "true",
        "RCLONE_CONFIG_S3_ENDPOINT": endpoint,
    }
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command: Command = ["minio", "server", "--quiet", "--address", address, rig.fresh()]
    quiet = subprocess.DEVNULL
    server = subprocess.Popen(command, env=rig.environment | settings, stdout=quiet, stderr=quiet)
    try:
        wait_until_ready(endpoint)
        yield
    finally:
        server.kill()
        server.wait()


def wait_until_ready(endpoint: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(600):
        with contextlib.suppress(OSError), direct.open(f"{endpoint}/minio/health/cluster"):
            return
        time.sleep(0.1)
    raise BenchError("MinIO did not start")


def new_bucket(rig: Rig) -> str:
    bucket = rig.fresh().name
    rig.run(["rclone", "mkdir", f"s3:{bucket}"])
    return bucket


def bucket_of(rig: Rig, source: Path) -> str:
    """A new bucket that holds what `source` does."""
    bucket = new_bucket(rig)
    rig.run(["s5cmd", "cp", f"{source}/", f"s3://{bucket}/"])
    return bucket


def check_and_drop(rig: Rig, source: Path, bucket: str) -> None:
    """Reads every object back. A bucket of a few large ones is then removed, to spare the cache."""
    rig.run(["rclone", "check", "--fast-list", "--download", source, f"s3:{bucket}"])
    if sum(1 for _ in source.rglob("*")) < 50:
        rig.run(["rclone", "purge", f"s3:{bucket}"])


def upload(rig: Rig, work: str, source: Path, large: bool) -> Iterator[Line]:
    tools: dict[str, Callable[[str], Command]] = {
        "nodeferry": lambda bucket: [rig.nodeferry, "sync", source, f"s3://{bucket}"],
        "s5cmd": lambda bucket: ["s5cmd", "sync", f"{source}/", f"s3://{bucket}/"],
        "rclone": lambda bucket: ["rclone", "sync", *TUNED_RCLONE, source, f"s3:{bucket}"],
    }
    if not large:
        tools["aws s3 sync"] = lambda bucket: ["aws", "s3", "sync", source, f"s3://{bucket}"]
    numbers = itertools.count()
    buckets: dict[str, str] = {}

    def again(name: str, read_back: bool = False) -> Run:
        # The server's MD5 of an object proves its bytes, unless it was sent in parts.
        check: Command = ["rclone", "check", "--fast-list", source, f"s3:{buckets[name]}"]
        check = [*check, "--download"] if read_back else check
        return Run(tools[name](buckets[name]), lambda: rig.run(check))

    def first(name: str) -> Run:
        if large and name in buckets:
            rig.run(["rclone", "purge", f"s3:{buckets[name]}"])
        buckets[name] = f"bucket-{next(numbers)}"
        rig.run(["rclone", "mkdir", f"s3:{buckets[name]}"])
        return again(name, read_back=large)

    def race(run: Callable[[str], Run]) -> list[Contender]:
        contenders = [Contender(name, partial(run, name)) for name in tools]
        contenders[0].peaks = rig.peaks
        contest(rig, contenders)
        return contenders

    with minio(rig):
        ours, s5cmd, rclone, *aws = race(first)
        yield against(f"{work} to a bucket", ours, [s5cmd, rclone], 1)
        if aws:
            yield against("The same, against `aws s3 sync`", ours, aws, 3)
        ours, s5cmd, rclone, *aws = race(again)
        yield against(f"{work} to a bucket, unchanged", ours, [s5cmd, rclone], 1)
        if aws:
            yield against("The same, against `aws s3 sync`", ours, aws, 3)


def small(rig: Rig) -> Iterator[Line]:
    return upload(rig, rig.trials_name, rig.trials, large=False)


def checkpoint(rig: Rig) -> Iterator[Line]:
    return upload(rig, rig.checkpoint_name, rig.checkpoint, large=True)
