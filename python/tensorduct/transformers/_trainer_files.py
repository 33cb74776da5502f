"""The stock Trainer's methods that write and read tensors, with the engine in their place."""

import functools
import os
import tempfile
import types
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from accelerate.utils import fsdp_utils
from torch.distributed.checkpoint.state_dict_saver import save as save_state
from transformers import Trainer
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.trainer_utils import load_sharded_checkpoint

from .._dcp._reader import FileSystemReader
from .._dcp._writer import FileSystemWriter
from .._frameworks.torch_adapter import torch_dtype
from .._in_place.load_into import load_into
from .._integration import torch_load
from .._integration.substitution import Overlay, with_names
from .._loading.checkpoint import Checkpoint
from ._background_save import BackgroundSave

# More than a node has.
_GPUS = 64


def _torch_with(in_dcp: dict[str, Any], **attributes: Any) -> Overlay:
    distributed = Overlay(torch.distributed, checkpoint=Overlay(dcp, **in_dcp))
    return Overlay(torch, distributed=distributed, **attributes)


def _safetensors_with(**attributes: Any) -> Overlay:
    return Overlay(safetensors, torch=Overlay(safetensors.torch, **attributes))


class TokenizerFiles:
    """A large tokenizer takes longer to serialize than all the rest, so its files are kept."""

    def __init__(self) -> None:
        self._settings: object = None
        self._files: dict[Path, bytes] = {}

    def update(self, tokenizer: Any) -> None:
        inner = getattr(tokenizer, "tokenizer", tokenizer)  # of a processor
        backend = getattr(inner, "backend_tokenizer", None)
        settings = (
            id(tokenizer),
            repr(tokenizer),  # has the added and the special tokens
            repr([getattr(inner, name, None) for name in ("chat_template", "init_kwargs")]),
            repr(getattr(tokenizer, "chat_template", None)),
            backend and (backend.padding, backend.truncation, repr(backend.post_processor)),
        )
        if settings != self._settings:
            with tempfile.TemporaryDirectory() as folder:
                tokenizer.save_pretrained(folder)
                paths = filter(Path.is_file, Path(folder).rglob("*"))
                self._files = {path.relative_to(folder): path.read_bytes() for path in paths}
            self._settings = settings

    def _write(self, folder: str) -> None:
        for name, data in self._files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)

    def save(self, tokenizer: Any, save: BackgroundSave, folder: str) -> None:
        self.update(tokenizer)
        save.writes.append(functools.partial(self._write, folder))


def _is_tokenizer(processing_class: Any) -> bool:
    return hasattr(getattr(processing_class, "tokenizer", processing_class), "added_tokens_decoder")


def prepare(trainer: Any, tokenizer_files: TokenizerFiles) -> None:
    """What would make the first save longer than the others."""
    get_checkpoint_conversion_mapping("")  # compiles a thousand patterns, once
    if _is_tokenizer(trainer.processing_class):
        tokenizer_files.update(trainer.processing_class)


def save_model(
    trainer: Any, save: BackgroundSave, tokenizer_files: TokenizerFiles, *args: Any, **kwargs: Any
) -> bool:
    """Returns whether the engine got the weights."""
    before = len(save.writes)
    tokenizer_saves: list[str] = []

    def through_engine(model: Any) -> Any:
        method = getattr(model, "save_pretrained", None)
        if not isinstance(getattr(method, "__func__", None), types.FunctionType):
            return model
        function = with_names(method.__func__, safe_save_file=save.save_file)  # type: ignore[union-attr]
        return Overlay(model, save_pretrained=functools.partial(function, method.__self__))  # type: ignore[union-attr]

    def unwrap_model(_: Any, **options: Any) -> Any:
        return through_engine(trainer.accelerator.unwrap_model(trainer.model, **options))

    tokenizer = trainer.processing_class
    if _is_tokenizer(tokenizer):
        tokenizer = Overlay(tokenizer, save_pretrained=tokenizer_saves.append)
    overlay = Overlay(
        trainer,
        model=through_engine(trainer.model),
        accelerator=Overlay(trainer.accelerator, unwrap_model=unwrap_model),
        processing_class=tokenizer,
    )
    stock = with_names(Trainer._save, safetensors=_safetensors_with(save_file=save.save_file))
    stock(overlay, *args, **kwargs)
    has_started = len(save.writes) > before
    for folder in tokenizer_saves:
        tokenizer_files.save(trainer.processing_class, save, folder)
    return has_started


def _save_shards(save: BackgroundSave, states: dict[str, Any]) -> None:
    """`states` are by folder. Each rank has the same ones, and they share one snapshot."""
    writer = FileSystemWriter(next(iter(states)), optimizer=save.optimizer)
    staged, group = writer.stage(states), save.ranks.saving

    def write(folder: str) -> None:
        save_state(staged[folder], checkpoint_id=folder, storage_writer=writer, process_group=group)

    save.writes.append(lambda: list(staged))  # waits for the copies, and raises if they failed
    save.joint_writes += [functools.partial(write, folder) for folder in states]


def save_optimizer(trainer: Any, save: BackgroundSave, folder: str) -> None:
    """With FSDP, this saves the model too."""
    sharded: dict[str, Any] = {}

    def note_shards(state_dict: Any, storage_writer: Any, planner: Any) -> None:
        sharded[os.fspath(storage_writer.path)] = state_dict

    ours = _torch_with({"save": note_shards}, save=save.torch_save)
    with_names(
        Trainer._save_optimizer_and_scheduler,
        torch=ours,
        save_fsdp_model=with_names(fsdp_utils.save_fsdp_model, torch=ours),
        save_fsdp_optimizer=with_names(fsdp_utils.save_fsdp_optimizer, torch=ours),
    )(trainer, folder)
    if sharded:
        with save.noting(Exception):
            _save_shards(save, sharded)


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return is_dense and (tensor.is_cuda or tensor.is_cpu)


def _fits(tensor: Any, stored: Any) -> bool:
    return (tensor.shape, tensor.dtype) == (stored.shape, torch_dtype(stored.dtype))


def _load_weights(model: Any, path: str, device: str = "cpu") -> dict[str, Any]:
    """As `load_file`, but what fits the model is read into the model's own tensors. It then costs
    `load_state_dict` nothing, which still runs its hooks and reports the names."""
    state = model.state_dict()
    with Checkpoint(path, device, framework="torch") as file:
        plain = {name: state[name] for name in file if _is_plain(state.get(name))}
        # Of tied weights that are stored under several names, `load_state_dict` picks the last.
        uses = Counter(each.untyped_storage().data_ptr() for each in plain.values())
        own = {
            name: each
            for name, each in plain.items()
            if _fits(each, file[name]) and uses[each.untyped_storage().data_ptr()] == 1
        }
        load_into(file, own, strict=False)
        return {name: own[name] if name in own else each.read() for name, each in file.items()}


def _loading(stock: Any, model: Any, load: Callable[..., Any] = torch_load.load) -> Any:
    load_file = functools.partial(_load_weights, model)
    ours = _torch_with({"FileSystemReader": FileSystemReader}, load=load)
    return with_names(
        stock,
        torch=ours,
        safetensors=_safetensors_with(load_file=load_file),
        load_sharded_checkpoint=with_names(load_sharded_checkpoint, safe_load_file=load_file),
        load_fsdp_model=with_names(fsdp_utils.load_fsdp_model, torch=ours),
        load_fsdp_optimizer=with_names(fsdp_utils.load_fsdp_optimizer, torch=ours),
    )


def load_model(trainer: Any, folder: str, model: Any) -> None:
    target = trainer.model if model is None else model
    _loading(Trainer._load_from_checkpoint, target)(trainer, folder, model)


def load_best_model(trainer: Any) -> None:
    _loading(Trainer._load_best_model, trainer.model)(trainer)


def load_optimizer(trainer: Any, folder: str | None) -> None:
    groups = trainer.optimizer.param_groups
    devices = {str(each.device) for group in groups for each in group["params"]}

    def load(path: str, map_location: Any = None, **options: Any) -> Any:
        # The stock code loads to the host, and the optimizer then moves its state to the GPU.
        if str(map_location).startswith("cpu") and len(devices) == 1:
            map_location = dict.fromkeys((f"cuda:{gpu}" for gpu in range(_GPUS)), *devices)
        return torch_load.load(path, map_location, **options)

    _loading(Trainer._load_optimizer_and_scheduler, trainer.model, load)(trainer, folder)
