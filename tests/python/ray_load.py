"""Runs on a head: keeps two workers busy at once, until the file `enough` appears."""

import socket
import time
from pathlib import Path

import ray


@ray.remote(num_cpus=1)
class Busy:
    def write(self, name):
        Path("/tmp/results").mkdir(exist_ok=True)
        Path("/tmp/results", name).write_text(socket.gethostname())


ray.init(address="auto")
actors = {name: Busy.remote() for name in ("one", "two")}
ray.get([actor.write.remote(name) for name, actor in actors.items()])
Path("busy").touch()
while not Path("enough").exists():
    time.sleep(0.1)
