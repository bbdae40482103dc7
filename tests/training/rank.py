"""What the three training programs share. It runs in the pods."""

import json
import os
import random
import socket
import sys
import time
from pathlib import Path

import torch

import stamps
from stamps import Stamp

STEP_SECONDS = 0.4
# The longest wait before each operation on a file.
DISK_SECONDS = 0.04


class Rank:
    """One training process. It stamps what is about to be saved, and prints what it does."""

    def __init__(self):
        self.results = Path(sys.argv[1])
        plan = json.loads(Path(sys.argv[2]).read_text())
        self.attempt = plan["attempt"]
        self._steps_left = plan["steps"]
        self._is_saving = False
        self._random = random.Random(f"{plan['seed']} {self.attempt} {os.environ['RANK']}")
        self._slow_down_disk()

    @property
    def is_done(self):
        return self._steps_left == 0

    def begin(self, step, model, optimizer):
        """Reports the state that the framework has loaded, which it says is that of `step`."""
        loaded = stamps.only(stamps.read(state_of(model, optimizer))) if step else Stamp(0, 0)
        assert loaded.step == step, f"step {step} began with the tensors of {loaded}"
        self._print("began", loaded)

    def before_save(self, step, model, optimizer):
        time.sleep(STEP_SECONDS)
        self._stamp = Stamp(step, self.attempt)
        stamps.write(self._stamp, state_of(model, optimizer))
        torch.manual_seed(self._stamp.seed)
        self._steps_left -= 1
        self._is_saving = True
        self._print("saving", self._stamp)

    def after_save(self):
        if self._is_saving:
            self._is_saving = False
            self._print("saved", self._stamp)

    def _print(self, event, stamp):
        who = f"{socket.gethostname()} {os.environ['RANK']}"
        os.write(1, f"progress: {who} {event} {stamp.step} {stamp.attempt}\n".encode())

    def _slow_down_disk(self):
        """Stretches a save. A tiny one would be over before the host or a kill could meet it."""
        real_sendfile = os.sendfile

        def pause():
            if self._is_saving:
                time.sleep(self._random.uniform(0, DISK_SECONDS))

        def audit(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
                pause()

        def sendfile(destination, source, offset, count):
            pause()
            return real_sendfile(destination, source, offset, min(count, 1 << 17))

        sys.addaudithook(audit)
        os.sendfile = sendfile


def state_of(model, optimizer):
    return [list(model.parameters()), list(optimizer.state.values())]


def small_network():
    return torch.nn.Sequential(*(torch.nn.Linear(96, 96) for _ in range(6)))
