"""These tests run on the installed wheel, inside the test cluster's network: see tests/run."""

import os
import secrets
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from pods import VARIABLES, kubectl, wait_for


def pytest_sessionstart(session):
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    if "TESTBED" not in os.environ or any(route.split()[1] == "00000000" for route in routes):
        pytest.exit("Ray and Dask run only where there is no route out: use tests/run", 2)
    os.environ.update(VARIABLES)


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps state out of the user's home. The Rust tests have filled this cache of plugins."""
    folder = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(folder))
        patch.setenv("XDG_CACHE_HOME", str(Path(__file__).parents[2] / "target/tmp/cache"))
        patch.setenv("NODEFERRY_TRUSTED_FOLDERS", str(tmp_path_factory.getbasetemp()))
        for name in ("XDG_STATE_HOME", "NODEFERRY_SERVER", "NODEFERRY_TOKEN"):
            patch.delenv(name, raising=False)
        patch.chdir(folder)
        yield folder


@contextmanager
def new_namespace():
    name = f"python-{secrets.token_hex(4)}"
    kubectl("create", "namespace", name)
    try:
        account = ["kubectl", "-n", name, "get", "serviceaccount", "default"]
        wait_for(lambda: subprocess.run(account, capture_output=True).returncode == 0)
        yield name
    finally:
        kubectl("-n", name, "delete", "pods", "--all", "--wait=false")
        kubectl("delete", "namespace", name, "--wait=false")


@pytest.fixture
def namespace():
    with new_namespace() as name:
        yield name


@pytest.fixture(scope="module")
def module_namespace():
    with new_namespace() as name:
        yield name
