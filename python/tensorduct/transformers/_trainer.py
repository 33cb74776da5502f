"""`Trainer` and `TrainerMixin`: when a checkpoint is started, and who hears of it when."""

import copy
import dataclasses
import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from .._engine.paths import names_url
from .._errors import ArgumentError, Error
from .._integration.substitution import with_attributes, with_names
from .._saving import overlap
from . import _trainer_files as files
from ._background_save import BackgroundSave, Ranks
from ._run_folder import RunFolder

_log = logging.getLogger("tensorduct")

_BEST = "best_metric", "best_global_step", "best_model_checkpoint"
# Whose `on_save` reads only the folder, and whose `_save_checkpoint` only adds small files.
_KNOWN_PACKAGES = {
    "on_save": {"transformers"},
    "_save_checkpoint": {"tensorduct", "transformers", "trl"},
}


@dataclasses.dataclass
class _Run:
    """One call of `train`."""

    folder: RunFolder
    best: dict[str, Any]
    """Those fields of the trainer's state, as of the last whole checkpoint."""
    tokenizer_files: files.TokenizerFiles = dataclasses.field(default_factory=files.TokenizerFiles)
    starting: BackgroundSave | None = None
    """While the stock code writes into it."""
    pending: BackgroundSave | None = None
    pending_state: Any = None
    copies_up_front: bool = False
    must_save_again: bool = False


def _best_of(state: Any) -> dict[str, Any]:
    return {name: getattr(state, name) for name in _BEST}


def _unserved(trainer: Any) -> str | None:
    """Why the stock code must save and load, if it must."""
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    kind = trainer.accelerator.distributed_type.value
    reasons = {
        f"the device {trainer.args.device}": trainer.args.device.type not in ("cpu", "cuda"),
        kind: kind not in ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP"),
        "FSDP1": trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2,
        "SageMaker's model parallelism": transformers.utils.is_sagemaker_mp_enabled(),
        "tensor parallelism": getattr(parallelism, "tp_enabled", False),
        "a model that transformers has distributed": getattr(
            getattr(trainer.model, "config", None), "distributed_config", None
        ),
        "a hyperparameter search": trainer.hp_search_backend is not None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def _needs_whole_folder(owner: object, method: str) -> bool:
    """Whether the method may expect the checkpoint to be in place while the model is unchanged."""
    versions = (
        vars(each)[method] for each in (owner, *type(owner).__mro__) if method in vars(each)
    )
    packages = {str(getattr(each, "__module__", None)).partition(".")[0] for each in versions}
    is_known = packages <= _KNOWN_PACKAGES[method]
    return not is_known and not getattr(owner, "allows_background_save", False)


class _EngineTrainer(transformers.Trainer):  # type: ignore[misc]
    """Comes just before the stock class, so that every other class's overrides call it."""

    _duct_run: _Run | None = None
    _duct_ranks: Ranks | None = None
    _duct_warnings: frozenset[str] = frozenset()

    def create_accelerator_and_postprocess(self) -> None:
        """The constructor calls this before it makes the folder."""
        folder = os.fsdecode(self.args.output_dir or "")
        if names_url(folder):
            raise ArgumentError(
                f"output_dir is a {folder.partition(':')[0]}:// URL, which transformers would take "
                "for a local folder; give it one. tensorduct.save, tensorduct.convert and "
                "tensorduct.Checkpointer write to buckets"
            )
        super().create_accelerator_and_postprocess()

    def _warn_once(self, message: str) -> None:
        if message not in self._duct_warnings and self.args.process_index == 0:
            self._duct_warnings |= {message}
            _log.warning("tensorduct: %s", message)

    @functools.wraps(transformers.Trainer.train, assigned=["__doc__"])
    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        finally:
            self._end_run()

    def _prepare_for_training(self, *args: Any, **kwargs: Any) -> Any:
        self._end_run()  # auto_find_batch_size starts again
        prepared = super()._prepare_for_training(*args, **kwargs)
        if reason := _unserved(self):
            self._warn_once(f"checkpoints are left to transformers, because of {reason}")
            return prepared
        run = _Run(RunFolder(self._get_output_dir(trial=None)), _best_of(self.state))
        self._duct_ranks = self._duct_ranks or Ranks(self.args)
        if self.args.local_process_index == 0:
            run.folder.clean()
        self._duct_ranks.all(True)  # no rank writes before that
        if self.args.save_strategy != "no":
            self._prepare_for_saving(run)
        self._duct_run = run
        return prepared

    def _prepare_for_saving(self, run: _Run) -> None:
        plugin = self.accelerator.state.fsdp_plugin if self.is_fsdp_enabled else None
        is_sharded = plugin is not None and "SHARDED" in str(plugin.state_dict_type)
        if is_sharded or self.args.should_save:
            overlap.prepare(self.optimizer, is_sharded)
        if self.args.should_save:
            files.prepare(self, run.tokenizer_files)

    def _end_run(self) -> None:
        """A save is still pending only if training has failed, so this raises nothing more."""
        run, self._duct_run = self._duct_run, None
        if run and run.pending:
            outcome = run.pending.outcome
            if problem := outcome.exception() or outcome.result():
                _log.error("tensorduct: %s was not saved: %s", run.pending.name, problem)

    def _start_save(self, run: _Run, write: Callable[[], None], overlaps: bool) -> None:
        assert self._duct_ranks
        state, name = self.state, f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        optimizer = self.optimizer if overlaps and not run.copies_up_front else None
        output = self._get_output_dir(trial=None)
        run.folder = RunFolder(output)  # like the stock code, it follows the working directory
        save = BackgroundSave(run.folder, name, self._duct_ranks, optimizer)
        # The stock code looks for the best checkpoint beside the one that it writes.
        best = os.path.join(output, f"{PREFIX_CHECKPOINT_DIR}-{state.best_global_step}")
        if os.path.exists(best):
            state.best_model_checkpoint = best
        whole_best, temporary = state.best_model_checkpoint, os.fspath(run.folder.temporary)
        with (
            save.cancelled_on_error(),
            with_attributes(run, starting=save),
            with_attributes(self, _get_output_dir=lambda trial: temporary),
            with_attributes(self, _push_from_checkpoint=lambda folder: None),
            save.noting(OSError, Error),
        ):
            write()
        saved = copy.copy(state)
        saved.log_history = list(state.log_history)
        state.best_model_checkpoint = whole_best
        if state.best_global_step == state.global_step:
            saved.best_model_checkpoint = best
            if self.args.should_save:
                with save.noting(OSError):
                    saved.save_to_json(os.path.join(temporary, name, TRAINER_STATE_NAME))
        save.commit_in_background(self.args, saved.best_model_checkpoint)
        run.pending, run.pending_state, run.must_save_again = save, saved, False

    def _finish_save(self, run: _Run, calls_on_save: bool = True) -> None:
        """Wait for the pending save, if any. Every rank gets the same outcome."""
        save, saved = run.pending, run.pending_state
        if save is None:
            return
        save.outcome.exception()  # after Ctrl-C it is still pending
        run.pending = None
        # Or a rank could write the next checkpoint while another still removes what this one left.
        save.ranks.all(True)
        if (change := save.outcome.result()) is not None:
            self._note_early_change(run, saved, f"{save.name} was not saved: {change}")
            return
        self.state.best_model_checkpoint = saved.best_model_checkpoint
        run.best = _best_of(saved)
        if self.args.push_to_hub:
            with with_attributes(self, state=saved):
                self._push_from_checkpoint(os.path.join(run.folder.path, save.name))
        if calls_on_save:
            call = self.callback_handler.call_event
            self.control: Any = call("on_save", self.args, saved, self.control)

    def _note_early_change(self, run: _Run, saved: Any, message: str) -> None:
        run.copies_up_front = run.must_save_again = True
        if self.state.best_global_step == saved.global_step:  # those weights are gone
            for name, value in run.best.items():
                setattr(self.state, name, value)
        self._warn_once(f"{message}. It is saved again, and each save now copies up front")

    def _save_at_step_end(self, run: _Run, model: Any, trial: Any) -> None:
        write = functools.partial(self._save_checkpoint, model, trial)
        callbacks = self.callback_handler.callbacks
        users = [(self, "_save_checkpoint"), *((each, "on_save") for each in callbacks)]
        waiting = next((each for each in users if _needs_whole_folder(*each)), None)
        if waiting:
            self._warn_once(
                f"training waits for each checkpoint, because {type(waiting[0]).__name__} has "
                f"its own {waiting[1]} and does not set allows_background_save"
            )
        # A rank may have callbacks that the others lack.
        assert self._duct_ranks
        if not self._duct_ranks.all(waiting is None):
            write()
            return
        self._finish_save(run)
        self._start_save(run, write, overlaps=not self.control.should_training_stop)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        stock = super()._maybe_log_save_evaluate
        if (run := self._duct_run) is None:
            stock(tr_loss, grad_norm, model, trial, *args, **kwargs)
            return
        if run.pending and run.pending.ranks.all(run.pending.outcome.done()):
            self._finish_save(run)
        save, stock_on_save = self._save_checkpoint, self.callback_handler.on_save

        def save_once(model: Any, trial: Any) -> None:
            with with_attributes(self, _save_checkpoint=save):
                self._save_at_step_end(run, model, trial)

        def on_save(args: Any, state: Any, control: Any, **more: Any) -> Any:
            control.should_save = False
            return control if run.pending else stock_on_save(args, state, control, **more)

        with (
            with_attributes(self, _save_checkpoint=save_once),
            with_attributes(self.callback_handler, on_save=on_save),
        ):
            stock(tr_loss, grad_norm, model, trial, *args, **kwargs)
            if run.must_save_again:
                save_once(model, trial)
                self.control = on_save(self.args, self.state, self.control)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Unless the save was started further out, the folder is in place when this returns."""
        run, write = self._duct_run, functools.partial(super()._save_checkpoint, model, trial)
        if run is None and not _unserved(self):
            self._warn_once("a checkpoint outside the stock training loop is left to transformers")
        if run is None or run.starting:
            write()
            return
        self._finish_save(run)
        self._start_save(run, write, overlaps=False)
        self._finish_save(run, calls_on_save=False)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if (run := self._duct_run) is None:
            return super()._finalize_training(*args, **kwargs)
        self._finish_save(run)
        if run.must_save_again:
            self._save_checkpoint(self.model_wrapped, None)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        run.folder = RunFolder(self._get_output_dir(trial=None))
        stock = with_names(transformers.Trainer._finalize_training, shutil=run.folder.shutil)
        output = stock(self, *args, **kwargs)
        if self.args.should_save:
            run.folder.clean()
        return output

    def _save(self, *args: Any, **kwargs: Any) -> None:
        if (run := self._duct_run) is None or run.starting is None:
            super()._save(*args, **kwargs)
            return
        with run.starting.noting(Exception):
            has_started = files.save_model(self, run.starting, run.tokenizer_files, *args, **kwargs)
            if not has_started:
                self._warn_once(f"the weights of {type(self.model).__name__} are left to its code")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if (run := self._duct_run) is None or run.starting is None:
            super()._save_optimizer_and_scheduler(output_dir)
        else:
            files.save_optimizer(self, run.starting, output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if _unserved(self):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
        else:
            files.load_model(self, resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if _unserved(self):
            super()._load_best_model()
        else:
            files.load_best_model(self)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if _unserved(self):
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            files.load_optimizer(self, checkpoint)


class TrainerMixin:
    """Makes a subclass of `transformers.Trainer` save in the background, and resume through the
    engine: `class Mine(TrainerMixin, SFTTrainer)`."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if issubclass(cls, transformers.Trainer) and not issubclass(cls, _EngineTrainer):
            bases = [_EngineTrainer if it is transformers.Trainer else it for it in cls.__bases__]
            cls.__bases__ = tuple(dict.fromkeys([*bases, _EngineTrainer]))


class Trainer(TrainerMixin, transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, with the same checkpoints saved while training goes on."""
