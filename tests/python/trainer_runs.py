"""Small trainings with the stock Trainer and ours. As a program, it is one of two ranks."""

import concurrent.futures
import json
import os
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import tensorduct.dcp
from tensorduct._saving import overlap
from tensorduct.transformers import Trainer

Stock = transformers.Trainer
STEPS = 6


def model_of(kind="llama", width=16):
    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": width, "intermediate_size": 2 * width}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    sizes |= {"attention_dropout": 0.1, "attn_implementation": "eager"}
    if kind == "experts":  # whose tensors are split and renamed on saving
        return transformers.MixtralForCausalLM(
            transformers.MixtralConfig(num_local_experts=2, **sizes)
        )
    config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    if kind == "lora":
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    return Plain() if kind == "plain" else model


class Plain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = torch.nn.Embedding(64, 64), torch.nn.BatchNorm1d(64)

    def forward(self, input_ids, labels, attention_mask=None):
        logits = self.norm(self.table(input_ids.flatten()))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels.flatten())}


def trainer_of(kind, folder, model=None, callbacks=None, tokenizer=None, device="cpu", **options):
    rows = torch.randint(64, (16, 8), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in rows]
    usual = {"max_steps": STEPS, "save_steps": 2, "logging_steps": 1, "learning_rate": 1e-2}
    usual |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "report_to": []}
    args = transformers.TrainingArguments(str(folder), use_cpu=device == "cpu", **usual | options)
    trainer = kind(
        model or model_of(),
        args,
        train_dataset=data,
        eval_dataset=data[:2],
        callbacks=callbacks,
        processing_class=tokenizer,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def losses(trainer, resume=None):
    trainer.train(resume and str(resume))
    return [each["loss"] for each in trainer.state.log_history if "loss" in each]


def names_in(folder):
    return sorted(each.name for each in Path(folder).iterdir())


def content(path):
    if path.suffix == ".safetensors":
        with tensorduct.open(path) as file:
            return plain(load_file(path)), file.metadata
    if path.name == "training_args.bin":
        return type(torch.load(path, weights_only=False))
    if path.suffix in (".pt", ".pth", ".bin"):
        return plain(torch.load(path, weights_only=False))
    text = path.read_text().replace(str(path.parents[1]), "")
    if path.name == "trainer_state.json":  # which has the evaluations' speeds
        state = json.loads(text)
        return state | {"log_history": [each.get("loss") for each in state["log_history"]]}
    return text


def plain(value):
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    return (value.dtype, value.tolist()) if hasattr(value, "tolist") else value


def contents(folder):
    """Without dcp's files, whose names differ."""
    paths = (each for each in folder.rglob("*") if each.is_file())
    kept = (each for each in paths if each.suffix != ".distcp" and each.name != ".metadata")
    return {str(each.relative_to(folder)): content(each) for each in kept}


def fail_once(patch, ending, error):
    """The first such file is written, and then its save fails. Returns each save's optimizer."""
    start, optimizers = overlap.start, []

    def failing(path, named, options, state, optimizer):
        future = start(path, named, options, state, optimizer)
        if path.endswith(ending):
            optimizers.append(optimizer)
            if len(optimizers) == 1:
                future.result()
                future = concurrent.futures.Future()
                future.set_exception(error)
        return future

    patch.setattr(overlap, "start", failing)
    return optimizers


class Patient(transformers.TrainerCallback):
    """Lets each save end within the next step, as it does in a large model's."""

    def on_step_begin(self, *_, **__):
        if pending := self.trainer._duct_run.pending:
            pending.outcome.exception()


def patient(trainer):
    callback = Patient()
    callback.trainer = trainer
    trainer.add_callback(callback)
    return trainer


def with_fsdp2(kind, state_dict_type):
    """accelerate chooses FSDP only for GPUs, but it runs on the CPU too."""
    import accelerate

    class Sharded(kind):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            state = self.accelerator.state
            for each in state, accelerate.PartialState():
                each.distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin(
                fsdp_version=2,
                state_dict_type=state_dict_type,
                auto_wrap_policy="transformer_based_wrap",
                cpu_ram_efficient_loading=False,
            )
            self.is_fsdp_enabled = True

    return Sharded


def compare_on_ranks(folder, stock, ours, model="llama"):
    expected = losses(trainer_of(stock, folder / "stock", model_of(model)))
    trainer = trainer_of(ours, folder / "ours", model_of(model))
    assert (losses(trainer), trainer._duct_warnings) == (expected, set())
    torch.distributed.barrier()
    assert contents(folder / "ours") == contents(folder / "stock")
    for kind, source in (stock, "ours"), (ours, "stock"), (ours, "ours"):
        if kind is stock and transformers.__version__.startswith("5.17"):
            continue  # it cannot resume on several CPUs
        resumed = trainer_of(kind, folder / "resumed", model_of(model), save_strategy="no")
        assert losses(resumed, folder / source / "checkpoint-2") == expected


def fail_on_one_rank(folder, rank):
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            fail_once(patch, "optimizer.pt", tensorduct.TensorChangedError("w changed"))
        patient(trainer_of(Trainer, folder / "changed")).train()
    assert names_in(folder / "changed") == ["checkpoint-3", "checkpoint-4", "checkpoint-6"]
    with pytest.MonkeyPatch.context() as patch:
        if rank == 0:
            fail_once(patch, "optimizer.pt", OSError("the disk is full"))
        trainer = patient(trainer_of(Trainer, folder / "failed"))
        with pytest.raises((OSError, tensorduct.Error), match="the disk is full"):
            trainer.train()
    assert (trainer.state.global_step, names_in(folder / "failed")) == (3, [])


def change_one_ranks_shard(folder, rank):
    class Changed:
        def __iter__(self):
            raise tensorduct.TensorChangedError("w changed")

    writer = tensorduct.dcp.FileSystemWriter
    stage, failures = writer.stage, [Changed()] * rank
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "stage", lambda *given: failures.pop() if failures else stage(*given))
        patient(trainer_of(with_fsdp2(Trainer, "SHARDED_STATE_DICT"), folder)).train()
    assert names_in(folder) == ["checkpoint-3", "checkpoint-4", "checkpoint-6"]


if __name__ == "__main__":
    root = Path(sys.argv[1])
    compare_on_ranks(root / "ddp", Stock, Trainer)
    fail_on_one_rank(root, int(os.environ["RANK"]))
    for layout in "SHARDED_STATE_DICT", "FULL_STATE_DICT":
        compare_on_ranks(root / layout, with_fsdp2(Stock, layout), with_fsdp2(Trainer, layout))
    change_one_ranks_shard(root / "shard", int(os.environ["RANK"]))
    sharded = (with_fsdp2(kind, "SHARDED_STATE_DICT") for kind in (Stock, Trainer))
    compare_on_ranks(root / "lora", *sharded, "lora")
    torch.distributed.destroy_process_group()
