"""The plugin that Lightning calls."""

import functools
import inspect
import os
import sys
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._integration.torch_load import load, load_object
from .._loading.bucket import Bucket
from .._loading.remote_options import StorageOptions
from .._saving import torch_pickle  # noqa: F401 (so that the first save imports nothing)
from .._saving.save import save
from . import _packages
from ._training import Training

# Their models are whole on one device.
_PLAIN_STRATEGIES = "SingleDeviceStrategy", "DDPStrategy"
_BUCKET_SCHEMES = "s3://", "gs://", "gcs://", "az://", "abfs://", "abfss://"
# More than any machine that may have saved the checkpoint has.
_MOST_GPUS = 64
# Before version 2.6, Lightning has no such argument and unpickles anything.
_STOCK_LOAD = inspect.signature(_packages.TorchCheckpointIO.load_checkpoint)
_WEIGHTS_ONLY = None if "weights_only" in _STOCK_LOAD.parameters else False

_plugins: "weakref.WeakSet[CheckpointIO]" = weakref.WeakSet()


def _is_local(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and "://" not in os.fspath(path)


def _before_step(*_: object) -> None:
    for plugin in list(_plugins):
        if not plugin._is_training() and (trainer := plugin._fitting_trainer()):
            plugin._training = Training(trainer)


@functools.cache
def _watch_steps() -> None:
    """Once, and for good: removing a hook while torch runs the hooks would fail that step."""
    never_compiled: Any = torch.compiler.disable
    register_optimizer_step_pre_hook(never_compiled(_before_step))


class CheckpointIO(_packages.TorchCheckpointIO):  # type: ignore[misc]
    """Writes the checkpoints of `ModelCheckpoint` in the background, while training goes on.

    Every other save is durable when it returns. URLs are left to Lightning, unless
    `storage_options` are given, if only `{}`. Saves to a URL do not run in the background.
    """

    def __init__(self, *, storage_options: StorageOptions = None) -> None:
        super().__init__()
        self._storage_options = storage_options
        self._training: Training | None = None
        self._register()

    def _register(self) -> None:
        for package in _packages.imported():
            package.plugins.CheckpointIO.register(CheckpointIO)
        _plugins.add(self)
        _watch_steps()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_training": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """In a process that Lightning has spawned."""
        self.__dict__ = state
        self._register()

    def _is_training(self) -> bool:
        return self._training is not None and self._training.is_attached

    def _fitting_trainer(self) -> Any:
        """Lightning hands a plugin neither trainer nor optimizers, but the trainer is a caller."""
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if frame.f_code.co_name == "_run" and "ckpt_path" in frame.f_code.co_varnames:
                trainer: Any = frame.f_locals.get("self")
                if getattr(getattr(trainer, "strategy", None), "_checkpoint_io", None) is self:
                    return trainer if trainer.state.fn == "fit" else None
        return None

    def _wait(self) -> None:
        if self._training:
            self._training.wait()

    def _takes_url(self, path: Any) -> bool:
        is_bucket = isinstance(path, str) and path.startswith(_BUCKET_SCHEMES)
        return is_bucket and self._storage_options is not None

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        if storage_options is None and self._takes_url(path):
            save(checkpoint, path, format="torch", storage_options=self._storage_options)
            return
        if storage_options is not None or not _is_local(path):
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        path = os.path.abspath(os.path.expanduser(path))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if self._training and self._training.current:
            self._training.current.save(checkpoint, path)
        else:  # the caller may read the file at once
            self._wait()
            save(checkpoint, path, format="torch")

    def remove_checkpoint(self, path: Any) -> None:
        if self._training and self._training.current:
            self._training.current.remove(path, super().remove_checkpoint)
        else:
            self._wait()
            super().remove_checkpoint(path)

    def _resuming_location(self) -> Any:
        """Lightning restores on the CPU and then moves to the GPU. Moving the model first lets the
        engine read straight to the GPU."""
        trainer = self._fitting_trainer()
        strategy = trainer and trainer.strategy
        if type(strategy).__name__ not in _PLAIN_STRATEGIES or strategy.root_device.type != "cuda":
            return "cpu"
        strategy.model_to_device()
        return {f"cuda:{index}": str(strategy.root_device) for index in range(_MOST_GPUS)} | {
            "mps": "cpu",
            "mps:0": "cpu",
        }

    def load_checkpoint(
        self, path: Any, map_location: Any = None, weights_only: bool | None = _WEIGHTS_ONLY
    ) -> Any:
        self._wait()
        if self._takes_url(path):
            folder, name = Bucket(path, self._storage_options).split()
            location = map_location or self._resuming_location()
            return load_object(folder, name, location, weights_only)
        if not _is_local(path) or not os.path.isfile(os.path.expanduser(path)):
            known = {"weights_only": weights_only} if _WEIGHTS_ONLY is None else {}
            return super().load_checkpoint(path, map_location or "cpu", **known)
        location = map_location or self._resuming_location()
        return load(os.path.expanduser(path), location, weights_only=weights_only)

    def teardown(self) -> None:
        training, self._training = self._training, None
        if training:
            training.abort()
