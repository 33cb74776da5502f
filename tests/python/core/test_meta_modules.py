"""`load_into(device=...)`, which gives a module's meta tensors their memory."""

import pytest
import torch
from torch import nn

import tensorduct


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4)
        self.norm = nn.BatchNorm1d(4)
        self.rnn = nn.GRU(4, 4)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.head.bias.requires_grad_(False)
        self.register_buffer("row", self.embed.weight.detach()[2], persistent=False)
        self.register_buffer("none", torch.ones(0))

    def forward(self, tokens):
        return self.head(self.rnn(self.norm(self.embed(tokens)))[0] + self.row)


def on_meta(make, *arguments):
    with torch.device("meta"):
        return make(*arguments)


def stored(tmp_path, module, *left_out):
    state = {name: each for name, each in module.state_dict().items() if name not in left_out}
    tensorduct.save(state, tmp_path / "m.safetensors", durable=False)
    return tmp_path / "m.safetensors"


def meta_names(module):
    tensors = [*module.named_parameters(remove_duplicate=False), *module.named_buffers()]
    return [name for name, each in tensors if each.is_meta]


def in_background(*arguments, **keywords):
    return tensorduct.load_into_async(*arguments, **keywords).result()


@pytest.mark.parametrize("load", [tensorduct.load_into, in_background])
@pytest.mark.parametrize("left_out", ["", "embed.weight", "head.weight"])
def test_a_meta_model_computes_as_the_saved_one(tmp_path, device, load, left_out):
    saved, model = Tied().to(device), on_meta(Tied)
    model.embed.weight.note = "kept"
    assert load(stored(tmp_path, saved, left_out), model, device=device) == ([], [])
    assert model.head.weight is model.embed.weight
    assert model.row.data_ptr() == model.embed.weight[2].data_ptr()
    assert (type(model.head.weight), model.head.weight.note) == (nn.Parameter, "kept")
    assert (model.head.weight.requires_grad, model.head.bias.requires_grad) == (True, False)
    tokens = torch.arange(7, device=device)
    torch.testing.assert_close(model(tokens), saved(tokens))
    model(tokens).sum().backward()
    assert model.embed.weight.grad is not None


def test_weights_tied_under_accelerate_become_one_parameter(tmp_path):
    import accelerate

    with accelerate.init_empty_weights(include_buffers=False):
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        model[1].weight = model[0].weight
    saved = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    tensorduct.load_into(stored(tmp_path, saved, "1.weight"), model, device="cpu")
    assert model[1].weight is model[0].weight
    assert model[1].weight.equal(saved[0].weight)


def test_dtypes_strides_and_existing_memory_are_kept(tmp_path, device):
    saved, model = nn.Conv2d(3, 4, 2), on_meta(nn.Conv2d, 3, 4, 2)
    model.to(torch.bfloat16, memory_format=torch.channels_last)
    bias = model.bias = nn.Parameter(torch.zeros(4))
    tensorduct.load_into(stored(tmp_path, saved), model, device={"weight": device})
    assert model.weight.is_contiguous(memory_format=torch.channels_last)
    assert model.weight.device.type == device
    assert model.weight.cpu().equal(saved.weight.bfloat16())
    assert model.bias is bias
    assert bias.equal(saved.bias)


def test_what_stays_empty_is_named(tmp_path, device):
    def make():
        module = nn.Linear(2, 2)
        module.register_buffer("frequencies", torch.ones(2), persistent=False)
        module.mask = torch.ones(2)
        return module

    saved, model = make(), on_meta(make)
    with pytest.raises(tensorduct.ArgumentError, match=r"meta device \('frequencies', 'mask'\)"):
        tensorduct.load_into(stored(tmp_path, saved), model, device=device)
    assert model.weight.is_meta
    outcome = tensorduct.load_into(stored(tmp_path, saved, "bias"), model, False, device=device)
    assert outcome == (["bias", "frequencies", "mask"], [])
    assert meta_names(model) == ["bias", "frequencies"]
    assert model.weight.cpu().equal(saved.weight)


def test_an_unfilled_part_of_a_shared_storage_stays_on_meta(tmp_path):
    def make():
        return nn.ParameterDict(dict(zip("qk", torch.rand(2, 3), strict=True)))

    saved, model = make(), on_meta(make)
    assert tensorduct.load_into(stored(tmp_path, saved, "k"), model, False, device="cpu")[0] == [
        "k"
    ]
    assert meta_names(model) == ["k"]
    assert model["q"].equal(saved["q"])


def test_loading_code_fills_what_is_stored_under_an_old_name(tmp_path, device):
    def adapt(module, state, prefix, *_):
        state["bias"] = state.pop("beta")

    saved, model = nn.BatchNorm1d(3), on_meta(nn.BatchNorm1d, 3)
    nn.init.normal_(saved.bias)
    model.register_load_state_dict_pre_hook(adapt)
    path = stored(tmp_path, saved, "num_batches_tracked")
    assert tensorduct.load_into(path, model, rename={"bias": "beta"}, device=device) == ([], [])
    torch.testing.assert_close(model.cpu().state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_what_loading_code_does_not_fill_stays_on_meta(tmp_path):
    path, model = stored(tmp_path, nn.BatchNorm1d(3), "bias"), on_meta(nn.BatchNorm1d, 3)
    with pytest.raises(tensorduct.ArgumentError, match=r"1 missing \('bias'\)"):
        tensorduct.load_into(path, model, device="cpu")
    assert len(meta_names(model)) == 5
    assert tensorduct.load_into(path, model, False, device="cpu") == (["bias"], [])
    assert meta_names(model) == ["bias"]


@pytest.mark.parametrize("load", [tensorduct.load_into, in_background])
def test_a_failed_load_leaves_the_model_on_meta(tmp_path, load):
    saved, model = nn.Linear(64, 64), on_meta(nn.Linear, 64, 64)
    torch.save(saved.state_dict(), path := tmp_path / "m.pt")
    data = bytearray(path.read_bytes())
    data[data.index(saved.weight.detach().numpy().tobytes())] ^= 1
    path.write_bytes(data)
    before = list(model.parameters())
    with pytest.raises(tensorduct.Error, match="CRC"):
        load(path, model, device="cpu")
    assert list(map(id, model.parameters())) == list(map(id, before))


def test_refusals(tmp_path):
    path, model = stored(tmp_path, nn.Linear(2, 2)), on_meta(nn.Linear, 2, 2)
    for target, device, message in [
        (model, None, "pass a module and device="),
        (model, "meta", "not to 'meta'"),
        (model.state_dict(), "cpu", "meta tensors of a torch module"),
        (on_meta(nn.Linear, 2, 3), "cpu", r"destination is float32 \[3"),
        (nn.LazyLinear(2, device="meta"), "cpu", "'weight' is a UninitializedParameter"),
    ]:
        with pytest.raises(tensorduct.Error, match=message):
            tensorduct.load_into(path, target, device=device)


def test_a_group_shares_the_reading(tmp_path):
    saved, model = Tied(), on_meta(Tied)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        group = torch.distributed.group.WORLD
        tensorduct.load_into(stored(tmp_path, saved), model, device="cpu", group=group)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.models
def test_a_real_model_gives_the_stock_logits(device):
    import huggingface_hub
    import transformers

    name, auto = "HuggingFaceTB/SmolLM2-135M-Instruct", transformers.AutoModelForCausalLM
    stock = auto.from_pretrained(name).to(device)
    path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    model = on_meta(auto.from_config, stock.config).eval()
    missing, _ = tensorduct.load_into(path, model, strict=False, device=device)
    assert missing == meta_names(model)
    assert "model.rotary_emb.inv_freq" in missing
    model.model.rotary_emb = type(stock.model.rotary_emb)(stock.config).to(device)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokens = torch.arange(8, device=device)[None]
    assert model(tokens).logits.equal(stock(tokens).logits)


def test_what_refers_to_a_meta_tensor_gets_its_values(tmp_path, device):
    def make():
        layer = torch.nn.Linear(4, 4)
        weight = layer.weight
        layer.register_buffer("table", torch.rand(4))
        layer.held = {"views": [*weight.data.chunk(2), layer.table[1:]], "get": lambda: weight}
        return layer

    stored, path = make().to(device), tmp_path / "layer.safetensors"
    tensorduct.save(stored, path, durable=False)
    with torch.device("meta"):
        model, other = make(), make()
    optimizer = torch.optim.SGD(model.parameters())
    tensorduct.load_into(path, model, device=device)
    assert model.held["get"]() is model.weight is optimizer.param_groups[0]["params"][0]
    assert model.held["views"][1].equal(stored.weight[2:])
    assert model.held["views"][2].equal(stored.table[1:])
    for empty in torch.eye(2, device="meta"), other.weight * 2, other.weight.t():
        other.constants = [empty]
        with pytest.raises(tensorduct.ArgumentError, match=r"meta device \('constants'"):
            tensorduct.load_into(path, other, device=device)
