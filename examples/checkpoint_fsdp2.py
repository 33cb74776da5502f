"""Trains with FSDP2, and saves through `dcp.async_save`. Kill it, and it goes on where it was.

usage: torchrun --nproc-per-node 2 checkpoint_fsdp2.py FOLDER [cpu|cuda]
"""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tensorduct.dcp import FileSystemReader, FileSystemWriter

STEPS, SAVE_EVERY = 30, 3
WORDS, WIDTH = 100, 128


def train(folder: Path, device: str) -> None:
    # A save makes collectives on another thread. On the group that training uses, the ranks would
    # match them with training's own in any order, and hang.
    saving_group: Any = dist.new_group(backend="gloo")

    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(WORDS, WIDTH), layer, torch.nn.Linear(WIDTH, WORDS)
    )
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in layer, model:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    def state() -> dict[str, Any]:
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    # A folder without `.metadata` is an unfinished save.
    finished = [int(path.parent.name[5:]) for path in folder.glob("step-*/.metadata")]
    step = max(finished, default=0)
    if finished:
        loaded = state()
        dcp.load(loaded, storage_reader=FileSystemReader(folder / f"step-{step}"))
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )

    pending: Any = None
    while step < STEPS:
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        words = torch.randint(WORDS, (4, 16), generator=generator).to(device)
        loss = torch.nn.functional.cross_entropy(model(words).mT, words.roll(1, 1))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item()}", flush=True)
        if step % SAVE_EVERY == 0:
            if pending:
                pending.result()  # two saves must not share the group either
            writer = FileSystemWriter(folder / f"step-{step}", optimizer=optimizer)
            pending = dcp.async_save(state(), storage_writer=writer, process_group=saving_group)
    if pending:
        pending.result()


def main(folder: str, device: str = "cuda") -> None:
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(Path(folder), device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
