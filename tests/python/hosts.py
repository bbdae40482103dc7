"""The `nodeferry serve` processes that a test has started, itself or through the package."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

from nodeferry._binary import find_binary

LOCAL = {"cluster": "test", "provider": {"plugin": "local"}, "node_types": {"worker": {}}}


def host_of(cluster):
    return cluster._api.host.running().popen


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Server:
    def __init__(self, state, process):
        self.state, self.process = state, process
        self.url = json.loads(process.stdout.readline())["listening"]

    def token(self, role):
        command = [find_binary(), "token", "create", f"--state={self.state}", "--tenant=team"]
        return subprocess.check_output([*command, f"--role={role}"], text=True).strip()


@contextmanager
def server(folder, /, **terms):
    """Serves the tenant `team`, which may have local nodes."""
    team = {"grants": {"connect": {"local": True}}, **terms}
    tenants, state = folder / "tenants.yaml", folder / "state"
    tenants.write_text(json.dumps({"version": 1, "tenants": {"team": team}}))
    command = [find_binary(), "serve", f"--tenants={tenants}", f"--state={state}"]
    with subprocess.Popen([*command, "--listen=127.0.0.1:0"], stdout=subprocess.PIPE) as process:
        try:
            yield Server(state, process)
        finally:
            process.kill()
