"""What test_tune.py runs in the head pod: `tune_driver.py start|restore|in-bucket`."""

import json
import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import ray
from nodeferry.ray import SyncCallback, storage
from pyarrow.fs import S3FileSystem
from ray import tune

RESULTS = "/home/user/results"
STEPS = 6


def train(config):
    name, first = config["name"], 0
    if checkpoint := tune.get_checkpoint():
        with checkpoint.as_directory() as folder:
            last = int(Path(folder, "step").read_text())
            assert Path(folder, "weights").read_bytes() == random.Random(last).randbytes(100_000)
        first = last + 1
    Path("big.scratch").touch()
    for step in range(first, STEPS):
        with open("train.log", "a") as log:
            print(step, socket.gethostname(), file=log)
        # It stays at 2 until its pod is deleted, and at 4 until its driver is killed.
        while name == "victim" and step in (2, 4) and step != first:
            time.sleep(0.1)
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step").write_text(str(step))
            Path(folder, "weights").write_bytes(random.Random(step).randbytes(100_000))
            tune.report({"step": step}, checkpoint=tune.Checkpoint.from_directory(folder))
    Path("artifact.bin").write_bytes(random.Random(name).randbytes(100_000))


def needs(config):
    return {"CPU": 0, "head": 1} if config["name"] == "home" else {"CPU": 1}


def new_tuner(names, path, files, callback):
    return tune.Tuner(
        trainable,
        param_space={"name": tune.grid_search(names)},
        tune_config=tune.TuneConfig(trial_dirname_creator=lambda trial: trial.config["name"]),
        run_config=tune.RunConfig(
            name="search",
            storage_path=path,
            storage_filesystem=files,
            callbacks=[callback],
            failure_config=tune.FailureConfig(max_failures=2),
        ),
    )


Path("/tmp/driver.pid").write_text(str(os.getpid()))
ray.init(address="auto")
trainable = tune.with_resources(train, lambda config: tune.PlacementGroupFactory([needs(config)]))
if sys.argv[1] == "start":
    callback = SyncCallback(upload="s3://experiments/team", exclude=["*.scratch"])
    tuner = new_tuner(["victim", "steady", "home"], RESULTS, storage(RESULTS), callback)
elif sys.argv[1] == "restore":
    tuner = tune.Tuner.restore(f"{RESULTS}/search", trainable, storage_filesystem=storage(RESULTS))
else:
    bucket = S3FileSystem(
        access_key=os.environ["AWS_ACCESS_KEY_ID"],
        secret_key=os.environ["AWS_SECRET_ACCESS_KEY"],
        endpoint_override=os.environ["AWS_ENDPOINT_URL"],
    )
    tuner = new_tuner(["steady"], "experiments/own", bucket, SyncCallback(policy="periodic"))
results = tuner.fit()
ended = {result.config["name"]: result.checkpoint.path for result in results if not result.error}
Path(f"/tmp/{sys.argv[1]}.json").write_text(json.dumps(ended))
