"""What test_train.py runs in the head pod: `train_driver.py NAME`, where NAME is one of `RUNS`."""

import json
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import ray
from nodeferry.ray import TrainSyncCallback, storage
from pyarrow.fs import S3FileSystem
from ray import train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

RESULTS = "/home/user/results"
UPLOAD = {"upload": "s3://experiments/team", "policy_config": {"upload_debounce": "100ms"}}
# In `stall`, rank 1 does not store its part of the second checkpoint.
RUNS = {
    "torn": {"steps": 3, "stall": True, "sync": UPLOAD | {"exclude": ["*.scratch"]}},
    "lost": {"steps": 3, "stall": True, "sync": UPLOAD},
    "interrupted": {"steps": 3, "stall": True, "sync": UPLOAD | {"policy_config": None}},
    "resumed": {"steps": 2, "name": "interrupted", "sync": {"upload": "s3://experiments/other"}},
    "in-bucket": {"steps": 1, "sync": {}},
    "on-head": {"steps": 1, "needs": {"CPU": 0, "head": 0.5}, "sync": UPLOAD},
    "denied": {"steps": 1, "sync": {"namespace": "default"}},
}


def shard(step, rank):
    return random.Random(f"{step} {rank}").randbytes(100_000)


def stall(*_):
    while not Path("/tmp/fail").exists():
        with open("stalled.log", "a") as log:
            log.write("stalled\n")
        time.sleep(0.2)
    Path("/tmp/fail").unlink()
    raise OSError("the disk broke")


def work(config):
    rank = train.get_context().get_world_rank()
    first = 0
    if checkpoint := train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            last = int(Path(folder, "step-0").read_text())
            for each in (0, 1):
                assert Path(folder, f"shard-{each}").read_bytes() == shard(last, each)
        first = last + 1
    Path("big.scratch").touch()
    for step in range(first, config["steps"]):
        with open("train.log", "a") as log:
            # Not `print`, which Train 2.52 redirects to its own log.
            log.write(f"{step} {socket.gethostname()}\n")
        stalls = config.get("stall") and (first, step, rank) == (0, 1, 1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, f"step-{rank}").write_text(str(step))
            Path(folder, f"shard-{rank}").write_bytes(shard(step, rank))
            part = train.Checkpoint.from_directory(folder)
            train.report({"step": step}, part, checkpoint_upload_fn=stall if stalls else None)
    Path("artifact.bin").write_text(socket.gethostname())


def place(name):
    if name == "on-head":
        return {"storage_path": RESULTS}
    if name != "in-bucket":
        return {"storage_path": RESULTS, "storage_filesystem": storage(RESULTS)}
    bucket = S3FileSystem(
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
    )
    return {"storage_path": "experiments/own", "storage_filesystem": bucket}


name = sys.argv[1]
run = RUNS[name]
Path("/tmp/driver.pid").write_text(str(os.getpid()))
ray.init(address="auto")
callback = TrainSyncCallback(**run["sync"])
trainer = DataParallelTrainer(
    work,
    train_loop_config=run,
    scaling_config=train.ScalingConfig(num_workers=2, resources_per_worker=run.get("needs")),
    run_config=train.RunConfig(
        name=run.get("name", name),
        callbacks=[callback],
        failure_config=train.FailureConfig(max_failures=2),
        **place(name),
    ),
)
result = trainer.fit()
ended = {"checkpoint": result.checkpoint.path, "errors": callback.errors}
Path(f"/tmp/{name}.json").write_text(json.dumps(ended))
