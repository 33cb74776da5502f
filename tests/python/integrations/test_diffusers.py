"""`tensorduct.diffusers.from_pretrained` gives what the stock call gives."""

import gc
import json
import logging
import weakref
from functools import partial

import diffusers
import pytest
import safetensors.torch
import torch
import transformers
from diffusers.models import model_loading_utils
from samples import need_gpu

import tensorduct
from tensorduct._engine.report import latest
from tensorduct._frameworks.torch_adapter import Allocator
from tensorduct.diffusers import _weights, from_pretrained

Vae = diffusers.AutoencoderKL
WEIGHTS = "diffusion_pytorch_model.safetensors"


def small_vae():
    return Vae(block_out_channels=(8,), norm_num_groups=4)


@pytest.fixture
def folder(tmp_path):
    small_vae().save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture(autouse=True)
def notes(caplog):
    """The lines that a user sees."""
    latest.job = None
    return lambda: [
        each.getMessage()
        for each in caplog.records
        if each.name == "tensorduct" and each.levelno >= logging.WARNING
    ]


def facts_of(model):
    tensors = dict(model.named_parameters()) | dict(model.named_buffers())
    config = model.config.to_dict() if hasattr(model.config, "to_dict") else dict(model.config)
    config["_use_default_values"] = sorted(config.get("_use_default_values", ()))
    described = {
        name: (type(each), each.dtype, each.device, each.shape, each.stride(), each.requires_grad)
        for name, each in tensors.items()
    }
    values = {
        name: each.detach().flatten().view(torch.uint8).cpu().numpy().tobytes()
        for name, each in tensors.items()
        if not each.is_meta
    }
    modes = [each.training for each in model.modules()]
    return type(model), config, described, values, modes, sorted(vars(model))


def compare(cls, name, **keywords):
    torch.manual_seed(0)
    ours, after = from_pretrained(cls, name, **keywords), torch.rand(())
    torch.manual_seed(0)
    stock = cls.from_pretrained(name, **keywords)
    assert torch.rand(()) == after
    assert type(ours) is type(stock)
    if isinstance(stock, torch.nn.Module):
        assert facts_of(ours) == facts_of(stock)
    return ours, stock


def rewrite(folder, change):
    tensors = safetensors.torch.load_file(folder / WEIGHTS)
    tensorduct.save(change(tensors), folder / WEIGHTS, durable=False)


@pytest.mark.parametrize(
    "saving",
    [{}, {"max_shard_size": "8KB", "variant": "fp16"}, {"safe_serialization": False}],
    ids=["one file", "shards of a variant", "pickle"],
)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_model_is_the_stock_one(tmp_path, device, notes, saving, dtype):
    saved = small_vae().half()
    saved.save_pretrained(tmp_path / "vae", **saving)
    where = {"subfolder": "vae", "variant": saving.get("variant")}
    compare(Vae, tmp_path, **where, torch_dtype=dtype, device_map=device, scaling_factor=2.0)
    assert tensorduct.last_report().bytes >= sum(each.nbytes for each in saved.parameters())
    assert notes() == []


def test_what_needs_no_copy_is_mapped_unless_that_is_disabled(folder):
    compare(Vae, folder)
    assert tensorduct.last_report() is None
    compare(Vae, folder, disable_mmap=True)
    assert tensorduct.last_report().bytes


def test_reading_starts_while_the_model_is_built(folder, monkeypatch):
    steps, start = [], _weights.new_tensors.start

    class Observed(Vae):
        @classmethod
        def from_config(cls, *arguments, **keywords):
            model = super().from_config(*arguments, **keywords)
            steps.append("built")
            return model

    monkeypatch.setattr(_weights.new_tensors, "start", lambda *a: steps.append("read") or start(*a))
    from_pretrained(Observed, folder, torch_dtype=torch.float16)
    assert steps[0] == "read"
    assert steps[-2:] == ["built", "read"]
    assert not torch.nn.modules.module._global_parameter_registration_hooks


def add_unused(tensors):
    """Far more than the model, before and after its own tensors."""
    return {f"{at}.{n}": torch.ones(999) for at in "az" for n in range(99)} | tensors


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_wrong_guesses_take_no_more_memory_than_the_model(folder, device, monkeypatch, dtype):
    class Mixed(Vae):
        _keep_in_fp32_modules = ["to_q", "conv_out"]  # noqa: RUF012

    def counted(allocator, shape, dtype, nbytes):
        tensor, address = empty(allocator, shape, dtype, nbytes)
        live[weakref.ref(tensor.untyped_storage(), live.pop)] = nbytes
        totals.append(sum(live.values()))
        return tensor, address

    live, totals, empty = {}, [], Allocator.empty
    monkeypatch.setattr(Allocator, "empty", counted)
    rewrite(folder, lambda old: add_unused({k.replace("to_q", "query"): old[k] for k in old}))
    ours, _ = compare(Mixed, folder, torch_dtype=dtype, device_map=device, disable_mmap=True)
    assert len(totals) > len(ours.state_dict())
    assert max(totals) == sum(each.nbytes for each in ours.parameters())


def test_a_diffusers_that_copies_the_tensors_gets_their_values(folder, monkeypatch):
    """The first pass sees tensors that are not filled yet."""
    assign, wait, waits = model_loading_utils.set_module_tensor_to_device, _weights.Weights.wait, []

    def copying(*arguments, value, **keywords):
        assign(*arguments, value=value.clone() if waits else torch.zeros_like(value), **keywords)

    monkeypatch.setattr(_weights.Weights, "wait", lambda self: waits.append(wait(self)))
    monkeypatch.setattr(model_loading_utils, "set_module_tensor_to_device", copying)
    compare(Vae, folder, torch_dtype=torch.float16)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float8_e4m3fn])
def test_old_names_unused_tensors_and_other_dtypes(folder, device, dtype):
    class Mixed(Vae):
        _keep_in_fp32_modules = ["to_q", "conv_out"]  # noqa: RUF012

        @classmethod
        def from_config(cls, *arguments, **keywords):
            model = super().from_config(*arguments, **keywords)
            model.quant_conv.double()
            model.register_buffer("steps", torch.zeros(3, dtype=torch.int32))
            return model

    def change(tensors):
        old = {name.replace("to_q", "query"): each.bfloat16() for name, each in tensors.items()}
        return old | {"unused": torch.ones(9), "steps": torch.arange(3)}

    rewrite(folder, change)
    compare(Mixed, folder, torch_dtype=dtype, device_map=device)


def test_loading_info_and_mismatched_sizes(folder):
    rewrite(
        folder, lambda tensors: tensors | {"x": torch.ones(1), "quant_conv.bias": torch.ones(1)}
    )
    with pytest.raises(ValueError, match=r"quant_conv\.bias expected shape"):
        from_pretrained(Vae, folder, torch_dtype=torch.float16)
    keywords = {"ignore_mismatched_sizes": True, "output_loading_info": True}
    ours, stock = compare(Vae, folder, torch_dtype=torch.float16, **keywords)
    assert (ours[1], facts_of(ours[0])) == (stock[1], facts_of(stock[0]))
    assert ours[1]["unexpected_keys"] == ["x"]


@pytest.mark.models
def test_a_device_map_with_the_disk(folder, device):
    places = {"encoder": "disk", "decoder": device, "quant_conv": "cpu", "post_quant_conv": "cpu"}
    keywords = {"offload_folder": folder / "disk", "torch_dtype": torch.float64}
    ours = from_pretrained(Vae, folder, device_map=places, **keywords)
    image = torch.rand(1, 3, 8, 8, dtype=torch.float64)
    found = ours(image).sample
    assert found.equal(Vae.from_pretrained(folder, device_map=places, **keywords)(image).sample)


def test_auto_and_legacy_classes(folder, notes):
    compare(diffusers.AutoModel, str(folder), torch_dtype=torch.float16)
    assert tensorduct.last_report().bytes
    legacy = diffusers.Transformer2DModel
    sizes = {"num_attention_heads": 1, "attention_head_dim": 8, "in_channels": 4}
    newer = {"norm_type": "ada_norm_zero", "patch_size": 2, "sample_size": 4}
    for options in {"norm_num_groups": 2}, newer | {"num_embeds_ada_norm": 4}:
        legacy(**sizes, **options).save_pretrained(folder)
        latest.job = None
        ours, _ = compare(legacy, folder, torch_dtype=torch.float16)
        assert tensorduct.last_report().bytes
    assert type(ours) is diffusers.DiTTransformer2DModel
    assert notes() == []


def test_a_compressed_folder(folder, device):
    tensorduct.convert(folder, f"{folder}/small/", compress=True)
    ours = from_pretrained(Vae, folder, subfolder="small", device_map=device)
    assert facts_of(ours) == facts_of(Vae.from_pretrained(folder, device_map=device))
    with pytest.raises(tensorduct.ArgumentError, match=r"cannot read model\.zarr"):
        from_pretrained(Vae, folder / "small", low_cpu_mem_usage=False)


def test_handing_over_takes_one_line(folder, notes, caplog):
    class Own(Vae):
        @classmethod
        def from_pretrained(cls, *arguments, **keywords):
            return super().from_pretrained(*arguments, **keywords)

    for cls, keywords, reason in [
        (Vae, {"low_cpu_mem_usage": False}, "low_cpu_mem_usage is off"),
        (Own, {}, "Own has a from_pretrained of its own"),
    ]:
        caplog.clear()
        compare(cls, folder, **keywords)
        (line,) = notes()
        assert f"is left to diffusers: {reason}" in line


def test_a_quantised_model_is_handed_over(folder, notes, monkeypatch):
    """With a quantiser that needs no other package, and marks what passes through it."""

    class Doubling(diffusers.DiffusersQuantizer):
        is_serializable = is_trainable = True

        def _process_model_before_weight_loading(self, model, **_): ...

        def _process_model_after_weight_loading(self, model, **_): ...

        def maybe_update_state_dict(self, state):
            return {name: 2 * each for name, each in state.items()}

    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setitem(
        diffusers.quantizers.auto.AUTO_QUANTIZER_MAPPING, "bitsandbytes_8bit", Doubling
    )
    ours, stock = (load(folder) for load in (partial(from_pretrained, Vae), Vae.from_pretrained))
    torch.testing.assert_close(ours.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert notes() == [f"{folder}/ is left to diffusers: it is quantised"]


def test_errors_are_the_stock_ones(folder, notes):
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(OSError, match="git-lfs"):
        from_pretrained(Vae, folder, torch_dtype=torch.float16)
    assert len(notes()) == 1
    with pytest.raises(OSError, match=r"no file named diffusion_pytorch_model\.fp16"):
        from_pretrained(Vae, folder, variant="fp16")
    assert torch.get_default_dtype() is torch.float32


def test_running_out_of_memory_leaves_the_default_dtype(folder, monkeypatch):
    def refuse(*_):
        raise RuntimeError("out of memory")

    monkeypatch.setattr("tensorduct._frameworks.torch_adapter.Allocator.empty", refuse)
    with pytest.raises(tensorduct.OutOfMemoryError):
        from_pretrained(Vae, folder, torch_dtype=torch.float16)
    assert torch.get_default_dtype() is torch.float32


@pytest.mark.parametrize("dtype", [None, torch.float16])
def test_peak_gpu_memory_is_no_more_than_the_stock_calls(folder, dtype):
    need_gpu()
    rewrite(folder, add_unused)

    def peak_of(load, *arguments):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        load(*arguments, device_map="cuda", torch_dtype=dtype)
        return torch.cuda.max_memory_allocated() - before

    assert peak_of(from_pretrained, Vae, folder) <= peak_of(Vae.from_pretrained, folder)


def small_unet(**options):
    kind = diffusers.UNet2DConditionModel if options else diffusers.UNet2DModel
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {"sample_size": 8, "block_out_channels": [8], "layers_per_block": 1}
    return kind(**blocks, **sizes, norm_num_groups=4, **options)


def compare_pipelines(cls, name, **keywords):
    ours, stock = compare(cls, name, **keywords)
    assert (ours.config, ours.hf_device_map) == (stock.config, stock.hf_device_map)
    for key, component in stock.components.items():
        assert type(ours.components[key]) is type(component)
        if isinstance(component, torch.nn.Module):
            assert facts_of(ours.components[key]) == facts_of(component), key
    return ours, stock


def test_a_pipeline_is_the_stock_one(tmp_path, device, notes):
    saved = diffusers.DDPMPipeline(small_unet().half(), diffusers.DDPMScheduler())
    saved.save_pretrained(tmp_path, variant="fp16")
    compare_pipelines(diffusers.DiffusionPipeline, tmp_path, variant="fp16", device_map=device)
    assert tensorduct.last_report().bytes
    assert notes() == []


@pytest.mark.models
def test_a_real_pipeline_gives_the_stock_image(device, notes):
    name, keywords = "google/ddpm-cifar10-32", {"device_map": device, "disable_mmap": True}
    diffusers.DiffusionPipeline.download(name)  # a first call records its folder as another type
    compare(diffusers.UNet2DModel, name, torch_dtype=torch.bfloat16, device_map=device)
    both = compare_pipelines(diffusers.DiffusionPipeline, name, **keywords)
    assert tensorduct.last_report().bytes > 100e6
    ours, stock = (
        each(num_inference_steps=2, generator=torch.manual_seed(0), output_type="np")
        for each in both
    )
    assert (ours.images == stock.images).all()
    assert notes() == []


@pytest.mark.models
@pytest.mark.parametrize("kind", ["DiffusionPipeline", "AutoPipelineForImage2Image"])
def test_a_pipeline_with_a_text_encoder(tmp_path, device, notes, kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(num_hidden_layers=1, **sizes))
    tokenizer = transformers.CLIPTokenizer(model_max_length=8)
    unet = small_unet(cross_attention_dim=8)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = small_vae(), encoder, tokenizer, unet, scheduler, None, None
    diffusers.StableDiffusionPipeline(*parts, requires_safety_checker=False).save_pretrained(
        tmp_path
    )
    assert (
        json.loads((tmp_path / "model_index.json").read_text())["text_encoder"][0] == "transformers"
    )
    dtypes = {"default": torch.bfloat16, "vae": torch.float64}
    cls = getattr(diffusers, kind)
    compare_pipelines(cls, tmp_path, torch_dtype=dtypes, device_map=device)
    latest.job = None
    ours = from_pretrained(cls, tmp_path, torch_dtype=dtypes, vae=parts[0], unet=unet)
    assert ours.unet is unet
    assert tensorduct.last_report().bytes >= sum(
        each.nbytes for each in ours.text_encoder.parameters()
    )
    assert notes() == []
