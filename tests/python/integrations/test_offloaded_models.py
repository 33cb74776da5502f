"""`budget=` of both `from_pretrained`s gives the resident model's outputs, bit for bit."""

import concurrent.futures
import sys
import threading

import pytest
import torch
import transformers
from samples import ROOT, need_gpu, run

import tensorduct
from tensorduct._offloading.tensor import OffloadedTensor
from tensorduct.transformers import from_pretrained

Causal = transformers.AutoModelForCausalLM
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 6}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def both(model_class, name, device, share=4, **options):
    stock = model_class.from_pretrained(name, device_map=device, **options)
    budget = sum(each.nbytes for each in stock.parameters()) // share
    return from_pretrained(model_class, name, device_map=device, budget=budget, **options), stock


def check_generation(ours, stock, **options):
    ids = torch.tensor([[5, 9, 33, 7]], device=stock.device)
    options |= {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    found, expected = (each.generate(input_ids=ids, **options) for each in (ours, stock))
    assert torch.stack(found.logits).equal(torch.stack(expected.logits))
    assert any(isinstance(each, OffloadedTensor) for each in ours.parameters())


@pytest.fixture
def llama(tmp_path):
    config = transformers.LlamaConfig(**SIZES, tie_word_embeddings=True)
    Causal.from_config(config).save_pretrained(tmp_path / "llama", max_shard_size="100KB")
    return tmp_path / "llama"


def test_generation_with_tied_weights_a_cast_and_compression(llama, device):
    ours, stock = both(Causal, llama, device, dtype=torch.bfloat16)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert (ours.device, ours.dtype) == (stock.device, stock.dtype)
    check_generation(ours, stock)
    small = llama.with_name("small")
    tensorduct.convert(llama, f"{small}/", compress=True)
    options = {"device_map": device, "dtype": torch.bfloat16, "budget": "32KB"}
    check_generation(from_pretrained(Causal, small, **options), stock)
    config = (llama / "config.json").read_text()
    with pytest.raises(tensorduct.UnsupportedError, match="is offloaded"):
        ours.save_pretrained(llama)
    assert (llama / "config.json").read_text() == config


def test_resizing_and_saving_work_if_the_weights_fit(llama, device):
    ours, stock = both(Causal, llama, device)
    with pytest.raises(tensorduct.UnsupportedError, match="resize_token_embeddings needs"):
        ours.resize_token_embeddings(1000)
    for model in ours, stock:
        torch.manual_seed(0)
        model.resize_token_embeddings(70, mean_resizing=False)
    check_generation(ours, stock)
    from_pretrained(Causal, llama, device_map=device, budget="1MB").save_pretrained(llama)
    check_generation(*both(Causal, llama, device))


def test_one_model_is_built_at_a_time(llama, monkeypatch):
    build, meeting, met = transformers.LlamaModel.__init__, threading.Barrier(2), []

    def waiting(*args):
        try:
            met.append(meeting.wait(0.3))
        except threading.BrokenBarrierError:
            build(*args)

    monkeypatch.setattr(transformers.LlamaModel, "__init__", waiting)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: from_pretrained(Causal, llama), range(2)))
    assert not met


@pytest.mark.models
def test_models_that_change_their_own_weights(tmp_path, device):
    ids = torch.tensor([[5, 9, 33]], device=device)
    rwkv = transformers.RwkvConfig(**SIZES, rescale_every=2)
    Causal.from_config(rwkv).save_pretrained(tmp_path / "rwkv")
    ours, stock = both(Causal, tmp_path / "rwkv", device, 2)
    assert ours(ids).logits.equal(stock(ids).logits)
    ours, stock = both(Causal, tmp_path / "rwkv", device, 6)
    with pytest.raises(tensorduct.UnsupportedError, match="rescale_every"):
        ours(ids)
    assert all(map(torch.equal, ours.parameters(), stock.parameters()))
    kind = transformers.SwitchTransformersForConditionalGeneration
    sizes = {"d_model": 32, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_experts": 2}
    kind(kind.config_class(vocab_size=64, **sizes)).save_pretrained(tmp_path / "switch")
    models = both(kind, tmp_path / "switch", device, dtype=torch.bfloat16)
    assert torch.equal(*(each(ids, decoder_input_ids=ids).logits for each in models))


@pytest.mark.models
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": [], "target_parameters": ["experts.down_proj"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_adapters_train_are_saved_and_are_loaded(tmp_path, device, options):
    peft = pytest.importorskip("peft")
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
    Causal.from_config(config).save_pretrained(tmp_path)
    ours, stock = both(Causal, tmp_path, device)
    torch.manual_seed(0)
    ours = peft.get_peft_model(ours, peft.LoraConfig(**options, init_lora_weights=False))
    ids = torch.tensor([[1, 2, 3]], device=device)
    ours(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD(ours.parameters(), 0.1).step()
    ours.save_pretrained(tmp_path / "adapter")
    stock = peft.PeftModel.from_pretrained(stock, tmp_path / "adapter")
    loaded = peft.PeftModel.from_pretrained(both(Causal, tmp_path, device)[0], tmp_path / "adapter")
    check_generation(ours.eval(), stock)
    check_generation(loaded, stock)


def test_fused_experts_stay_in_their_files(tmp_path, device):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4)
    Causal.from_config(config).save_pretrained(tmp_path)
    ours, stock = both(Causal, tmp_path, device)
    assert all(isinstance(each, OffloadedTensor) for each in ours.parameters() if each.dim() > 1)
    check_generation(ours, stock)


def test_a_bias_that_transformers_replaces_as_it_ties(tmp_path, device):
    kind = transformers.BertForMaskedLM
    saved = kind(transformers.BertConfig(**SIZES, max_position_embeddings=8))
    torch.nn.init.normal_(saved.cls.predictions.bias)
    saved.save_pretrained(tmp_path)
    ours, stock = both(kind, tmp_path, device)
    ids = torch.tensor([[5, 9, 33]], device=device)
    assert ours(ids).logits.equal(stock(ids).logits)


def test_pickled_weights(llama, device):
    stock = Causal.from_pretrained(llama)
    folder = llama.with_name("pickled")
    stock.config.save_pretrained(folder)
    torch.save(stock.state_dict(), folder / "pytorch_model.bin")
    check_generation(*both(Causal, folder, device))


@pytest.mark.parametrize("pinned", [0, "1GB"])
def test_peak_gpu_memory_is_the_budget_and_the_activations(tmp_path, pinned):
    need_gpu()
    config = transformers.LlamaConfig(**SIZES | {"hidden_size": 512, "intermediate_size": 2048})
    stock = Causal.from_config(config).cuda()
    stock.save_pretrained(tmp_path)
    stock.generate(torch.tensor([[5, 9]], device="cuda"), max_new_tokens=1)  # for its workspaces
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    options = {"device_map": "cuda", "budget": "24MB", "pinned": pinned}
    check_generation(from_pretrained(Causal, tmp_path, **options), stock)
    assert torch.cuda.max_memory_allocated() - before < 32 << 20


def test_what_cannot_keep_to_a_budget_is_refused(llama):
    for options, message in [
        ({"budget": 100}, "at least"),
        ({"pinned": "1MB"}, "there is no budget"),
        ({"budget": "1MB", "device_map": "auto"}, "one device"),
        ({"budget": "1MB", "disable_mmap": True}, "cannot stay in their files"),
    ]:
        with pytest.raises(tensorduct.Error, match=message):
            from_pretrained(Causal, llama, **options)
    assert type(from_pretrained(Causal, llama).lm_head.weight) is torch.nn.Parameter


@pytest.mark.models
def test_a_lora_adapter_runs_trains_and_is_merged(llama, device):
    peft = pytest.importorskip("peft")
    models = []
    for base in both(Causal, llama, device):
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        models.append(peft.get_peft_model(base, config))
        ids = torch.tensor([[1, 2, 3]], device=device)
        models[-1](input_ids=ids, labels=ids).loss.backward()
    ours, stock = models
    check_generation(ours, stock)
    pairs = zip(ours.parameters(), stock.parameters(), strict=True)
    assert all(one.grad.equal(other.grad) for one, other in pairs if other.requires_grad)
    stock.save_pretrained(llama.with_name("adapter"))
    check_generation(*both(Causal, llama.with_name("adapter"), device, 2))
    base = both(Causal, llama, device, 2)[0]
    ours = peft.PeftModel.from_pretrained(base, llama.with_name("adapter"))
    check_generation(ours.merge_and_unload(), stock.merge_and_unload())


@pytest.mark.models
@pytest.mark.parametrize(
    ("model_class", "name", "share"),
    [
        (Causal, "HuggingFaceTB/SmolLM2-135M-Instruct", 4),
        (Causal, "distilbert/distilgpt2", 2),
        (transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", 3),
    ],
)
def test_real_models(model_class, name, share, device):
    check_generation(*both(model_class, name, device, share))


@pytest.mark.models
def test_the_example_generates_text():
    assert "Paris" in run(sys.executable, ROOT / "examples/generate_under_budget.py").stdout


@pytest.mark.models
def test_a_pipelines_models_share_the_budget(tmp_path, device):
    import diffusers

    import tensorduct.diffusers

    small = {"block_out_channels": (16, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DConditionModel(
        **small,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=32,
        sample_size=8,
    )
    text = transformers.CLIPTextModel(transformers.CLIPTextConfig(**SIZES))
    vae = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    kind = diffusers.StableDiffusionPipeline
    kind(vae, text, None, unet, scheduler, None, None, None, False).save_pretrained(tmp_path)
    given = {"tokenizer": None, "device_map": device}
    stock = kind.from_pretrained(tmp_path, **given)
    ours = tensorduct.diffusers.from_pretrained(kind, tmp_path, **given, budget="200KB")

    def image(pipeline):
        words = pipeline.text_encoder(torch.tensor([[1, 2, 3]], device=device))[0]
        options = {"prompt_embeds": words, "negative_prompt_embeds": -words, "output_type": "pt"}
        return pipeline(**options, num_inference_steps=3, generator=torch.manual_seed(0)).images

    expected = image(stock)
    assert all(image(ours).equal(expected) for _ in range(2))
    models = ours.unet, ours.vae, ours.text_encoder
    matrices = [each for model in models for each in model.parameters() if each.dim() > 1]
    assert len({each.offloaded.fetch.func.__self__ for each in matrices}) == 1
    with pytest.raises(tensorduct.UnsupportedError, match="save_pretrained"):
        ours.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    alone = tensorduct.diffusers.from_pretrained(
        type(vae), tmp_path, subfolder="vae", device_map=device, budget="40KB"
    )
    latents = torch.randn(1, 4, 8, 8, device=device)
    assert alone.decode(latents).sample.equal(stock.vae.decode(latents).sample)
