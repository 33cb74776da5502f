"""Trains a small transformer, saving in the background. Kill it, and it goes on where it was.

usage: python train_and_resume.py CHECKPOINT [DEVICE]
"""

import os
import sys

import torch

import tensorduct.torch

STEPS, SAVE_EVERY = 60, 5
WORDS, WIDTH = 100, 64


def main(path: str, device: str = "cpu") -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)  # so that a resumed run gives the very same losses
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
    embedding, head = torch.nn.Embedding(WORDS, WIDTH), torch.nn.Linear(WIDTH, WORDS)
    model = torch.nn.Sequential(embedding, torch.nn.TransformerEncoder(layer, 2), head).to(device)
    head.weight = embedding.weight
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    step = 0
    if os.path.exists(path):
        state = tensorduct.torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        torch.set_rng_state(state["random"])
        step = state["step"]

    pending = None
    while step < STEPS:
        words = torch.randint(WORDS, (8, 32)).to(device)
        loss = torch.nn.functional.cross_entropy(
            model(words).flatten(0, 1), words.roll(1, 1).flatten()
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step % SAVE_EVERY == 0:
            if pending:
                pending.result()  # raises if the last save failed
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state |= {"random": torch.get_rng_state(), "step": step}
            pending = tensorduct.torch.save_async(state, path)
        print(f"step {step}: loss {loss.item()}", flush=True)
    if pending:
        pending.result()


if __name__ == "__main__":
    main(*sys.argv[1:])
