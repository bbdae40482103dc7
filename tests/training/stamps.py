"""Writes an attempt and a step into tensors, so that every number tells which save it is from."""

from typing import NamedTuple

import torch

# Keeps the two numbers as small as weights, and exact.
SCALE = 1024


class Stamp(NamedTuple):
    step: int
    attempt: int

    def __str__(self):
        return f"step {self.step} of attempt {self.attempt}"

    @property
    def seed(self):
        return self.attempt << 16 | self.step

    @staticmethod
    def of_seed(seed):
        return Stamp(step=seed & 0xFFFF, attempt=seed >> 16)


def numbers(stamp, count):
    values = torch.rand(count, generator=torch.Generator().manual_seed(stamp.seed)) / 50
    values[:2] = torch.tensor(stamp) / SCALE
    return values


def tensors(state):
    """Every tensor in nested dicts and lists that has room for a stamp."""
    if isinstance(state, torch.Tensor):
        if state.is_floating_point() and state.numel() >= 2:
            yield state.detach().view(-1)
    elif isinstance(state, dict | list):
        for value in state.values() if isinstance(state, dict) else state:
            yield from tensors(value)


def write(stamp, state):
    for tensor in tensors(state):
        tensor.copy_(numbers(stamp, len(tensor)))


def read(state):
    """The set of stamps in the tensors. Raises if a tensor is not wholly of one save."""
    found = set()
    for tensor in tensors(state):
        stamp = Stamp(*(round(value * SCALE) for value in tensor[:2].tolist()))
        if not torch.equal(tensor, numbers(stamp, len(tensor))):
            raise ValueError(f"a tensor begins as {stamp}, and goes on as something else")
        found.add(stamp)
    if not found:
        raise ValueError("there is no tensor")
    return found


def only(found):
    if len(found) != 1:
        raise ValueError(f"it mixes {' and '.join(map(str, sorted(found)))}")
    return next(iter(found))
