"""`nodeferry.ray.storage`, as a pyarrow file system."""

import os
import random
import subprocess
import sys

import pytest
import ray.cloudpickle
from nodeferry.ray import _handler, _storage, storage
from pyarrow.fs import FileSelector, FileType, PyFileSystem, copy_files

from pods import wait_for

LARGE = random.Random(1).randbytes(20 << 20)


@pytest.fixture
def shared(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def files(shared):
    return storage(shared, address="127.0.0.1")


def tree(folder):
    paths = sorted(folder.rglob("*"))
    return {str(p.relative_to(folder)): p.read_bytes() if p.is_file() else None for p in paths}


def test_a_folder_goes_there_and_back_exactly(files, shared, tmp_path):
    source, back = tmp_path / "source", tmp_path / "back"
    (source / "deep/empty").mkdir(parents=True)
    for name, data in {"large": LARGE, "nothing": b"", "deep/a b&c=%20+é#?": b"\r\n\0"}.items():
        (source / name).write_bytes(data)
    files.create_dir(f"{shared}/run")
    copy_files(source, f"{shared}/run", destination_filesystem=files, chunk_size=3 << 20)
    assert tree(shared / "run") == tree(source)
    back.mkdir()
    copy_files(f"{shared}/run", str(back), source_filesystem=files)
    assert tree(back) == tree(source)


def test_a_file_is_read_at_any_place(files, shared):
    (shared / "large").write_bytes(LARGE)
    with files.open_input_file("large") as file:
        assert file.size() == len(LARGE)
        assert file.read_at(100, 5_000_000) == LARGE[5_000_000:5_000_100]
        file.seek(-3, os.SEEK_END)
        assert file.read() == LARGE[-3:]
        file.seek(0)
        assert file.readall() == LARGE


def test_files_are_listed_moved_and_deleted(files, shared):
    (shared / "a/b").mkdir(parents=True)
    (shared / "a/b/c").write_text("three")
    files.copy_file("a/b/c", "a/d")
    files.move("a/d", "a/e")
    listed = files.get_file_info(FileSelector("a", recursive=True))
    assert {(info.path, info.type, info.size) for info in listed} == {
        ("a/b", FileType.Directory, None),
        ("a/b/c", FileType.File, 5),
        ("a/e", FileType.File, 5),
    }
    assert files.get_file_info("a/d").type == FileType.NotFound
    assert files.get_file_info(FileSelector("none", allow_not_found=True)) == []
    with pytest.raises(FileNotFoundError):
        files.open_input_stream("none")
    files.delete_file("a/e")
    files.delete_dir("a/b")
    assert tree(shared) == {"a": None}


def test_a_tilde_is_the_drivers_home(home):
    storage("~/results", address="127.0.0.1").create_dir("~/results/run")
    assert tree(home / "results") == {"run": None}


def test_an_abandoned_write_leaves_the_old_file(files, shared):
    (shared / "model").write_text("old")
    writer = _handler._Writer(files.handler._share, "model")
    writer.write(LARGE)
    writer._connection.close()
    wait_for(lambda: tree(shared) == {"model": b"old"})


def test_nothing_outside_the_folder_is_reached(files, shared, tmp_path):
    (tmp_path / "private").write_text("secret")
    (shared / "link").symlink_to(tmp_path)
    for path in (f"{tmp_path}/private", "../private", f"{shared}-2/x"):
        with pytest.raises(PermissionError, match="storage_path="):
            files.open_input_stream(path)
    for path in ("link/private", "../private", f"{tmp_path}/private"):
        with pytest.raises(OSError, match="on the driver"):
            _handler._Reader(files.handler._share, path)
    with pytest.raises(OSError, match="on the driver"), files.handler._share.ask("GET", "clusters"):
        pass


def test_another_shares_token_or_certificate_is_refused(files, shared, tmp_path):
    ours = files.handler._share
    other = storage(tmp_path / "other", address="127.0.0.1").handler._share

    def listing(certificate, token):
        share = _handler.Share(ours.host, ours.port, certificate, token)
        handler = _handler.Handler(share, str(shared), "/", "/")
        return PyFileSystem(handler).get_file_info(str(shared))

    assert listing(ours._certificate, ours._token).type == FileType.Directory
    with pytest.raises(PermissionError):
        listing(ours._certificate, other._token)
    with pytest.raises(ConnectionError, match="certificate"):
        listing(other._certificate, ours._token)


def host_of(shared):
    return next(api.host for key, (api, _) in _storage._shares.items() if key[1] == str(shared))


WORKER = """
import pickle, sys
sys.modules["nodeferry"] = None
with pickle.load(sys.stdin.buffer).open_output_stream("from-worker") as file:
    file.write(b"hello")
"""


def test_a_worker_without_nodeferry_writes_even_after_the_host_died(files, shared):
    pickled = ray.cloudpickle.dumps(files)
    host_of(shared).running().popen.kill()
    subprocess.run([sys.executable, "-c", WORKER], input=pickled, check=True)
    assert (shared / "from-worker").read_text() == "hello"


def test_a_worker_that_cannot_reach_the_driver_says_so(files, shared, monkeypatch):
    monkeypatch.setattr(_handler, "_PATIENCE_SECONDS", 0)
    host_of(shared).close()
    with pytest.raises(
        ConnectionError, match=r"cannot reach the driver's storage at 127\.0\.0\.1:"
    ):
        files.create_dir("x")
