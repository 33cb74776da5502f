"""One checkpoint on its way to the disk, and how the ranks agree on its outcome."""

import concurrent.futures
import datetime
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed

from .._engine.future import Future
from .._errors import Error, TensorChangedError, UnsupportedError
from .._saving import overlap, sources
from .._saving.save import metadata_text
from .._saving.torch_pickle import pickled
from ._run_folder import RunFolder


class Ranks:
    """A group for each thread, since the collectives on a group must keep their order."""

    def __init__(self, args: Any) -> None:
        self.training: Any = None
        self.saving: Any = None
        if args.world_size > 1:
            timeout = datetime.timedelta(seconds=args.ddp_timeout)
            self.training = torch.distributed.new_group(backend="gloo", timeout=timeout)
            self.saving = torch.distributed.new_group(backend="gloo", timeout=timeout)

    def all(self, is_true: bool) -> bool:
        """For the training thread."""
        if self.training is None:
            return is_true
        flag = torch.tensor(int(is_true), device="cpu")
        torch.distributed.all_reduce(flag, torch.distributed.ReduceOp.MIN, self.training)
        return bool(flag)

    def gather(self, value: Any) -> list[Any]:
        """For the saving thread."""
        if self.saving is None:
            return [value]
        values = [None] * self.saving.size()
        torch.distributed.all_gather_object(values, value, self.saving)
        return values


class BackgroundSave:
    """The training thread starts the writes, and then a thread of its own commits the folder."""

    def __init__(self, folder: RunFolder, name: str, ranks: Ranks, optimizer: Any) -> None:
        self.folder, self.name, self.ranks, self.optimizer = folder, name, ranks, optimizer
        self.writes: list[Callable[[], object]] = []
        """Each returns once this rank's part is done."""
        self.joint_writes: list[Callable[[], object]] = []
        """These have collectives, so they run only if no rank has failed."""
        self._before = folder.stamps(name)
        self._started: list[Future[None]] = []
        self._errors: list[BaseException] = []
        self.outcome: concurrent.futures.Future[str | None]
        """None once it is in place, or the message that a tensor changed early."""

    @contextmanager
    def noting(self, *kinds: type[BaseException]) -> Iterator[None]:
        """Keeps an error until every rank can raise it."""
        try:
            yield
        except kinds as error:
            by_rank = getattr(error, "failures", {})  # of dcp's CheckpointException
            self._errors += [cause for cause, _ in by_rank.values()] or [error]

    @contextmanager
    def cancelled_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            for each in self._started:
                each.cancel()
            raise

    def _start(self, path: str, tensors: Any, state: Any, options: sources.Options) -> None:
        named = sources.describe(path, tensors.items(), None)
        options = sources.with_snapshot(path, options, named, "host", None)
        self._started.append(overlap.start(path, named, options, state, self.optimizer))
        self.writes.append(self._started[-1].result)

    def save_file(self, tensors: Any, filename: str, metadata: Any = None) -> None:
        """As safetensors' function."""
        text = metadata_text(filename, metadata)
        options = sources.Options(format="safetensors", metadata=text, replace_set=False)
        try:
            self._start(filename, tensors, tensors, options)
        except UnsupportedError:  # the trainer says so, since no write was started
            import safetensors.torch

            safetensors.torch.save_file(tensors, filename, metadata)

    def torch_save(self, state: Any, path: str) -> None:
        with self.noting(Exception):
            data, storages = pickled(path, state)
            options = sources.Options(format="torch", pickle=data, replace_set=False)
            self._start(path, storages, state, options)

    def _agree(self) -> str | None:
        """Raises on every rank if one has failed, except by a tensor's early change."""
        errors = sorted(self._errors, key=lambda each: isinstance(each, TensorChangedError))
        own = (isinstance(errors[0], TensorChangedError), str(errors[0])) if errors else None
        found = [(rank, *each) for rank, each in enumerate(self.ranks.gather(own)) if each]
        if own and not own[0]:
            raise errors[0]
        for rank, has_changed, message in found:
            if not has_changed:
                raise Error(
                    f"{self.folder.path}: rank {rank} failed to save {self.name}: {message}"
                )
        return str(found[0][2]) if found else None

    def _step(self, is_mine: bool, work: Callable[[], object]) -> None:
        if is_mine:
            with self.noting(BaseException):  # dcp's error is no Exception
                work()
        self._agree()

    def _finish(self, args: Any, best: str | None) -> str | None:
        folder, name = self.folder, self.name
        is_first, leads_node = args.process_index == 0, args.local_process_index == 0
        commit = functools.partial(folder.commit, name, self._before)
        try:
            while self.writes:
                with self.noting(Exception):
                    self.writes.pop(0)()
            if (change := self._agree()) is not None:
                return change
            while self.joint_writes:
                self._step(True, self.joint_writes.pop(0))
            self._step(leads_node, lambda: folder.sync(name))
            self._step(is_first, commit)
            self._step(leads_node and not is_first, lambda: commit(may_be_gone=True))
            self._step(args.should_save, lambda: folder.rotate(args.save_total_limit, best))
            return None
        finally:
            self._started.clear()
            self.joint_writes.clear()
            self._errors.clear()  # their tracebacks hold the snapshot
            if leads_node:
                folder.clean()

    def commit_in_background(self, args: Any, best: str | None) -> None:
        best = best and str(Path(best).absolute())
        thread = concurrent.futures.ThreadPoolExecutor(1, "tensorduct-checkpoint")
        self.outcome = thread.submit(self._finish, args, best)
        thread.shutdown(wait=False)
