"""Save and load a torch.save checkpoint in place, a storage at a time.

This is PyTorch's flow for GPUDirect Storage. With `import torch.cuda.gds as gds` it needs a machine
that is set up for that; with the import below it runs on any, with or without a GPU.

usage: python gds_checkpoint.py FILE
"""

import os
import sys

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils.serialization import config

import tensorduct.torch as gds


def storage_offsets(path: str) -> dict[str, int]:
    """Where each tensor's storage lies in the file. A fake load reads none of them."""
    with FakeTensorMode():
        skeleton = torch.load(path)
    return {name: fake.untyped_storage()._checkpoint_offset for name, fake in skeleton.items()}


def save(state: dict[str, torch.Tensor], path: str) -> None:
    config.save.storage_alignment = 4096
    with torch.serialization.skip_data():  # writes the structure, and leaves room for the data
        torch.save(state, path)
    file = gds.GdsFile(path, os.O_RDWR)
    for name, offset in storage_offsets(path).items():
        file.save_storage(state[name].untyped_storage(), offset)


def load_in_place(state: dict[str, torch.Tensor], path: str) -> None:
    file = gds.GdsFile(path, os.O_RDONLY)
    for name, offset in storage_offsets(path).items():
        storage = state[name].untyped_storage()
        gds.gds_register_buffer(storage)  # pays off for a storage that is moved many times
        file.load_storage(storage, offset)
        gds.gds_deregister_buffer(storage)


def new_model(device: str) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(1000, 2001), torch.nn.Linear(2001, 7)).to(device)


def main(path: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    trained, fresh = new_model(device).state_dict(), new_model(device).state_dict()
    save(trained, path)
    load_in_place(fresh, path)
    torch.testing.assert_close(fresh, trained, rtol=0, atol=0)
    torch.testing.assert_close(torch.load(path), trained, rtol=0, atol=0)
    print(f"{len(trained)} tensors on {device} went to {path} and back; torch.load reads it too")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
