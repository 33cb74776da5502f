"""Keeping ModelCheckpoint right while its files are written in the background.

It takes each save for finished. So from the first step of `fit` to the end of training, some of
its methods are replaced on the instance. All ranks run this, though only the first one writes.
"""

import functools
import os
import warnings
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from .._errors import TensorChangedError
from .._saving import overlap
from . import _packages
from ._update import Update

_REPLACED = "_save_topk_checkpoint", "_save_last_checkpoint", "_link_checkpoint", "file_exists"


class _First(_packages.Callback):  # type: ignore[misc]
    """Runs before the other callbacks, so that they find finished files at the end."""

    def __init__(self, training: "Training") -> None:
        self._training = training

    def on_train_end(self, *_: object) -> None:
        self._training.end()

    def on_exception(self, *_: object) -> None:
        self._training.abort()


class _Last(_packages.Callback):  # type: ignore[misc]
    """Runs after the other callbacks, where ModelCheckpoint would save."""

    def __init__(self, training: "Training") -> None:
        self._training = training

    def on_train_batch_end(self, *_: object) -> None:
        self._training.after_batch()


class Training:
    def __init__(self, trainer: Any) -> None:
        self.is_attached = True
        self.current: Update | None = None
        """Set while a ModelCheckpoint is saving."""
        self._trainer = trainer
        self._copies_up_front = self._is_prepared = False
        self._updates: list[Update] = []
        self._lost: dict[Any, int] = {}
        """The callbacks that must save again, and the step of the save that each lost."""
        self._callbacks = [
            each
            for each in trainer.checkpoint_callbacks
            if all(hasattr(each, name) and name not in vars(each) for name in _REPLACED)
            and "://" not in str(each.dirpath)
        ]
        for callback in self._callbacks:
            vars(callback).update(
                _save_topk_checkpoint=functools.partial(self._save, callback, False),
                _save_last_checkpoint=functools.partial(self._save, callback, True),
                _link_checkpoint=functools.partial(self._link, callback),
                file_exists=self._file_exists,
            )
        trainer.callbacks = [_First(self), *trainer.callbacks, _Last(self)]

    @property
    def _optimizers(self) -> list[Any]:
        """Those whose tensors may be copied later. A run may replace its optimizers."""
        optimizers = [] if self._copies_up_front else self._trainer.optimizers
        return [each for each in optimizers if hasattr(each, "register_step_pre_hook")]

    def _detach(self) -> None:
        self.is_attached = False
        for callback in self._callbacks:
            for name in _REPLACED:
                vars(callback).pop(name, None)
        self._callbacks = []
        callbacks = self._trainer.callbacks
        self._trainer.callbacks = [each for each in callbacks if type(each) not in (_First, _Last)]

    def _start_updates(self) -> None:
        for index, update in enumerate(self._updates):
            if not update.pending:
                update.start(self._updates[:index])

    def _update_for(self, callback: Any, is_last: bool) -> Update:
        """`last.ckpt` joins the update that the top-k save has just opened."""
        step = self._trainer.global_step
        latest = self._updates[-1] if self._updates else None
        if is_last and latest and not latest.pending and latest.callback is callback:
            return latest
        self._start_updates()
        if latest and latest.step != step:  # so that one step's snapshots are held at a time
            self._settle()
        self._updates.append(Update(callback, step, self._optimizers))
        return self._updates[-1]

    def _save(self, callback: Any, is_last: bool, *args: Any, **kwargs: Any) -> None:
        stock: Callable[..., None] = getattr(type(callback), _REPLACED[is_last])
        self.current = self._update_for(callback, is_last)
        try:
            stock(callback, *args, **kwargs)
        except BaseException:
            self.current.roll_back()
            raise
        finally:
            self.current = None
        if is_last:
            self._start_updates()

    def _link(self, callback: Any, trainer: Any, source: str, path: str) -> None:
        if not self.current:
            self.wait()
            type(callback)._link_checkpoint(trainer, source, path)
        elif trainer.is_global_zero and os.path.abspath(source) != os.path.abspath(path):
            self.current.link(source, path)

    def _file_exists(self, path: Any, trainer: Any) -> bool:
        """As it will be once the pending updates have ended."""
        planned = {
            name: is_there for each in self._updates for name, is_there in each.exists.items()
        }
        exists = trainer.is_global_zero and planned.get(os.fspath(path), os.path.exists(path))
        return bool(trainer.strategy.reduce_boolean_decision(exists, all=False))

    def wait(self) -> None:
        """On this rank alone. Errors stay for `_settle`."""
        if not self.current:
            self._start_updates()
        wait([each.pending for each in self._updates if each.pending])

    def _take_errors(self) -> list[Any]:
        self.wait()
        return [each.pending and each.pending.take_error() for each in self._updates]

    def _roll_back(self, errors: list[Any]) -> list[Update]:
        """Returns the updates that failed."""
        failed = [each for each, error in zip(self._updates, errors, strict=True) if error]
        self._updates = []
        for update in reversed(failed):
            update.roll_back()
        return failed

    def _settle(self) -> None:
        """Wait for the updates. Every rank then rolls back, raises or plans a retry alike."""
        if not self._updates:
            return
        errors = self._trainer.strategy.broadcast(self._take_errors())
        failed = self._roll_back(errors)
        for error in filter(None, errors):
            if not isinstance(error, TensorChangedError):
                raise error
        if failed:
            self._copies_up_front = True
            self._lost |= {update.callback: update.step for update in failed}
            remedy = "saving again, and from now on copying every tensor before training goes on"
            warnings.warn(f"{next(filter(None, errors))}; {remedy}", RuntimeWarning, 1)

    def _save_again(self, is_over: bool) -> None:
        trainer = self._trainer
        for callback, step in list(self._lost.items()):
            if trainer.global_step > step or is_over:
                del self._lost[callback]
                if callback._last_global_step_saved != trainer.global_step:
                    candidates = callback._monitor_candidates(trainer)
                    callback._save_topk_checkpoint(trainer, candidates)
                    callback._save_last_checkpoint(trainer, candidates)

    def after_batch(self) -> None:
        trainer = self._trainer
        if not self._is_prepared and self._callbacks and trainer.is_global_zero:
            self._is_prepared = True
            if not self._updates:
                overlap.prepare(self._optimizers)
        if trainer.fit_loop._should_accumulate():
            return
        self._start_updates()
        if self._updates:
            is_done = all(each.pending and each.pending.done() for each in self._updates)
            if trainer.strategy.reduce_boolean_decision(is_done, all=True):
                self._settle()
        self._save_again(False)

    def end(self) -> None:
        self._settle()
        self._detach()
        self._save_again(True)

    def abort(self) -> None:
        """With no collectives, since an exception may have reached only this rank."""
        self._detach()
        errors = self._take_errors()
        self._roll_back(errors)
        for error in filter(None, errors):
            warnings.warn(f"a checkpoint was not saved: {error}", RuntimeWarning, 1)
