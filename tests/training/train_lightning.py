"""Trains with Lightning, which overwrites one file at each step."""

import os

import lightning
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint

import stamps
from rank import Rank, small_network


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = small_network()

    def training_step(self, batch):
        return self.network(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Stamping(Callback):
    """Lightning calls it before `ModelCheckpoint`."""

    def __init__(self, rank):
        self.rank = rank

    def on_train_start(self, trainer, model):
        self.rank.begin(trainer.global_step, model, trainer.optimizers[0])

    def on_train_batch_start(self, trainer, model, *_):
        self.rank.after_save()

    def on_train_batch_end(self, trainer, model, *_):
        self.rank.before_save(trainer.global_step, model, trainer.optimizers[0])
        trainer.should_stop = self.rank.is_done

    def on_train_end(self, trainer, model):
        self.rank.after_save()


def train():
    rank = Rank()
    last = rank.results / "checkpoints/last.ckpt"
    saving = ModelCheckpoint(
        last.parent,
        save_last=True,
        save_top_k=0,
        every_n_train_steps=1,
        enable_version_counter=False,
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=1,
        num_nodes=int(os.environ["WORLD_SIZE"]),
        max_epochs=-1,
        callbacks=[Stamping(rank), saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(torch.rand(3000, 96))
    trainer.fit(Model(), data, ckpt_path=last if last.exists() else None)
    torch.distributed.barrier()


def load(file):
    model = Model.load_from_checkpoint(file)
    state = torch.load(file)
    stamp = stamps.only(stamps.read(model.state_dict()) | stamps.read(state["optimizer_states"]))
    assert state["global_step"] == stamp.step, f"step {state['global_step']} holds {stamp}"
    return stamp


if __name__ == "__main__":
    train()
