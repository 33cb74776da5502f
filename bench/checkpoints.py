"""The checkpoints that the benchmark loads, and the check of what was loaded."""

import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy
import torch

Shapes = dict[str, tuple[int, ...]]

# The n-th 64-bit word of a checkpoint is n times this odd number, so every word differs.
MULTIPLIER = 0x5851F42D4C957F2D
SHARD_BYTES = 5_000_000_000
CHUNK_WORDS = 1 << 20
CHECKED_BYTES = 16 << 20
RANKS, RANK = 8, 3


def nbytes_of(shape: tuple[int, ...]) -> int:
    return 2 * math.prod(shape)


def in_groups(shapes: Shapes, most_bytes: int) -> list[Shapes]:
    """In their order. One that is larger has a group to itself."""
    groups: list[Shapes] = []
    room = 0
    for name, shape in shapes.items():
        if not groups or nbytes_of(shape) > room:
            groups.append({})
            room = most_bytes
        groups[-1][name] = shape
        room -= nbytes_of(shape)
    return groups


def llama_shapes(gigabytes: float) -> Shapes:
    """Llama 3 8B at 16 GB; for other sizes, with layers and vocabulary in proportion."""
    hidden, feed_forward, key_value = 4096, 14336, 1024
    vocabulary = RANKS * max(1, round(128256 / RANKS * gigabytes / 16))
    shapes: Shapes = {"model.embed_tokens.weight": (vocabulary, hidden)}
    for layer in range(round(2 * gigabytes)):
        for name, shape in {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (hidden, hidden),
            "self_attn.k_proj": (key_value, hidden),
            "self_attn.v_proj": (key_value, hidden),
            "self_attn.o_proj": (hidden, hidden),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (feed_forward, hidden),
            "mlp.up_proj": (feed_forward, hidden),
            "mlp.down_proj": (hidden, feed_forward),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
    return shapes | {"model.norm.weight": (hidden,), "lm_head.weight": (vocabulary, hidden)}


def small_shapes(count: int) -> Shapes:
    return {f"experts.{index}.weight": (128, 256) for index in range(count)}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    files: list[str]
    shapes: Shapes

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes_of, self.shapes.values()))

    def evict(self) -> None:
        """Drop it from the page cache, which needs no root."""
        for name in self.files:
            with open(name, "rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    @staticmethod
    def words(first: int, count: int, device: str | torch.device) -> torch.Tensor:
        return torch.arange(first, first + count, device=device).mul_(MULTIPLIER)

    def each_tensor(self, device: str) -> Iterator[tuple[str, torch.Tensor]]:
        """What `check` expects, made without reading anything."""
        first = 0
        for name, shape in self.shapes.items():
            words = self.words(first, nbytes_of(shape) // 8, device)
            yield name, words.view(torch.bfloat16).view(shape)
            first += len(words)

    def tensors(self, device: str) -> dict[str, torch.Tensor]:
        return dict(self.each_tensor(device))

    @property
    def share_bytes(self) -> int:
        whole = sum(nbytes_of(shape) for shape in self.shapes.values() if len(shape) == 1)
        return whole + (self.nbytes - whole) // RANKS

    def check(self, tensors: dict[str, torch.Tensor]) -> None:
        if tensors.keys() != self.shapes.keys():
            raise AssertionError("the names are wrong")
        for name, shape in self.shapes.items():
            tensor = tensors[name]
            if (tensor.dtype, tuple(tensor.shape)) != (torch.bfloat16, shape):
                raise AssertionError(f"{name} is {tensor.dtype} {tensor.shape}")
        first = 0
        # Many small ones at a time, or checking would take ten times as long as loading.
        for group in in_groups(self.shapes, CHECKED_BYTES):
            words = torch.cat([tensors[name].flatten() for name in group]).view(torch.int64)
            if not words.equal(self.words(first, len(words), words.device)):
                raise AssertionError(f"wrong bytes in {next(iter(group))} to {list(group)[-1]}")
            first += len(words)

    def check_share(self, tensors: dict[str, torch.Tensor], device: str) -> None:
        assert tensors.keys() == self.shapes.keys()
        for name, whole in self.each_tensor(device):
            found, expected = tensors[name], whole[share_of(self, name)]
            assert found.is_contiguous(), name
            assert found.view(torch.int16).equal(expected.view(torch.int16)), name


def share_of(checkpoint: Checkpoint, name: str) -> tuple[slice, ...]:
    """As tensor parallelism splits a Llama: two weights by columns, the others by rows."""
    shape = checkpoint.shapes[name]
    if len(shape) == 1:
        return (slice(None),)
    axis = int(name.endswith(("o_proj.weight", "down_proj.weight")))
    length = shape[axis] // RANKS
    return (slice(None),) * axis + (slice(RANK * length, (RANK + 1) * length),)


def header_of(
    shapes: Shapes, odd_start: bool = False, as_float32: bool = False, alignment: int = 8
) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + nbytes_of(shape)
        dtype, stored = ("F32", (*shape[:-1], shape[-1] // 2)) if as_float32 else ("BF16", shape)
        header[name] = {"dtype": dtype, "shape": stored, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment + odd_start)
    return len(text).to_bytes(8, "little") + text


def write_shard(
    path: Path, shapes: Shapes, first_word: int, odd_start: bool, as_float32: bool
) -> None:
    with path.open("wb") as file:
        file.write(header_of(shapes, odd_start, as_float32))
        stop = first_word + sum(map(nbytes_of, shapes.values())) // 8
        for word in range(first_word, stop, CHUNK_WORDS):
            file.write((numpy.arange(word, min(word + CHUNK_WORDS, stop)) * MULTIPLIER).data)
        file.flush()
        os.fsync(file.fileno())


def generate(
    folder: Path, shapes: Shapes, odd_start: bool = False, as_float32: bool = False
) -> Checkpoint:
    """Write the shards and their index, as transformers would. As float32, the same bytes make
    rows half as long."""
    shards = in_groups(shapes, SHARD_BYTES)
    first_words = accumulate(
        (sum(map(nbytes_of, each.values())) // 8 for each in shards), initial=0
    )
    folder.mkdir()
    count = len(shards)
    paths = [folder / f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
    with ThreadPoolExecutor() as pool:
        list(
            pool.map(
                write_shard, paths, shards, first_words, [odd_start] * count, [as_float32] * count
            )
        )
    places = {name: path.name for path, shard in zip(paths, shards, strict=True) for name in shard}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )
    return Checkpoint(folder, [str(path) for path in paths], shapes)
