"""`budget=` of both `from_pretrained`s gives the resident model's outputs, bit for bit."""

import sys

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
    with pytest.raises(tensorduct.UnsupportedError, match="is offloaded"):
        ours.save_pretrained(llama.with_name("saved"))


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
def test_a_lora_adapter_runs_and_trains_but_is_not_merged(llama, device):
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
    with pytest.raises(tensorduct.UnsupportedError, match="is offloaded"):
        ours.merge_and_unload()
    stock.save_pretrained(llama.with_name("adapter"))
    check_generation(*both(Causal, llama.with_name("adapter"), device, 2))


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
    alone = tensorduct.diffusers.from_pretrained(
        type(vae), tmp_path, subfolder="vae", device_map=device, budget="40KB"
    )
    latents = torch.randn(1, 4, 8, 8, device=device)
    assert alone.decode(latents).sample.equal(stock.vae.decode(latents).sample)
