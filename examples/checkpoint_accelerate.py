"""Trains with Accelerate, and writes what `save_state` would, but in the background. Kill it, and
it goes on where it was. It suits one process or DDP.

usage: accelerate launch checkpoint_accelerate.py FOLDER
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.checkpointing import save_accelerator_state

import tensorduct

STEPS, SAVE_EVERY = 30, 3
WORDS, WIDTH = 100, 128


class BackgroundSave:
    """Stands in for `accelerator.save_state(path)`. The folder gets its name when it is whole."""

    def __init__(
        self, accelerator: Accelerator, path: Path, model: Any, optimizer: Any, scheduler: Any
    ) -> None:
        self.path, self.unfinished = path, path.with_name(f"unfinished-{path.name}")
        self.saves = []
        self.unfinished.mkdir(parents=True, exist_ok=True)
        # Accelerate writes the small files: scheduler, gradient scaler, each rank's random state.
        rank, scaler = accelerator.process_index, accelerator.scaler
        save_accelerator_state(
            self.unfinished, [], [], [scheduler], [], rank, accelerator.step, scaler
        )
        accelerator.wait_for_everyone()
        if accelerator.is_main_process:
            weights = accelerator.get_state_dict(model)
            self.saves = [
                tensorduct.save_async(state, self.unfinished / name, metadata, optimizer=optimizer)
                for state, name, metadata in [
                    (weights, "model.safetensors", {"format": "pt"}),
                    (optimizer.state_dict(), "optimizer.bin", None),
                ]
            ]

    def commit(self, wait: bool) -> None:
        if self.saves and (wait or all(save.done() for save in self.saves)):
            while self.saves:
                self.saves.pop().result()  # raises if it failed
            self.unfinished.rename(self.path)


def train(folder: Path, in_background: bool = True) -> None:
    accelerator = Accelerator()
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(WORDS, WIDTH), layer, torch.nn.Linear(WIDTH, WORDS)
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
    torch.manual_seed(accelerator.process_index)

    if accelerator.is_main_process:
        for leftover in folder.glob("unfinished-step-*"):
            shutil.rmtree(leftover)
    accelerator.wait_for_everyone()
    step = max((int(path.name[5:]) for path in folder.glob("step-*")), default=0)
    if step:
        accelerator.load_state(folder / f"step-{step}")

    pending = None
    while step < STEPS:
        words = torch.randint(WORDS, (4, 16)).to(accelerator.device)
        loss = torch.nn.functional.cross_entropy(model(words).mT, words.roll(1, 1))
        accelerator.backward(loss)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        step += 1
        accelerator.print(f"step {step}: loss {loss.item()}", flush=True)
        is_due, path = step % SAVE_EVERY == 0, folder / f"step-{step}"
        if pending:
            pending.commit(wait=is_due)
        if is_due and in_background:
            pending = BackgroundSave(accelerator, path, model, optimizer, scheduler)
        elif is_due:
            accelerator.save_state(path)
    if pending:
        pending.commit(wait=True)
    accelerator.end_training()


if __name__ == "__main__":
    train(Path(sys.argv[1]))
