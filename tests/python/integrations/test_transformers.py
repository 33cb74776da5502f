"""`from_pretrained` gives what the stock call gives."""

import json
import shutil
import weakref

import pytest
import safetensors.torch
import torch
from samples import described, need_gpu

import tensorduct
from tensorduct._offloading.tensor import OffloadedTensor


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def load(transformers, caplog):
    """Loads both ways, compares, and returns why the stock call was taken, if it was."""

    def compare(model_class, name, **options):
        options["output_loading_info"] = True
        loaded = []
        for call in (
            lambda: tensorduct.transformers.from_pretrained(model_class, name, **options),
            lambda: model_class.from_pretrained(name, **options),
        ):
            torch.manual_seed(0)
            loaded.append(facts_of(*call()))
        assert loaded[0] == loaded[1]
        lines = [each.getMessage() for each in caplog.records if each.name == "tensorduct"]
        assert len(lines) <= 1
        return "".join(lines)

    return compare


def facts_of(model, loading_info):
    tokens = torch.arange(12, device=model.device).view(2, 6)
    extra = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    parameters = dict(model.named_parameters())  # without the tied ones
    return {
        "class": (type(model), model.training, model.name_or_path, model.base_model.name_or_path),
        "state": described(model.state_dict() | dict(model.named_buffers())),
        "strides": [each.stride() for each in parameters.values()],
        "attributes": sorted(vars(model)),
        "parameters": [
            (name, type(each), each.device, each.requires_grad) for name, each in parameters.items()
        ],
        "config": (model.config.to_dict(), model.config._attn_implementation),
        "generation": model.can_generate() and model.generation_config.to_dict(),
        "loading": loading_info,
        "logits": described({"": model(tokens, **extra)[0]}),
    }


def check_under_a_budget(auto, name, budget, **options):
    """For a quantised model. Its layers' weights must still take no memory after it has run."""
    ours = tensorduct.transformers.from_pretrained(auto, name, budget=budget, **options)
    stock = auto.from_pretrained(name, **options)
    tokens = torch.arange(12, device=stock.device).view(2, 6)
    for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
        with mode():
            assert ours(tokens).logits.equal(stock(tokens).logits)
    state = ours.model.layers.state_dict()
    assert described({name: each.clone() for name, each in state.items()}) == described(
        stock.model.layers.state_dict()
    )
    weights = [each for name, each in state.items() if name.endswith(("proj.weight", "qweight"))]
    assert {type(each) for each in weights} == {OffloadedTensor}


SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}


@pytest.fixture
def llama(transformers, tmp_path):
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    )
    model.generation_config.update(do_sample=True, temperature=0.6)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    return tmp_path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AutoModelForCausalLM", {}),
        (
            "AutoModelForCausalLM",
            {"dtype": "bfloat16", "attn_implementation": "eager", "use_cache": False},
        ),
        ("LlamaForCausalLM", {"dtype": torch.float16, "use_cache": False}),
        ("AutoModelForSequenceClassification", {"num_labels": 3}),
        ("LlamaModel", {"device_map": "auto"}),
    ],
)
def test_a_sharded_model_with_tied_weights(transformers, load, llama, device, name, options):
    assert not load(getattr(transformers, name), llama, **{"device_map": device} | options)


def test_the_engine_reads_and_casts_each_tensor_once(transformers, llama, device):
    options = {"dtype": torch.bfloat16, "device_map": device}
    model = tensorduct.transformers.from_pretrained(transformers.LlamaForCausalLM, llama, **options)
    assert tensorduct.last_report().bytes == 4 * model.num_parameters()


def test_experts_that_are_joined_on_loading(transformers, load, tmp_path, device):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=3)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path / "inner", variant="v")
    options = {"device_map": device, "subfolder": "inner", "variant": "v", "dtype": "bfloat16"}
    assert not load(transformers.AutoModelForCausalLM, tmp_path, **options)


def test_modules_that_are_kept_in_float32(transformers, load, tmp_path, device):
    config = transformers.T5Config(vocab_size=64, d_model=16, d_ff=32, d_kv=4, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert not load(
        transformers.AutoModelForSeq2SeqLM, tmp_path, dtype="float16", device_map=device
    )


def test_an_old_folder_with_no_dtype_or_generation_config(transformers, load, llama):
    (llama / "generation_config.json").unlink()
    config = json.loads((llama / "config.json").read_text()) | {"num_beams": 3}
    del config["dtype"]
    (llama / "config.json").write_text(json.dumps(config))
    tensorduct.convert(llama, llama / "model.safetensors", dtype="float16")
    assert not load(transformers.AutoModelForCausalLM, llama)


def as_bin_shards(folder, change):
    state = change(tensorduct.load(folder))
    for each in folder.glob("model*"):
        each.unlink()
    places = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(state)}
    for file in set(places.values()):
        shard = {name: state[name] for name in state if places[name] == file}
        torch.save(shard, folder / file)
    index = {"metadata": {}, "weight_map": places}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def test_bin_shards_with_a_tied_a_strided_and_an_unexpected_entry(
    transformers, load, llama, device
):
    def change(state):
        name = "model.layers.0.mlp.up_proj.weight"
        state[name] = state[name].T.contiguous().T
        return state | {"lm_head.weight": state["model.embed_tokens.weight"], "step": 3}

    as_bin_shards(llama, change)
    for dtype in "float32", "bfloat16":
        assert not load(transformers.AutoModelForCausalLM, llama, dtype=dtype, device_map=device)
    assert tensorduct.last_report().bytes > 60_000


def test_bin_shards_that_stay_in_host_memory_are_mapped(transformers, load, llama):
    as_bin_shards(llama, dict)
    assert not load(transformers.AutoModelForCausalLM, llama)
    assert tensorduct.last_report().bytes == 0


def test_a_bin_file_that_transformers_refuses_is_refused(transformers, llama):
    as_bin_shards(llama, lambda state: state | {"path": llama})
    with pytest.raises(Exception, match="Weights only load failed"):
        tensorduct.transformers.from_pretrained(transformers.AutoModel, llama, dtype="float16")


def test_an_option_that_needs_the_stock_call(transformers, load, llama):
    line = load(transformers.AutoModelForCausalLM, llama, disable_mmap=True)
    assert line == f"{llama} is left to transformers: it is given disable_mmap"


def test_files_that_need_the_stock_call(transformers, load, llama):
    first, second, *_ = sorted(llama.glob("model-*"))
    repeated = {name: 2 * tensor for name, tensor in tensorduct.load(first).items()}
    safetensors.torch.save_file(tensorduct.load(second) | repeated, second)
    assert "repeat a name" in load(transformers.AutoModelForCausalLM, llama, dtype="float16")


def test_a_class_that_needs_the_stock_call(transformers, load, llama):
    class Mine(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, *args, **options):
            return super().from_pretrained(*args, **options, rms_norm_eps=0.5)

    assert "Mine has a from_pretrained of its own" in load(Mine, llama)


@pytest.mark.parametrize("options", [{"use_safetensors": False}, {"force_download": True}], ids=str)
def test_options_that_choose_the_files(transformers, load, llama, options):
    torch.save(tensorduct.load(llama, dtype="float16"), llama / "pytorch_model.bin")
    assert not load(transformers.AutoModelForCausalLM, llama, **options)


@pytest.mark.parametrize("is_named", [True, False], ids=["named", "auto"])
def test_reading_starts_before_the_model_is_built(
    transformers, llama, device, monkeypatch, is_named
):
    from tensorduct._loading import new_tensors

    if not is_named and (device == "cpu" or torch.cuda.device_count() > 1):
        pytest.skip('"auto" is known beforehand only with one GPU')
    events, start, build = [], new_tensors.start, transformers.LlamaModel.__init__
    monkeypatch.setattr(new_tensors, "start", lambda *a: events.append("read") or start(*a))
    monkeypatch.setattr(
        transformers.LlamaModel, "__init__", lambda *a: events.append("build") or build(*a)
    )
    options = {"dtype": "float16", "device_map": device if is_named else "auto"}
    model = tensorduct.transformers.from_pretrained(
        transformers.AutoModelForCausalLM, llama, **options
    )
    assert events == ["read", "build", "read"]
    weight = weakref.ref(model.lm_head.weight)
    del model
    assert weight() is None


def test_tensors_that_were_started_in_another_form(transformers, llama, device, monkeypatch):
    kept = ["input_layernorm", "mlp"]
    monkeypatch.setattr(transformers.LlamaForCausalLM, "_keep_in_fp32_modules", kept)
    options = {"dtype": "float16", "device_map": device}
    ours = tensorduct.transformers.from_pretrained(transformers.LlamaForCausalLM, llama, **options)
    stock = transformers.LlamaForCausalLM.from_pretrained(llama, **options)
    assert ours.model.layers[0].mlp.up_proj.weight.dtype == torch.float32
    assert described(ours.state_dict()) == described(stock.state_dict())


def test_fewer_layers_than_are_stored(transformers, load, llama, device):
    options = {"dtype": "bfloat16", "device_map": device, "num_hidden_layers": 1}
    assert not load(transformers.AutoModelForCausalLM, llama, **options)
    model = tensorduct.transformers.from_pretrained(transformers.LlamaForCausalLM, llama, **options)
    assert tensorduct.last_report().bytes == 4 * model.num_parameters()


def test_experts_are_read_only_a_little_ahead(transformers, load, tmp_path, device, monkeypatch):
    from tensorduct._transformers import batched_reads, weights

    config = transformers.MixtralConfig(**SIZES | {"num_hidden_layers": 6}, num_local_experts=12)
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    monkeypatch.setattr(weights, "DEFAULT_BUDGET", 40_000)
    monkeypatch.setattr(batched_reads, "_FIRST_BATCH_BYTES", 5_000)
    monkeypatch.setattr(batched_reads, "_MOST_BATCH_BYTES", 10_000)
    alive, most, start = weakref.WeakSet(), [], batched_reads.new_tensors.start

    def counting(catalog, specs, *rest):
        job = start(catalog, specs, *rest, tensors := {})
        alive.update(each.untyped_storage() for name, each in tensors.items() if "experts" in name)
        most.append(sum(each.nbytes() for each in alive))
        return job

    monkeypatch.setattr(batched_reads.new_tensors, "start", counting)
    assert not load(transformers.MixtralForCausalLM, tmp_path, dtype="bfloat16", device_map=device)
    one_layer = 12 * 3 * 32 * 48 * 2
    assert 40_000 < max(most) < one_layer + 55_000


def test_layers_that_are_offloaded_to_disk(transformers, llama, device):
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.layers.0"], device)
    places |= {"model.layers.1": "disk", "model.norm": "cpu", "model.rotary_emb": device}
    options = {"device_map": places, "dtype": "bfloat16", "offload_folder": llama / "offload"}
    auto, tokens = transformers.AutoModelForCausalLM, torch.arange(6, device=device)[None]
    ours = tensorduct.transformers.from_pretrained(auto, llama, **options)
    assert tensorduct.last_report().bytes
    assert ours(tokens).logits.equal(auto.from_pretrained(llama, **options)(tokens).logits)


def test_an_adapter_with_its_base(transformers, load, llama, device):
    peft = pytest.importorskip("peft")
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(llama / "lora")
    options = {"dtype": "bfloat16", "device_map": device}
    for model_class in transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM:
        assert not load(model_class, str(llama / "lora"), **options)
        assert tensorduct.last_report().bytes > 60_000


REMOTE_CODE = """
import transformers

class Config(transformers.LlamaConfig):
    model_type = "remote-llama"

class Model(transformers.LlamaForCausalLM):
    config_class = Config
"""


def test_remote_code_runs_only_if_it_is_trusted(transformers, llama, device, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(llama / "code"))
    monkeypatch.syspath_prepend(llama / "code")
    (llama / "remote.py").write_text(REMOTE_CODE)
    config = json.loads((llama / "config.json").read_text())
    config |= {"model_type": "remote-llama", "architectures": ["Model"]}
    config["auto_map"] = {"AutoConfig": "remote.Config", "AutoModelForCausalLM": "remote.Model"}
    (llama / "config.json").write_text(json.dumps(config))
    auto = transformers.AutoModelForCausalLM
    with pytest.raises(ValueError, match="trust_remote_code"):
        tensorduct.transformers.from_pretrained(auto, llama, trust_remote_code=False)
    options = {"trust_remote_code": True, "dtype": "bfloat16", "device_map": device}
    ours = tensorduct.transformers.from_pretrained(auto, llama, **options)
    assert tensorduct.last_report().bytes == 4 * ours.num_parameters()
    stock = auto.from_pretrained(llama, **options)
    assert type(ours).__name__ == type(stock).__name__ == "Model"
    assert described(ours.state_dict()) == described(stock.state_dict())


@pytest.mark.parametrize("stays_fp8", [False, True])
def test_fp8_weights_with_their_scales(transformers, llama, device, monkeypatch, caplog, stays_fp8):
    if stays_fp8:  # with no GPU, this check has transformers dequantise them
        quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
        monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)
    state = tensorduct.load(llama)
    for name in [name for name in state if "_proj" in name]:
        state[name] = (50 * state[name]).to(torch.float8_e4m3fn)
        state[name + "_scale_inv"] = torch.rand([size // 16 for size in state[name].shape]) / 50
    for each in llama.glob("model*"):
        each.unlink()
    tensorduct.save(state, llama / "model.safetensors")
    config = json.loads((llama / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    config["quantization_config"]["dequantize"] = not stays_fp8
    (llama / "config.json").write_text(json.dumps(config))
    auto, options = transformers.AutoModelForCausalLM, {"dtype": "float16", "device_map": device}
    ours = tensorduct.transformers.from_pretrained(auto, llama, **options)
    assert "is left to" not in caplog.text
    assert (ours.model.layers[0].mlp.up_proj.weight.itemsize == 1) == stays_fp8
    stock = auto.from_pretrained(llama, **options)
    assert described(ours.state_dict()) == described(stock.state_dict())
    if not stays_fp8:
        with pytest.raises(tensorduct.UnsupportedError, match="would dequantise all"):
            tensorduct.transformers.from_pretrained(auto, llama, budget="1MB", **options)
        return

    def linear(layer, x):  # in place of the kernels, which come from the hub
        scales = layer.weight_scale_inv.repeat_interleave(16, 0).repeat_interleave(16, 1)
        return x @ (layer.weight.float() * scales).to(x.dtype).t()

    kind = type(stock.model.layers[0].mlp.up_proj)
    monkeypatch.setattr(kind, "forward", linear)
    check_under_a_budget(auto, llama, "8KB", **options)
    monkeypatch.setattr(kind, "forward", lambda own, x: own.weight.data_ptr() and linear(own, x))
    with pytest.raises(tensorduct.UnsupportedError, match="is offloaded, and taking its address"):
        check_under_a_budget(auto, llama, "8KB", **options)


@pytest.mark.models
@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
    ids=["8", "4"],
)
def test_bitsandbytes_on_loading_and_from_its_files(transformers, load, tmp_path, device, settings):
    pytest.importorskip("bitsandbytes")
    auto, name = transformers.AutoModelForCausalLM, tmp_path / "whole"
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 256}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(name)
    options = {"dtype": "bfloat16", "device_map": device}
    quantising = options | {"quantization_config": transformers.BitsAndBytesConfig(**settings)}
    assert not load(auto, name, **quantising)
    auto.from_pretrained(name, **quantising).save_pretrained(tmp_path)
    assert not load(auto, tmp_path, **options)
    assert not load(auto, tmp_path, **options | {"dtype": "float32"})
    for folder, keywords, reason in (tmp_path, options, "bitsandbytes"), (name, quantising, "save"):
        with pytest.raises(tensorduct.UnsupportedError, match=f"cannot stay.*{reason}"):
            tensorduct.transformers.from_pretrained(auto, folder, budget="1MB", **keywords)


@pytest.mark.models
@pytest.mark.parametrize("scheme", ["W4A16", "W4A16_ASYM", "W8A8", "FP8_DYNAMIC"])
def test_the_files_of_compressed_tensors(transformers, load, tmp_path, device, scheme):
    library = pytest.importorskip("compressed_tensors")
    sizes = SIZES | {"hidden_size": 128, "intermediate_size": 256}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    config = library.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("weight_scale"):
            parameter.data.uniform_(0.005, 0.01)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    for dtype in "float32", "bfloat16":
        auto, options = transformers.AutoModelForCausalLM, {"dtype": dtype, "device_map": device}
        assert not load(auto, tmp_path, **options)
        check_under_a_budget(auto, tmp_path, "80KB", **options)


@pytest.mark.models
@pytest.mark.parametrize(
    "method", [{}, {"quant_method": "awq", "format": "gemm"}], ids=["gptq", "awq"]
)
def test_the_files_of_gptqmodel(transformers, load, tmp_path, monkeypatch, method):
    monkeypatch.setenv("GPTQMODEL_CPU_WORKERS", "2")  # its default fails on two CPUs
    monkeypatch.chdir(tmp_path)  # where it writes its logs
    library = pytest.importorskip("gptqmodel")
    whole, quantised = str(tmp_path / "whole"), str(tmp_path / "quantised")
    sizes = SIZES | {"vocab_size": 50257, "hidden_size": 128, "intermediate_size": 256}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).half().save_pretrained(whole)
    transformers.AutoTokenizer.from_pretrained("openai-community/gpt2").save_pretrained(whole)
    config = library.QuantizeConfig(group_size=32, device="cpu", offload_to_disk=False, **method)
    model = library.GPTQModel.load(whole, config)
    model.quantize([f"fox number {number} jumps over the lazy dog " * 8 for number in range(8)])
    model.save(quantised)
    path = tmp_path / "quantised" / "config.json"
    saved = json.loads(path.read_text())
    saved["quantization_config"]["backend"] = "torch_awq" if method else "torch"  # no compiling
    path.write_text(json.dumps(saved))
    auto, options = transformers.AutoModelForCausalLM, {"dtype": "float16", "device_map": "cpu"}
    assert not load(auto, quantised, **options)
    check_under_a_budget(auto, quantised, 50257 * 128 * 2 + 40_000, **options)


@pytest.mark.parametrize("kind", ["Llama", "Mixtral"])
def test_the_peak_of_gpu_memory_is_the_stock_calls(transformers, tmp_path, kind):
    need_gpu()
    sizes = SIZES | {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4}
    config = getattr(transformers, f"{kind}Config")(**sizes, tie_word_embeddings=True)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)

    def peak(call, *args):
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call(*args, tmp_path, dtype="bfloat16", device_map="cuda")
        return torch.cuda.max_memory_allocated() - before

    auto = transformers.AutoModelForCausalLM
    ours = peak(tensorduct.transformers.from_pretrained, auto)
    assert ours <= 1.05 * peak(auto.from_pretrained)  # torch rounds sizes up


def test_a_hub_name_at_a_revision(transformers, load, llama):
    """From the hub's cache, where the branch "other" has the model and "main" has none."""
    repository, commit = llama / "cache" / "models--some--llama", 40 * "a"
    shutil.copytree(
        llama, repository / "snapshots" / commit, ignore=shutil.ignore_patterns("cache")
    )
    (repository / "refs").mkdir()
    (repository / "refs" / "other").write_text(commit)
    options = {"cache_dir": llama / "cache", "revision": "other", "local_files_only": True}
    assert not load(transformers.AutoModelForCausalLM, "some/llama", **options)


def test_a_configuration_that_is_given(transformers, load, llama):
    config = transformers.AutoConfig.from_pretrained(llama, rms_norm_eps=0.5)
    assert not load(transformers.AutoModelForCausalLM, llama, config=config)


def test_a_model_of_several_parts(transformers, load, tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    config = transformers.Gemma3Config(
        text_config=SIZES | {"head_dim": 8}, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert not load(transformers.AutoModelForCausalLM, tmp_path, dtype="bfloat16")


def test_bad_input(transformers, llama):
    shard = next(llama.glob("model-*"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(tensorduct.FormatError, match=f"{shard.name}: .*truncated"):
        tensorduct.transformers.from_pretrained(transformers.AutoModel, llama)
    shard.unlink()
    with pytest.raises(OSError, match=shard.name):
        tensorduct.transformers.from_pretrained(transformers.AutoModel, llama)


@pytest.mark.models
@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16"}], ids=str)
def test_gpt2_from_the_hub_gives_the_same_logits(transformers, load, device, options):
    name = "openai-community/gpt2"
    assert not load(transformers.AutoModelForCausalLM, name, device_map=device, **options)


def test_a_converted_folder_gives_the_same_model(transformers, llama):
    auto, small, back = transformers.AutoModelForCausalLM, llama / "small", llama / "back"
    tensorduct.convert(llama, f"{small}/", dtype="bfloat16", compress=True)
    tensorduct.convert(small, f"{back}/")
    expected = auto.from_pretrained(llama, dtype=torch.bfloat16)
    for model in tensorduct.transformers.from_pretrained(auto, small), auto.from_pretrained(back):
        assert described(model.state_dict()) == described(expected.state_dict())
        assert model.generation_config.temperature == 0.6
    with pytest.raises(tensorduct.ArgumentError, match=r"disable_mmap.*cannot read model\.zarr"):
        tensorduct.transformers.from_pretrained(auto, small, disable_mmap=True)
