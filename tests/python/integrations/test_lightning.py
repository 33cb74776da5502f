import os

import buckets
import pytest
import torch
from held_saves import HeldSaves, changed
from samples import need_gpu

import tensorduct

pl = pytest.importorskip("lightning.pytorch")
from lightning_model import model_of, trainer_of  # noqa: E402

from tensorduct.lightning import CheckpointIO  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
TOP_TWO = {"monitor": "score", "save_top_k": 2}


class Before(pl.Callback):
    """Calls a function before each step, with the number of steps that are done."""

    def __init__(self, function):
        self.function = function

    def on_train_batch_start(self, trainer, module, *_):
        self.function(trainer.global_step)


@pytest.fixture
def saves(monkeypatch):
    held = HeldSaves()
    monkeypatch.setattr("tensorduct.lightning._update.save_async", held)
    yield held
    held.go.set()


def plain(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.device, value.tolist()
    if isinstance(value, dict):
        return type(value), {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def take_contents(folder):
    found = {
        path.name: os.readlink(path) if path.is_symlink() else plain(torch.load(path))
        for path in folder.iterdir()
    }
    for name in found:
        (folder / name).unlink()
    return found


@pytest.mark.parametrize(
    "saving",
    [
        {},
        TOP_TWO | {"save_last": True},
        TOP_TWO | {"save_last": "link"},
        TOP_TWO | {"filename": "same"},
        {"save_last": True, "save_weights_only": True, "every_n_train_steps": 2},
        {"save_last": True, "save_top_k": 0},
        {"save_last": "link", "every_n_train_steps": None, "trainer": {"limit_train_batches": 2}},
    ],
    ids=str,
)
def test_the_folder_is_what_stock_lightning_leaves(tmp_path, saving):
    trainer_of(tmp_path, None, 6, **saving).fit(model_of())
    expected = take_contents(tmp_path)
    trainer = trainer_of(tmp_path, CheckpointIO(), 6, **saving)
    callbacks = list(trainer.callbacks)
    trainer.fit(model_of())
    assert take_contents(tmp_path) == expected != {}
    assert trainer.callbacks == callbacks
    assert "file_exists" not in vars(trainer.checkpoint_callback)


@pytest.mark.parametrize("is_ours_first", [False, True])
def test_each_resumes_the_others_with_the_same_losses(tmp_path, device, is_ours_first):
    options = {"save_last": True, "trainer": {"accelerator": device}}
    plugins = [CheckpointIO(), None][:: 1 if is_ours_first else -1]
    trainer_of(tmp_path / "whole", None, 6, **options).fit(whole := model_of())
    trainer_of(tmp_path / "run", plugins[0], 3, **options).fit(model_of())
    trainer_of(tmp_path / "run", plugins[1], 6, **options).fit(rest := model_of(), ckpt_path="last")
    assert rest.losses == {step: whole.losses[step] for step in (4, 5, 6)}


@pytest.mark.parametrize("save_last", [True, "link"])
def test_nothing_is_removed_or_linked_before_a_save_is_durable(tmp_path, saves, save_last):
    def look(step):
        if step == 2:
            plugin._wait()
            saves.go.clear()
        elif step in (4, 5):
            seen.append((sorted(os.listdir(tmp_path)), torch.load(tmp_path / "last.ckpt")))
        if step == 5:
            saves.go.set()

    class AtTheEnd(pl.Callback):
        def on_train_end(self, *_):
            seen.append(sorted(os.listdir(tmp_path)))

    plugin, seen = CheckpointIO(), []
    options = {"save_last": save_last, "every_n_train_steps": 2}
    trainer_of(tmp_path, plugin, 6, Before(look), AtTheEnd(), **options).fit(model_of())
    assert seen.pop() == ["last.ckpt", "step=6.ckpt"]
    assert [(names, last["global_step"]) for names, last in seen] == [
        (["last.ckpt", "step=2.ckpt"], 2)
    ] * 2
    assert len(saves.calls) == (3 if save_last == "link" else 4)


def test_the_best_and_a_direct_save_are_there_at_once(tmp_path):
    def save(step):
        trainer.save_checkpoint(tmp_path / "new/direct")
        assert torch.load(tmp_path / "new/direct")["global_step"] == step

    trainer = trainer_of(tmp_path, CheckpointIO(), 6, Before(save), **TOP_TWO)
    trainer.fit(model := model_of())
    save(6)
    trainer.test(ckpt_path="best", verbose=False)
    assert plain(model.state_dict()) == plain(torch.load(tmp_path / "step=4.ckpt")["state_dict"])
    with pytest.raises(FileNotFoundError):
        trainer.test(ckpt_path=tmp_path / "missing.ckpt")


@pytest.mark.parametrize(("steps", "saved"), [(8, 7), (6, 6)])
def test_after_an_early_change_it_saves_again_and_copies_up_front(tmp_path, saves, steps, saved):
    def fail_between_steps(step):
        saves.go.set()
        plugin._wait()
        if step == 5 and steps > 6:
            saves.go.clear()

    plugin, saves.errors[1] = CheckpointIO(), changed()
    options = {"save_last": "link", "every_n_train_steps": 3}
    trainer = trainer_of(tmp_path, plugin, steps, Before(fail_between_steps), **options)
    with pytest.warns(RuntimeWarning, match="'weight' changed; saving again"):
        trainer.fit(model_of())
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", f"step={saved}.ckpt"]
    assert torch.load(tmp_path / "last.ckpt")["global_step"] == saved
    assert trainer.checkpoint_callback.best_model_path == str(tmp_path / f"step={saved}.ckpt")
    assert [is_overlapped for _, is_overlapped in saves.calls] == [True, True, False][: steps - 4]


@pytest.mark.parametrize("steps", [2, 5])
def test_a_failed_save_stops_training_and_removes_nothing(tmp_path, saves, steps):
    saves.errors[1] = tensorduct.StorageError("the disk is full")
    trainer = trainer_of(tmp_path, CheckpointIO(), steps, save_last="link")
    with pytest.raises(tensorduct.StorageError, match="the disk is full"):
        trainer.fit(model_of())
    assert sorted(os.listdir(tmp_path)) == ["last.ckpt", "step=1.ckpt"]
    assert trainer.checkpoint_callback.best_model_path == str(tmp_path / "step=1.ckpt")


def test_an_exception_in_training_waits_for_the_save(tmp_path):
    trainer = trainer_of(tmp_path, CheckpointIO(), 6, Before(lambda step: 1 / (3 - step)))
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model_of())
    assert os.listdir(tmp_path) == ["step=3.ckpt"]


def test_saves_are_in_the_background_after_a_search_for_the_learning_rate(tmp_path, saves):
    model = model_of()
    model.lr = 0.1
    finder = pl.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False)
    options = {"trainer": {"default_root_dir": tmp_path}}
    trainer_of(tmp_path, CheckpointIO(), 2, finder, **options).fit(model)
    assert (os.listdir(tmp_path), len(saves.calls)) == (["step=2.ckpt"], 2)


def test_the_other_package_takes_it_too(tmp_path, saves):
    package = pytest.importorskip("pytorch_lightning")
    trainer_of(tmp_path, CheckpointIO(), 2, package=package).fit(model_of(package))
    assert (os.listdir(tmp_path), len(saves.calls)) == (["step=2.ckpt"], 2)


def test_on_a_gpu_a_change_through_data_leads_to_another_save(tmp_path, recwarn):
    need_gpu()

    def change(step):
        if step == 2:
            model.large.data.neg_()
            plugin._wait()
            model.large.data.neg_()

    plugin, model = CheckpointIO(), model_of()
    model.large = torch.nn.Parameter(torch.ones(256 << 20))
    options = {"every_n_train_steps": 2, "trainer": {"accelerator": "cuda"}}
    trainer_of(tmp_path, plugin, 3, Before(change), **options).fit(model)
    [path] = tmp_path.iterdir()
    assert (torch.load(path, "cpu")["state_dict"]["large"] == 1).all()
    if path.name == "step=2.ckpt":
        pytest.skip("the copy ended before the change")
    assert path.name == "step=3.ckpt"
    assert any("state_dict.large" in str(each.message) for each in recwarn)


@buckets.only("azure")
def test_with_storage_options_a_bucket_is_saved_to_and_loaded_from(bucket, tmp_path):
    plugin, url = CheckpointIO(storage_options=bucket.options), f"{bucket.url}/last.ckpt"
    trainer = trainer_of(tmp_path, plugin, 1)
    trainer.fit(model_of())
    trainer.save_checkpoint(url)
    expected = plain(torch.load(bucket.download(tmp_path) / "last.ckpt"))
    assert plain(plugin.load_checkpoint(url)) == expected
    assert expected[1]["state_dict"] == plain(torch.load(tmp_path / "step=1.ckpt")["state_dict"])
