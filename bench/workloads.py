"""The checkpoints and raw files that cases move, and the checks of what arrived."""

import json
import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy
import torch
from ceilings import BLOCK_BYTES, evict, warm
from harness import Bench, isolated

Shapes = dict[str, tuple[int, ...]]
Tensors = dict[str, torch.Tensor]

# The n-th 64-bit word of the data is n times this odd number, so every word differs.
MULTIPLIER = 0x5851F42D4C957F2D
SHARD_BYTES = 5_000_000_000
CHECKED_BYTES = 16 << 20
RANKS, RANK = 8, 3
# The modules of the two models.
LLAMA = ("transformers.models.llama.modeling_llama",)
FLUX = ("diffusers.models.transformers.transformer_flux",)


def words(first: int, count: int, device: str | torch.device) -> torch.Tensor:
    return torch.arange(first, first + count, device=device).mul_(MULTIPLIER)


def write_words(path: Path, count: int, first: int = 0, header: bytes = b"") -> None:
    step = 2 * BLOCK_BYTES // 8

    def write(index: int) -> None:
        piece = numpy.arange(first + index, first + min(index + step, count)) * MULTIPLIER
        offset = len(header) + 8 * index
        assert os.pwrite(file.fileno(), piece.data, offset) == piece.nbytes
        os.posix_fadvise(file.fileno(), offset, piece.nbytes, os.POSIX_FADV_DONTNEED)  # writes back

    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(4) as pool:
        file.write(header)
        list(pool.map(write, range(0, count, step)))


def nbytes_of(*shapes: tuple[int, ...]) -> int:
    return sum(2 * math.prod(shape) for shape in shapes)


def in_groups(shapes: Shapes, most_bytes: int) -> list[Shapes]:
    """In their order. A tensor that is larger has a group to itself."""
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


def header_of(shapes: Shapes, alignment: int = 8, extra: int = 0, float32: bool = False) -> bytes:
    """As float32, the same bytes make rows half as long."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + nbytes_of(shape)
        dtype, stored = ("F32", (*shape[:-1], shape[-1] // 2)) if float32 else ("BF16", shape)
        header[name] = {"dtype": dtype, "shape": stored, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % alignment + extra)
    return len(text).to_bytes(8, "little") + text


@dataclass(frozen=True)
class Checkpoint:
    """bfloat16 tensors, whose bytes are the words in order."""

    path: Path
    shapes: Shapes

    @property
    def nbytes(self) -> int:
        return nbytes_of(*self.shapes.values())

    @property
    def files(self) -> list[str]:
        return sorted(map(str, self.path.glob("*.safetensors")))

    def each_tensor(self, device: str | torch.device) -> Iterator[tuple[str, torch.Tensor]]:
        """What `check` expects, made without reading anything."""
        first = 0
        for name, shape in self.shapes.items():
            own = words(first, nbytes_of(shape) // 8, device)
            yield name, own.view(torch.bfloat16).view(shape)
            first += len(own)

    def zeros(self, device: str) -> Tensors:
        zeros = partial(torch.zeros, dtype=torch.bfloat16, device=device)
        return {name: zeros(shape) for name, shape in self.shapes.items()}

    def check(self, tensors: Tensors, device: str) -> None:
        found = {name: (each.shape, each.dtype, str(each.device)) for name, each in tensors.items()}
        assert found == {name: (each, torch.bfloat16, device) for name, each in self.shapes.items()}
        first = 0
        # Many small ones at a time, or checking would take ten times as long as loading.
        for group in in_groups(self.shapes, CHECKED_BYTES):
            own = torch.cat([tensors[name].flatten() for name in group]).view(torch.int64)
            if not own.equal(words(first, len(own), device)):
                raise AssertionError(f"wrong bytes in {next(iter(group))} to {list(group)[-1]}")
            first += len(own)

    def check_and_clear(self, tensors: Tensors, device: str) -> None:
        self.check(tensors, device)
        for each in tensors.values():
            each.zero_()

    def share(self, name: str) -> tuple[slice, ...]:
        """As tensor parallelism splits a Llama: two weights by columns, the others by rows."""
        shape = self.shapes[name]
        if len(shape) == 1:
            return (slice(None),)
        axis = int(name.endswith(("o_proj.weight", "down_proj.weight")))
        length = shape[axis] // RANKS
        return (slice(None),) * axis + (slice(RANK * length, (RANK + 1) * length),)


def write_shards(folder: Path, shapes: Shapes, extra: int = 0, float32: bool = False) -> None:
    """With their index, as transformers would."""
    folder.mkdir(exist_ok=True)
    shards, first, writes = in_groups(shapes, SHARD_BYTES), 0, []
    places: dict[str, str] = {}
    with ThreadPoolExecutor() as pool:
        for number, shard in enumerate(shards, 1):
            name = f"model-{number:05}-of-{len(shards):05}.safetensors"
            count, header = nbytes_of(*shard.values()) // 8, header_of(shard, 8, extra, float32)
            writes.append(pool.submit(write_words, folder / name, count, first, header))
            places |= dict.fromkeys(shard, name)
            first += count
    for each in writes:
        each.result()
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def provide(path: Path, write: Callable[[Path], object], is_warm: bool = True) -> Path:
    """Has a new process write it, unless an earlier case did."""
    if not path.exists():
        unfinished = path.with_stem("unfinished-" + path.stem)
        isolated(partial(write, unfinished))
        evict(unfinished.rename(path))
    if is_warm:
        warm(path)
    return path


def checkpoint(path: Path, shapes: Shapes, extra: int = 0, float32: bool = False) -> Checkpoint:
    return Checkpoint(provide(path, lambda to: write_shards(to, shapes, extra, float32)), shapes)


def model(bench: Bench, gigabytes: int = 16) -> Checkpoint:
    """In the page cache."""
    return checkpoint(bench.folder / f"model-{gigabytes}", llama_shapes(gigabytes * bench.scale))


def flux(bench: Bench) -> Checkpoint:
    """A folder of diffusers in the page cache: Flux with 10 and 19 blocks, which is 12.28 GB."""
    options = {
        "num_layers": max(1, round(10 * bench.scale)),
        "num_single_layers": max(1, round(19 * bench.scale)),
        "num_attention_heads": 24 if bench.scale >= 0.1 else 1,
    }

    def write(folder: Path) -> None:
        import diffusers

        with torch.device("meta"):
            built = diffusers.FluxTransformer2DModel(**options)
        write_shards(folder, {name: tuple(each.shape) for name, each in built.state_dict().items()})
        index = "safetensors.index.json"
        (folder / f"model.{index}").rename(folder / f"diffusion_pytorch_model.{index}")
        built.save_config(folder)

    path = provide(bench.folder / "flux", write)
    shapes: Shapes = {}
    for shard in sorted(path.glob("*.safetensors")):
        with shard.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        shapes |= {name: tuple(each["shape"]) for name, each in header.items() if "shape" in each}
    return Checkpoint(path, shapes)


@dataclass(frozen=True)
class RawFile:
    path: Path
    nbytes: int

    @classmethod
    def at(cls, path: Path, nbytes: float) -> "RawFile":
        whole = math.ceil(nbytes / BLOCK_BYTES) * BLOCK_BYTES
        return cls(provide(path, lambda to: write_words(to, whole // 8), is_warm=False), whole)

    def blank(self, device: str) -> torch.Tensor:
        if device == "cpu":  # aligned and in huge pages, like the ceilings' buffers
            import tensorduct

            return torch.from_numpy(tensorduct.pinned_buffer(self.nbytes)).view(torch.int64).zero_()
        return torch.zeros(self.nbytes // 8, dtype=torch.int64, device=device)

    def filled(self, device: str) -> torch.Tensor:
        return self.blank(device).copy_(words(0, self.nbytes // 8, device))

    def check_and_clear(self, tensor: torch.Tensor) -> None:
        assert tensor.equal(words(0, self.nbytes // 8, tensor.device)), "wrong bytes"
        tensor.zero_()
