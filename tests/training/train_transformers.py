"""Trains with Hugging Face's Trainer, which keeps its last two checkpoints."""

import torch
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import get_last_checkpoint

import stamps
from rank import Rank
from stamps import Stamp


class Stamping(TrainerCallback):
    def __init__(self, rank):
        self.rank = rank

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.rank.begin(state.global_step, model, optimizer)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        state.trial_params = {"attempt": self.rank.attempt}
        self.rank.before_save(state.global_step, model, optimizer)
        control.should_training_stop = self.rank.is_done

    def on_save(self, args, state, control, **_):
        self.rank.after_save()


def train():
    rank = Rank()
    sizes = {"vocab_size": 512, "n_positions": 8, "n_embd": 48, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    arguments = TrainingArguments(
        output_dir=str(rank.results),
        run_name=str(rank.attempt),
        max_steps=10_000,
        per_device_train_batch_size=1,
        save_steps=1,
        save_total_limit=2,
        use_cpu=True,
        ddp_backend="gloo",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(512, (300, 8))]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Stamping(rank)])
    last = get_last_checkpoint(rank.results) if rank.results.exists() else None
    trainer.train(resume_from_checkpoint=last)
    torch.distributed.barrier()


def load(folder):
    """Reads all that Trainer does to resume. It goes on without a rank's random state."""
    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values()), problems
    found = stamps.read(model.state_dict()) | stamps.read(torch.load(folder / "optimizer.pt"))
    state = TrainerState.load_from_json(folder / "trainer_state.json")
    found.add(Stamp(state.global_step, state.trial_params["attempt"]))
    schedule = torch.load(folder / "scheduler.pt")
    arguments = torch.load(folder / "training_args.bin", weights_only=False)
    found.add(Stamp(schedule["last_epoch"], int(arguments.run_name)))
    for path in folder.glob("rng_state_*.pth"):
        with safe_globals():
            generator = torch.Generator().set_state(torch.load(path)["cpu"])
        found.add(Stamp.of_seed(generator.initial_seed()))
    stamp = stamps.only(found)
    assert folder.name == f"checkpoint-{stamp.step}", f"it holds {stamp}"
    return stamp


if __name__ == "__main__":
    train()
