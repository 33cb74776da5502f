"""The files and names that the manual's snippets take for granted, in the current folder."""

import shutil
import types
from pathlib import Path

import numpy
import torch
import torch.distributed.checkpoint as dcp
import transformers
import xarray

import tensorduct


def write_files():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained("Llama-3-8B")
    shutil.copy("Llama-3-8B/model.safetensors", ".")
    torch.save(model.state_dict(), "pytorch_model.bin")
    dcp.save({"model": model.state_dict(), "step": 1000}, checkpoint_id="run/step-1000")
    parts = {f"{name}.weight": torch.rand(1024, 8) for name in "qkv"}
    tensorduct.save(parts, "attention.safetensors")
    maps = numpy.random.default_rng(0).random((48, 128, 128), "float32")
    xarray.Dataset({"t2m": (("time", "y", "x"), maps)}).to_zarr("era5.zarr", zarr_format=2)
    Path("state.bin").write_bytes(bytes(1 << 16))
    return model


def write_pipeline():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=4, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained("pipeline")


def names(model):
    lease = types.SimpleNamespace(key="a", secret="b", expires=None)
    return {
        "tensorduct": tensorduct,
        "xarray": xarray,
        "AutoModelForCausalLM": transformers.AutoModelForCausalLM,
        "path": "Llama-3-8B",
        "url": "era5.zarr",
        "model": model,
        "optimizer": torch.optim.AdamW(model.parameters()),
        "tensors": model.state_dict(),
        "parameters": model.state_dict(),
        "state": {"model": model.state_dict(), "step": 1000},
        "rank": 1,
        "fused": torch.empty(3 * 512, 8),
        "options": {},
        "vault": types.SimpleNamespace(lease=lambda: lease),
    }
