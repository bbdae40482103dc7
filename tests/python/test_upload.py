"""The upload of a Ray run's folder, with a real host and bucket and no Ray cluster."""

from types import SimpleNamespace

import pytest
from nodeferry.ray._run import Run
from nodeferry.ray._workers import Workers
from pyarrow.fs import LocalFileSystem

from buckets import bucket
from hosts import LOCAL, host_of
from pods import wait_for


@pytest.fixture
def objects(tmp_path, monkeypatch):
    with bucket("experiments", tmp_path) as made:
        for name, value in made.variables.items():
            monkeypatch.setenv(name, value)
        yield lambda: set(made.objects("run"))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def run(objects, folder):
    storage = SimpleNamespace(
        storage_filesystem=LocalFileSystem(),
        experiment_fs_path=str(folder),
        experiment_dir_name="run",
    )
    job = {"policy": "checkpoints", "policy_config": None, "exclude": []}
    return Run(storage, Workers(LOCAL, None), "s3://experiments", job, staging="")


def save(checkpoint):
    checkpoint.mkdir(parents=True)
    (checkpoint / "weights").write_text("weights")
    return str(checkpoint)


def test_a_checkpoint_that_ray_has_dropped_already_fails_nothing(run, folder, objects):
    run.checkpoint_finished(str(folder / "checkpoint_000000"))
    run.checkpoint_finished(save(folder / "checkpoint_000001"))
    wait_for(objects)
    run.finish()
    assert (objects(), run.errors) == ({"checkpoint_000001/weights"}, [])


def test_hints_reach_the_host_that_replaces_a_killed_one(run, folder, objects):
    run.checkpoint_finished(save(folder / "checkpoint_000000"))
    wait_for(objects)
    host_of(run._workers.nowhere()).kill()
    run.checkpoint_finished(save(folder / "checkpoint_000001"))
    wait_for(lambda: "checkpoint_000001/weights" in objects())
    run.finish()
    assert run.errors == []


def test_only_the_unreported_checkpoint_is_left_out_whatever_its_trials_name(run, folder, objects):
    trial = folder / "layers=[1, 2]{a}*"
    run.checkpoint_finished(save(trial / "checkpoint_000000"))
    save(trial / "checkpoint_000001")
    run.checkpoint_finished(save(folder / "layers=1a/checkpoint_000001"))
    run.leave_out_unreported(str(trial), "checkpoint_*")
    run.finish()
    assert run.errors == []
    assert objects() == {
        f"{trial.name}/checkpoint_000000/weights",
        "layers=1a/checkpoint_000001/weights",
    }
