"""tensorduct.transformers.Trainer against the stock one."""

import json
import logging
import multiprocessing
import os
import random
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from samples import need_gpu, run, run_python

import tensorduct

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
import trainer_runs  # noqa: E402
from trainer_runs import (  # noqa: E402
    Stock,
    Trainer,
    contents,
    fail_once,
    losses,
    model_of,
    names_in,
    patient,
    trainer_of,
)

from tensorduct.transformers import TrainerMixin, _run_folder  # noqa: E402

WHOLE = {"model.safetensors", "optimizer.pt", "scheduler.pt", "rng_state.pth", "trainer_state.json"}
BEST = {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}


@pytest.fixture(autouse=True)
def new_accelerator():
    """accelerate keeps its device and its precision for the whole process."""
    yield
    sys.modules["accelerate"].state.AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def warned(caplog):
    def messages():
        ours = (each for each in caplog.records if each.name == "tensorduct")
        return [each.getMessage() for each in ours if each.levelno >= logging.WARNING]

    return messages


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(60)}, "w0")
    backend = tokenizers.Tokenizer(words)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="w1")


class AddsAToken(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, processing_class, **_):
        if state.global_step == 3:
            processing_class.add_tokens(["new"])


@pytest.mark.parametrize("kind", ["llama", "lora", "plain", "shards", "experts"])
def test_the_files_are_the_stock_ones_and_either_resumes(tmp_path, kind, monkeypatch, warned):
    if kind == "lora":
        pytest.importorskip("peft")
    if kind == "shards":
        save = transformers.PreTrainedModel.save_pretrained
        defaults = tuple("8KB" if each == "50GB" else each for each in save.__defaults__)
        monkeypatch.setattr(save, "__defaults__", defaults)

    def train(trainer, folder, resume=None, **options):
        parts = model_of(kind), [AddsAToken()], tokenizer()
        return losses(trainer_of(trainer, tmp_path / folder, *parts, **options), resume)

    expected = train(Stock, "stock")
    assert train(Trainer, "ours") == expected
    assert contents(tmp_path / "ours") == contents(tmp_path / "stock")
    assert names_in(tmp_path / "ours") == ["checkpoint-2", "checkpoint-4", "checkpoint-6"]
    is_sharded = (tmp_path / "ours/checkpoint-2/model.safetensors.index.json").exists()
    assert is_sharded == (kind == "shards")
    by_stock = train(Stock, "resumed", tmp_path / "ours/checkpoint-2", save_strategy="no")
    by_ours = train(Trainer, "resumed", tmp_path / "stock/checkpoint-2", save_strategy="no")
    assert by_ours == by_stock
    assert (by_ours == expected) == (kind != "experts")  # the stock code does not convert them back
    assert warned() == []


@pytest.mark.parametrize("greater_is_better", [False, True])
def test_the_best_checkpoint_is_kept_and_loaded(tmp_path, greater_is_better):
    options = BEST | {"save_total_limit": 1, "greater_is_better": greater_is_better}
    stock = trainer_of(Stock, tmp_path / "stock", **options)
    expected = losses(stock)
    ours = trainer_of(Trainer, tmp_path / "ours", **options)
    assert losses(ours) == expected
    assert contents(tmp_path / "ours") == contents(tmp_path / "stock")
    assert list((tmp_path / "ours").iterdir()) == [Path(ours.state.best_model_checkpoint)]
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=0)


class Listener(transformers.TrainerCallback):
    def __init__(self, allows_background_save):
        self.allows_background_save, self.heard, self.step = allows_background_save, [], 0

    def on_step_end(self, args, state, control, **_):
        self.step = state.global_step

    def on_save(self, args, state, control, **_):
        assert set(names_in(f"{args.output_dir}/checkpoint-{state.global_step}")) >= WHOLE
        self.heard.append((state.global_step, self.step))


def test_training_goes_on_and_nothing_sees_the_unfinished_folder(tmp_path, monkeypatch):
    may_commit, sync, pushed = threading.Semaphore(0), _run_folder.RunFolder.sync, []
    monkeypatch.setattr(
        _run_folder.RunFolder,
        "sync",
        lambda *given: may_commit.acquire(timeout=60) and sync(*given),
    )

    class Gate(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step in (3, 5):
                older = ["checkpoint-2"] if state.global_step == 5 else []
                assert [each for each in names_in(tmp_path) if each != "_unfinished"] == older
                assert state.best_model_checkpoint == (str(tmp_path / older[0]) if older else None)
                may_commit.release(1 + len(older))

    class Pushing(Trainer):
        def _push_from_checkpoint(self, folder):
            assert set(names_in(folder)) >= WHOLE
            pushed.append((Path(folder), self.state.global_step))

    listener = Listener(allows_background_save=True)
    trainer = trainer_of(Pushing, tmp_path, None, [Gate(), listener], save_total_limit=1, **BEST)
    trainer.args.push_to_hub, trainer.push_in_progress = True, None
    trainer.train()
    assert [saved for saved, _ in listener.heard] == [2, 4, 6]
    assert pushed == [(tmp_path / f"checkpoint-{step}", step) for step in (2, 4, 6)]


def test_an_unknown_callback_gets_the_folder_before_the_next_step(tmp_path, warned):
    listener = Listener(allows_background_save=False)
    trainer_of(Trainer, tmp_path, callbacks=[listener]).train()
    assert listener.heard == [(2, 2), (4, 4), (6, 6)]
    [line] = warned()
    assert "Listener has its own on_save" in line


@pytest.mark.parametrize("allows", [False, True])
def test_a_subclass_adds_its_file(tmp_path, allows, warned):
    class Theirs(Stock):
        allows_background_save = allows

        def _save_checkpoint(self, model, trial):
            super()._save_checkpoint(model, trial)
            root = self._get_output_dir(trial) if allows else self.args.output_dir
            Path(root, f"checkpoint-{self.state.global_step}", "more").touch()

    class Mine(TrainerMixin, Theirs):
        pass

    trainer_of(Mine, tmp_path, save_total_limit=1).train()
    assert names_in(tmp_path) == ["checkpoint-6"]
    assert set(names_in(tmp_path / "checkpoint-6")) >= WHOLE | {"more"}
    assert len(warned()) == (not allows)


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_that_exists_keeps_its_other_files(tmp_path, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(_run_folder, "_exchange", lambda *_: False)
    for folder in "checkpoint-2", "_unfinished/tensorduct/checkpoint-4":
        (tmp_path / folder).mkdir(parents=True)
        for name in "notes", "optimizer.pt", "trainer_state.json":
            (tmp_path / folder / name).write_text("old")
    trainer_of(Trainer, tmp_path, max_steps=4).train()
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-4"]
    assert [each.parent.name for each in tmp_path.rglob("notes")] == ["checkpoint-2"]
    assert torch.load(tmp_path / "checkpoint-2/optimizer.pt")["state"][0]["step"] == 2


@pytest.mark.parametrize("old", [[], ["optimizer.pt"], ["optimizer.pt", "trainer_state.json"]])
@pytest.mark.parametrize("can_exchange", [True, False])
def test_files_written_during_a_save_stay(tmp_path, old, can_exchange, monkeypatch):
    folder, final = _run_folder.RunFolder(tmp_path), tmp_path / "checkpoint-1"

    def write(where, names, text):
        where.mkdir(parents=True, exist_ok=True)
        for name in names:
            (where / name).write_text(text)

    def late(function):
        def call(*given):
            write(final, [f"late-{len(written)}"], "mine")
            written.append(f"late-{len(written)}")
            return function(*given)

        return call

    write(final, old, "old")
    before, written = folder.stamps(final.name), ["config.json", "open"]
    write(folder.temporary / final.name, [*WHOLE, "config.json"], "saved")
    write(final, written, "mine")
    exchange = _run_folder._exchange if can_exchange else lambda *_: False
    monkeypatch.setattr(_run_folder, "_exchange", late(exchange))
    monkeypatch.setattr(_run_folder, "_place", late(_run_folder._place))
    with (final / "open").open("w") as file:
        folder.commit(final.name, before)
        file.write("mine")
    folder.clean()
    found = {each.name: each.read_text() for each in final.iterdir()}
    assert found == dict.fromkeys(WHOLE, "saved") | dict.fromkeys(written, "mine")


def test_a_change_of_directory_and_the_users_unfinished_files(tmp_path, monkeypatch):
    class Moving(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                os.chdir(tmp_path / "other")

    for name in "other", "run/_unfinished/checkpoint-2":
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    trainer_of(Trainer, "run", callbacks=[Moving()], max_steps=4).train()
    assert names_in(tmp_path / "run/_unfinished") == ["checkpoint-2"]
    assert set(names_in(tmp_path / "run/checkpoint-2")) >= WHOLE
    assert names_in(tmp_path / "other/run") == ["checkpoint-4"]


def test_a_tied_weight_with_two_stored_values_resumes_as_in_the_stock_trainer(tmp_path):
    stored = {name: torch.rand_like(each) for name, each in model_of().state_dict().items()}
    tensorduct.save(stored, tmp_path / "model.safetensors")
    stock, ours = (trainer_of(kind, tmp_path / "run") for kind in (Stock, Trainer))
    for trainer in stock, ours:
        trainer._load_from_checkpoint(str(tmp_path))
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=0, atol=0)


def test_a_failed_save_is_raised_at_the_next_step_and_removes_nothing(tmp_path, monkeypatch):
    fail_once(monkeypatch, "checkpoint-4/optimizer.pt", OSError("the disk is full"))
    trainer = patient(trainer_of(Trainer, tmp_path, save_total_limit=1))
    with pytest.raises(OSError, match="the disk is full"):
        trainer.train()
    assert (trainer.state.global_step, names_in(tmp_path)) == (5, ["checkpoint-2"])


def test_a_pending_save_survives_an_error_in_training(tmp_path):
    class Failing(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trainer_of(Trainer, tmp_path, callbacks=[Failing()]).train()
    assert names_in(tmp_path) == ["checkpoint-2"]


def test_after_an_early_change_the_next_step_is_saved_up_front(tmp_path, monkeypatch, warned):
    expected = losses(trainer_of(Stock, tmp_path / "stock", save_strategy="no"))
    given = fail_once(monkeypatch, "optimizer.pt", tensorduct.TensorChangedError("w changed"))
    assert losses(patient(trainer_of(Trainer, tmp_path / "ours"))) == expected
    assert names_in(tmp_path / "ours") == ["checkpoint-3", "checkpoint-4", "checkpoint-6"]
    assert [each is not None for each in given] == [True, False, False, False]
    [line] = warned()
    assert "checkpoint-2 was not saved: w changed" in line
    resumed = trainer_of(Stock, tmp_path / "stock", save_strategy="no")
    assert losses(resumed, tmp_path / "ours/checkpoint-3") == expected


def test_a_lost_checkpoint_is_not_the_best(tmp_path, monkeypatch):
    fail_once(monkeypatch, "optimizer.pt", tensorduct.TensorChangedError("w changed"))
    trainer = patient(trainer_of(Trainer, tmp_path, greater_is_better=True, **BEST))
    trainer.train()
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")


def test_what_is_not_served_is_left_to_the_stock_code(tmp_path, monkeypatch, warned):
    monkeypatch.setattr(tensorduct._saving.overlap, "start", None)
    monkeypatch.setattr(transformers.utils, "is_sagemaker_mp_enabled", lambda: True)
    trainer_of(Trainer, tmp_path, max_steps=4).train()
    assert set(names_in(tmp_path / "checkpoint-4")) >= WHOLE
    [line] = warned()
    assert "left to transformers, because of SageMaker" in line


@pytest.mark.long
def test_from_pretrained_does_not_import_the_trainer():
    code = """
import sys
sys.modules["accelerate"] = None
from tensorduct.transformers import from_pretrained
assert "transformers.trainer" not in sys.modules
"""
    run_python(code)


def train_until_killed(folder):
    resume = transformers.trainer_utils.get_last_checkpoint(folder)
    trainer_of(Trainer, folder, max_steps=500, save_steps=1, save_total_limit=2).train(resume)


def steps_in(folder):
    return sorted(int(each.name.partition("-")[2]) for each in folder.glob("checkpoint-*"))


@pytest.mark.training
def test_a_run_that_is_killed_at_random_moments_has_the_same_losses(tmp_path):
    processes, chance = multiprocessing.get_context("forkserver"), random.Random(0)
    processes.set_forkserver_preload(["tensorduct.transformers._trainer"])
    last = 0
    for _ in range(10):
        child = processes.Process(target=train_until_killed, args=[tmp_path])
        child.start()
        while max(steps_in(tmp_path), default=0) <= last:
            assert child.is_alive()
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.15))
        child.kill()
        child.join()
        last = steps_in(tmp_path)[-1]
        for step in steps_in(tmp_path):
            found = contents(tmp_path / f"checkpoint-{step}")
            assert found.keys() >= WHOLE
            assert found["trainer_state.json"]["global_step"] == step

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step > last

    stock = trainer_of(Stock, tmp_path / "stock", None, [Stop()], max_steps=500)
    state = json.loads((tmp_path / f"checkpoint-{last}/trainer_state.json").read_text())
    assert [each["loss"] for each in state["log_history"]] == losses(stock)[:last]


@pytest.mark.training
def test_two_ranks_with_ddp_and_fsdp2(tmp_path):
    launch = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    program = "--nproc-per-node=2", trainer_runs.__file__, tmp_path
    run(sys.executable, *launch, *program, env=environment, timeout=280)


def on_gpu(kind, folder, callbacks=None, **options):
    """Wide enough for its tensors to be copied in the background."""
    need_gpu()
    return trainer_of(kind, folder, model_of(width=256), callbacks, device="cuda", **options)


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.states = {}

    def on_step_end(self, args, state, control, model, optimizer, **_):
        moments = optimizer.state_dict()["state"]
        self.states[state.global_step] = (
            {name: each.detach().clone() for name, each in model.named_parameters()},
            {key: each["exp_avg"].clone() for key, each in moments.items()},
        )

    def check(self, folder):
        for step in steps_in(folder):
            weights = tensorduct.load(folder / f"checkpoint-{step}/model.safetensors", "cuda")
            moments = torch.load(folder / f"checkpoint-{step}/optimizer.pt")["state"]
            found = dict(weights), {key: each["exp_avg"] for key, each in moments.items()}
            torch.testing.assert_close(found, self.states[step], rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"fp16": True, "optim": "adamw_torch"}], ids=str)
def test_a_gpu_saves_each_steps_values_and_resumes_as_the_stock_code(tmp_path, options, warned):
    recorder = Recorder()
    on_gpu(Trainer, tmp_path, [recorder], **options).train()
    assert steps_in(tmp_path) == [2, 4, 6]
    assert (tmp_path / "checkpoint-2/scaler.pt").exists() == bool(options)
    recorder.check(tmp_path)
    resumed = []
    for kind in Stock, Trainer:
        trainer = on_gpu(kind, tmp_path / "resumed", save_strategy="no", **options)
        found = losses(trainer, tmp_path / "checkpoint-2")
        state = trainer.optimizer.state_dict()["state"][0]
        resumed.append((found, {name: each.device for name, each in state.items()}))
    assert resumed[0] == resumed[1]
    assert warned() == []


def test_a_real_early_change_never_reaches_a_checkpoint(tmp_path, warned):
    class Changer(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            model.ballast.data.add_(1)

    need_gpu()
    model, recorder = model_of(width=256), Recorder()
    # Its copy takes tens of milliseconds, so the change comes first.
    model.ballast = torch.nn.Parameter(torch.zeros(1 << 29, device="cuda"))
    callbacks = [Changer(), recorder]
    patient(trainer_of(Trainer, tmp_path, model, callbacks, device="cuda", max_steps=3)).train()
    recorder.check(tmp_path)
    assert steps_in(tmp_path) == [3]
    [line] = warned()
    assert "ballast" in line
