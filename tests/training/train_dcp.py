"""Trains with plain PyTorch, and saves each step with DCP to a folder of its own."""

import tempfile

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import stamps
from rank import Rank, small_network


def state_of(model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state}


def train():
    rank = Rank()
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(small_network())
    optimizer = torch.optim.AdamW(model.parameters())
    # Like most scripts, it trusts the highest folder that it sees.
    step = max((int(path.name[5:]) for path in rank.results.glob("step_*")), default=0)
    if step:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=rank.results / f"step_{step}")
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    rank.begin(step, model, optimizer)
    while not rank.is_done:
        step += 1
        model(torch.rand(2, 96)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        rank.before_save(step, model, optimizer)
        dcp.save(state_of(model, optimizer), checkpoint_id=rank.results / f"step_{step}")
        rank.after_save()
    torch.distributed.barrier()


def load(folder):
    with tempfile.NamedTemporaryFile() as whole:
        dcp_to_torch_save(folder, whole.name)
        state = torch.load(whole.name)
    small_network().load_state_dict(state["model"])
    stamp = stamps.only(stamps.read(state["model"]) | stamps.read(state["optimizer"]))
    assert folder.name == f"step_{stamp.step}", f"it holds {stamp}"
    return stamp


if __name__ == "__main__":
    train()
