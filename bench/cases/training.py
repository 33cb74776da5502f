"""What checkpoints cost a training run: in a hand-written loop, in Trainer and in Lightning."""

import gc
import importlib
import os
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from bucket import BUCKET, has_minio, minio
from ceilings import LINK, disk_write, files_in, remove, warm
from harness import Bench, Contender, Rows, Run, Samples, case, isolated, now
from workloads import LLAMA

DCP = "torch.distributed.checkpoint"
IMPORTS = (*LLAMA, "transformers.trainer")
BATCH = ACCUMULATED = 4
# Steps without a save: before the first, between the two, and after the second. A GPU slows down as
# it warms up, so the usual time of a step is taken from all of them.
QUIET_STEPS = 4, 1, 2
PINNING_STEPS = 5
# A checkpoint that takes longer has failed.
SAVE_SECONDS = 40
# One tensor in this many is read back. It shares no factor with the three of each parameter.
CHECKED_EVERY = 4

DURABLE = ", until durable less a step, over the disk's time"
LOST = {
    "tensorduct.save_async, optimizer": (None, 0.03),
    "tensorduct.Checkpointer": (0.05, 0.05),
    "tensorduct.transformers": (0.1, 0.1),
    "tensorduct.lightning": (0.1, 0.1),
    "tensorduct.dcp": (None, 0.05),
}
TARGETS = {
    name + suffix: target
    for name, (first, second) in LOST.items()
    for suffix, target in {", first save": first, ", second save": second, DURABLE: 1.1}.items()
    if target
}


def _llama(bench: Bench) -> tuple[Any, torch.Tensor]:
    """1.27 billion float32 parameters, which with AdamW's moments make 15 GB; and a batch."""
    import transformers

    width = length = 128 * max(1, round(16 * bench.scale))
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=width // 128,
        num_hidden_layers=max(1, round(17 * bench.scale)),
        vocab_size=max(100, round(32000 * bench.scale)),
        use_cache=False,
    )
    with torch.device(bench.device):
        return transformers.LlamaForCausalLM(config), torch.randint(100, (BATCH, length))


def _is_matrix(tensor: Any) -> bool:
    return len(getattr(tensor, "shape", ())) == 2


def _sum(tensor: torch.Tensor) -> int:
    return int(tensor.detach().view(torch.int32).sum())


def _sums(optimizer: Any) -> list[int]:
    """Of every matrix among the parameters and their moments."""
    tensors = (each for key, state in optimizer.state.items() for each in (key, *state.values()))
    return sorted(map(_sum, filter(_is_matrix, tensors)))


def _check(path: Path, sums: list[int], device: str) -> None:
    import tensorduct.dcp

    if path.name == ".metadata":
        reader = tensorduct.dcp.FileSystemReader(path.parent)
        stored: Any = reader.read_metadata().state_dict_metadata
        names = [name for name, each in stored.items() if len(getattr(each, "size", ())) == 2]
        chosen = names[::CHECKED_EVERY]
        found = {name: torch.empty(stored[name].size, device=device) for name in chosen}
        importlib.import_module(DCP).load(found, storage_reader=reader)
        count, tensors = len(names), list(found.values())
    else:
        count, tensors = 0, []
        for each in (
            [path / "model.safetensors", path / "optimizer.pt"] if path.is_dir() else [path]
        ):
            with tensorduct.open(each) as file:
                names = [name for name, tensor in file.items() if _is_matrix(tensor)]
                tensors += tensorduct.load(file, device, names=names[::CHECKED_EVERY]).values()
            count += len(names)
    assert count == len(sums), f"{path} has {count} of {len(sums)} matrices"
    assert set(map(_sum, tensors)) <= set(sums), f"{path} has wrong bytes"


class Schedule:
    """Times a loop's steps, and tells it when to save and when to stop."""

    def __init__(self, bench: Bench, disk_rate: float, path_of: Callable[[int], Path]) -> None:
        self.steps, self.is_over, self.wants_save = 0, False, False
        self.prepare: Callable[[], None] | None = None
        """Called some steps before the first save. Those steps get a row of their own."""
        self._bench, self._disk_rate, self._path_of = bench, disk_rate, path_of
        self._quiet: list[float] = []
        self._busy: dict[str, list[float]] = {}
        self._plan = self._whole_plan()
        self._began = 0.0

    def after_step(self, optimizer: Any) -> None:
        torch.ones(1, device=self._bench.device).item()  # waits for this stream, not for the save's
        seconds, self._optimizer = time.perf_counter() - self._began, optimizer
        self.steps, self.wants_save = self.steps + 1, False
        if not self.is_over:
            self._plan.send(seconds if self.steps > 1 else None)  # the first step warms up
        if self.steps == 1:  # or the imports' objects make a full collection due, at any step
            gc.collect()
        self._began = time.perf_counter()
        if self.prepare and self.steps == 1 + QUIET_STEPS[0]:
            self.prepare()

    def _take(self, count: int, times: list[float]) -> Generator[None, Any, None]:
        for _ in range(count):
            times.append((yield))

    def _save(self, times: list[float]) -> Generator[None, Any, None]:
        """The steps until the checkpoint is in place, and one more for whatever follows that."""
        self.path, began, self.wants_save = self._path_of(self.steps), time.time(), True
        while not times or not self.path.exists():
            assert time.time() < began + SAVE_SECONDS / min(1, self._disk_rate), (
                "no checkpoint came"
            )
            times.append((yield))
        self._until_durable = self.path.stat().st_ctime - began  # of its renaming
        times.append((yield))

    def _whole_plan(self) -> Generator[None, Any, None]:
        yield from self._take(QUIET_STEPS[0], self._quiet)
        if self.prepare:
            yield from self._take(PINNING_STEPS, self._busy.setdefault(", pinning", []))
        yield from self._save(self._busy.setdefault(", first save", []))
        yield from self._take(QUIET_STEPS[1], self._quiet)
        self.sums = _sums(self._optimizer)
        yield from self._save(self._busy.setdefault(", second save", []))
        yield from self._take(QUIET_STEPS[2], self._quiet)
        self.is_over = True
        yield

    def samples(self, should_check: bool) -> dict[str, list[float]]:
        usual, second = statistics.median(self._quiet), self._busy[", second save"]
        found = {name: sum(times) - len(times) * usual for name, times in self._busy.items()}
        found[", second save, its first step alone"] = second[0] - usual
        # What that many steps would seem to lose or gain without any save.
        deviation = statistics.median(abs(each - usual) for each in self._quiet)
        found[", noise"] = len(second) * deviation
        if should_check:
            _check(self.path, self.sums, self._bench.device)
            whole = self.path.parent if self.path.name == ".metadata" else self.path
            disk_seconds = _size(whole) / 1e9 / self._disk_rate
            found[DURABLE] = (self._until_durable - usual) / disk_seconds
        steps = {"quiet": self._quiet, **self._busy}
        print(*(f"  {name.strip(', ')}: {[round(t, 3) for t in steps[name]]}" for name in steps))
        return {name: [value] for name, value in found.items()}


NewSchedule = Callable[[Callable[[int], Path]], Schedule]


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in files_in(path))


def _loop(bench: Bench, schedule: Schedule, saver: Callable[[Any], Run]) -> None:
    """`saver` is given the optimizer, and returns what starts a step's save."""
    llama, tokens = _llama(bench)
    optimizer = torch.optim.AdamW(llama.parameters(), fused=True)
    save, pending = saver(optimizer), None
    while not schedule.is_over:
        for _ in range(ACCUMULATED):
            with torch.autocast(tokens.device.type, torch.bfloat16):
                loss = llama(tokens, labels=tokens).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.after_step(optimizer)
        if pending and pending.done():
            pending.result()
        if schedule.wants_save:
            state = {"model": llama.state_dict(), "optimizer": optimizer.state_dict()}
            pending = save(schedule.steps, state)


def _save_async(module: Any, bench: Bench, new: NewSchedule, overlaps: bool) -> Schedule:
    def path_of(step: int) -> Path:
        return bench.scratch / f"{step}.pt"

    def saver(optimizer: Any) -> Run:
        given = optimizer if overlaps else None
        return lambda step, state: module.save_async(state, path_of(step), optimizer=given)

    _loop(bench, schedule := new(path_of), saver)
    return schedule


def _checkpointer(module: Any, bench: Bench, new: NewSchedule, url: str = "") -> Schedule:
    """MinIO keeps an object in a folder of its name, which appears with the commit."""
    folder = bench.scratch / (f"data/{BUCKET}" if url else "")
    schedule, made = new(lambda step: folder / f"step-{step}.pt"), []

    def saver(optimizer: Any) -> Run:
        schedule.prepare = lambda: made.append(
            module.Checkpointer(url or folder, optimizer=optimizer)
        )
        return lambda step, state: made[0].save(step, state)

    _loop(bench, schedule, saver)
    made[0].close()
    return schedule


def _dcp(module: Any, bench: Bench, new: NewSchedule) -> Schedule:
    dcp = importlib.import_module(DCP)

    def saver(optimizer: Any) -> Run:
        # One writer for both saves, since the stock one keeps its pinned memory in it.
        options = {"cache_staged_state_dict": True} if module is dcp else {"optimizer": optimizer}
        writer = module.FileSystemWriter(bench.scratch, **options)
        return lambda step, state: dcp.async_save(
            state, checkpoint_id=bench.scratch / str(step), storage_writer=writer
        )

    _loop(bench, schedule := new(lambda step: bench.scratch / f"{step}/.metadata"), saver)
    return schedule


def _new_trainer(kind: Any, bench: Bench, length: int | None = None, **events: Run) -> Any:
    import transformers

    llama, tokens = _llama(bench)
    rows = [{"input_ids": row, "labels": row} for row in tokens.cpu()[:, :length]]
    arguments = transformers.TrainingArguments(
        str(bench.scratch),
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        bf16=True,
        optim="adamw_torch_fused",
        max_grad_norm=0,
        max_steps=10**6,
        save_steps=10**6,
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
        use_cpu=not bench.gpu,
    )
    callback = transformers.TrainerCallback()
    vars(callback).update(events)
    trainer = kind(llama, arguments, train_dataset=rows * 1000, callbacks=[callback])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def _trainer(module: Any, bench: Bench, new: NewSchedule) -> Schedule:
    schedule = new(lambda step: bench.scratch / f"checkpoint-{step}")

    def on_step_end(_: Any, __: Any, control: Any, optimizer: Any, **___: Any) -> None:
        schedule.after_step(optimizer)
        control.should_save, control.should_training_stop = schedule.wants_save, schedule.is_over

    _new_trainer(module.Trainer, bench, on_step_end=on_step_end).train()
    return schedule


def _lightning(module: Any, bench: Bench, new: NewSchedule) -> Schedule:
    import lightning

    schedule = new(lambda step: bench.scratch / f"step={step}.ckpt")
    llama, tokens = _llama(bench)

    class Module(lightning.LightningModule):
        llama: Any

        def training_step(self, batch: torch.Tensor, _: int) -> torch.Tensor:
            return self.llama(batch, labels=batch).loss

        def configure_optimizers(self) -> Any:
            return torch.optim.AdamW(self.parameters(), fused=True)

    class Timer(lightning.Callback):
        """It runs before ModelCheckpoint, and a module's own hook would run after it."""

        def on_train_batch_end(self, trainer: Any, _: Any, __: Any, ___: Any, number: int) -> None:
            if (number + 1) % ACCUMULATED == 0:
                schedule.after_step(trainer.optimizers[0])
                trainer.should_stop = schedule.is_over

    class OnSchedule(lightning.pytorch.callbacks.ModelCheckpoint):
        def _should_skip_saving_checkpoint(self, trainer: Any) -> bool:
            return not schedule.wants_save or super()._should_skip_saving_checkpoint(trainer)

    def batches() -> Iterator[torch.Tensor]:
        while True:
            yield tokens

    model = Module()
    model.llama = llama
    lightning.Trainer(
        accelerator="cuda" if bench.gpu else "cpu",
        devices=1,
        precision="bf16-mixed",
        accumulate_grad_batches=ACCUMULATED,
        max_epochs=1,
        plugins=[module.CheckpointIO()],
        callbacks=[
            Timer(),
            OnSchedule(bench.scratch, "{step}", save_top_k=-1, every_n_train_steps=1),
        ],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(model, batches())
    return schedule


@case("training", "seconds of training lost to a checkpoint of 15 GB", TARGETS, True, IMPORTS)
def training(bench: Bench) -> Rows:
    ceiling = disk_write(bench.scratch / "plain", round(15e9 * bench.scale))
    [disk_rate] = isolated(partial(ceiling.run, None))
    print(f"the disk writes {disk_rate:.2f} GB/s", flush=True)

    def trial(train: Any) -> Samples:
        """The time until the save has ended, less the usual time of the steps taken meanwhile."""
        name = train.args[0].__name__
        for each in bench.scratch.iterdir():
            remove(each)
        found = train(bench, partial(Schedule, bench, disk_rate)).samples("tensorduct" in name)
        figures = (f"{key}: {value:.3f}" for key, [value] in found.items())
        print(f"{name} {train.func.__name__} {train.keywords}", *figures, sep="", flush=True)
        return found

    save_async = Contender("tensorduct.save_async", "tensorduct", _save_async)
    others = [
        save_async.at("optimizer", overlaps=True),
        Contender("tensorduct.Checkpointer", "tensorduct", _checkpointer),
        Contender("tensorduct.transformers", "tensorduct.transformers", _trainer),
        Contender("tensorduct.lightning", "tensorduct.lightning", _lightning),
        Contender("tensorduct.dcp", "tensorduct.dcp", _dcp),
        save_async.at("up front", overlaps=False),
        Contender("stock Trainer", "transformers", _trainer, is_slow=True),
        Contender("stock dcp", DCP, _dcp, needs_gpu=True, is_slow=True),
    ]
    return bench.compare([], others, trial, once=True)


@case(
    "training-bucket",
    "the same, to MinIO on loopback",
    {f"tensorduct.Checkpointer, {each} save": 0.05 for each in ("first", "second")},
    is_cost=True,
    imports=IMPORTS,
)
def training_bucket(bench: Bench) -> Rows:
    def trial(train: Run) -> Samples:
        import tensorduct

        schedule = train(bench, partial(Schedule, bench, 0.5))
        url = f"s3://{BUCKET}/{schedule.path.name}"
        with tensorduct.open(url) as file:
            names = [name for name, tensor in file.items() if _is_matrix(tensor)]
            found = tensorduct.load(file, bench.device, names=names[::CHECKED_EVERY])
        assert set(map(_sum, found.values())) <= set(schedule.sums), f"{url} has wrong bytes"
        return dict(schedule.samples(should_check=False))

    if not has_minio():
        return []
    # A real bucket takes none of the trainer's CPUs, so the server gets a third of them to itself.
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[-max(1, len(cpus) // 3) :])
    with minio(bench) as endpoint:
        os.sched_setaffinity(0, cpus[: max(1, len(cpus) - len(cpus) // 3)])
        ours = Contender("tensorduct.Checkpointer", "tensorduct", _checkpointer).at(
            "", url=f"s3://{BUCKET}/", AWS_ENDPOINT_URL=endpoint
        )
        rows = bench.compare([], [ours], trial, once=True)
    os.sched_setaffinity(0, cpus)
    return rows


def _write_checkpoint(bench: Bench) -> list[int]:
    from tensorduct.transformers import Trainer

    def on_step_end(_: Any, __: Any, control: Any, **___: Any) -> None:
        control.should_save = control.should_training_stop = True

    trainer = _new_trainer(Trainer, bench, 16, on_step_end=on_step_end)
    trainer.train()
    return _sums(trainer.optimizer)


def _resume(module: Any, bench: Bench, folder: Path, sums: list[int]) -> Samples:
    """Times the two methods through which `train` loads, without the preparations between them."""
    trainer = _new_trainer(module.Trainer, bench)
    trainer.create_optimizer_and_scheduler(1)
    began = now()
    trainer._load_from_checkpoint(str(folder))
    trainer._load_optimizer_and_scheduler(str(folder))
    seconds = now() - began
    assert _sums(trainer.optimizer) == sums, "it resumed with wrong bytes"
    return [_size(folder) / seconds / 1e9]


@case(
    "resume",
    "`Trainer` resumes 15 GB from the page cache, first call",
    {"tensorduct.transformers": 0.7},
    imports=IMPORTS,
)
def resume(bench: Bench) -> Rows:
    sums, folder = isolated(partial(_write_checkpoint, bench)), bench.scratch / "checkpoint-1"
    warm(folder)
    others = [
        Contender("tensorduct.transformers", "tensorduct.transformers", _resume),
        Contender("stock Trainer", "transformers", _resume, is_slow=True),
    ]
    return bench.compare([LINK], others, lambda load: load(bench, folder, sums))
