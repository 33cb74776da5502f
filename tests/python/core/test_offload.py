"""An offloaded model gives the resident model's bits, or refuses."""

import concurrent.futures
import copy
import functools
import gc
import io
import os
import pickle
import random
import re
import types
import weakref

import numpy as np
import pytest
import torch
from samples import need_gpu
from torch import nn

import tensorduct
from tensorduct._offloading import install, pinned, plan, weight

WIDTH = 64
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)
BUDGET = 6 * LAYER_BYTES


class Net(nn.Module):
    """Has tied weights, a weight that only the parent uses, and a view that is used much later."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(24))
        self.table = nn.Embedding(WIDTH, WIDTH)
        self.head.weight = self.table.weight
        self.uncalled = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("scale", torch.rand(WIDTH))

    def forward(self, ids, order=range(24)):
        early = self.layers[0].weight.t()[:, 3]
        x = self.table(ids).transpose(0, 1)
        for index in order:
            x = x + self.layers[index](x).tanh()
        return self.head(x @ self.uncalled.weight * self.scale + early)


def normalise(layer):
    mean, variance = layer.weight.data[0], layer.weight.data[1]
    nn.functional.batch_norm(torch.eye(WIDTH, device=mean.device), mean, variance, training=True)


WRITES = [
    lambda layer: layer.weight.mul_(2),
    lambda layer: layer.weight.data.add_(1),
    lambda layer: layer.weight.reshape(-1)[:3].zero_(),
    lambda layer: layer.weight.chunk(2)[1].zero_(),
    lambda layer: layer.weight.unsafe_chunk(2)[1].zero_(),
    lambda layer: layer.weight.unsafe_split(2)[1].zero_(),
    lambda layer: torch.ops.aten._unsafe_view(layer.weight, [-1]).zero_(),
    lambda layer: nn.functional.dropout(layer.weight, training=False).zero_(),
    lambda layer: torch.add(layer.weight, 1, out=layer.weight),
    lambda layer: torch.empty(0, device=layer.weight.device).set_(layer.weight).zero_(),
    lambda layer: torch.from_dlpack(layer.weight.detach()).zero_(),
    lambda layer: setattr(layer.weight, "data", layer.weight * 2),
    lambda layer: layer.double().float(),
    normalise,
]


def pair_of(make, folder, device, budget=BUDGET, name="model.safetensors", pin=0, **saving):
    resident = make().eval()
    state = {key: each.clone() for key, each in resident.state_dict().items()}
    tensorduct.save(state, folder / name, durable=False, **saving)
    with torch.device("meta"):
        model = make().eval()
    return resident.to(device), tensorduct.offload(model, folder / name, device, budget, pinned=pin)


@pytest.fixture
def nets(tmp_path, device):
    return *pair_of(Net, tmp_path, device), torch.randint(WIDTH, (3, 5), device=device)


@pytest.fixture
def reads(monkeypatch):
    """The bytes of each load, and the most that were in memory at once."""
    allocate, live = weight.allocate, {}

    class Reads(list):
        peak = 0

    def counted(catalog, allocator, spec):
        tensor, address = allocate(catalog, allocator, spec)
        live[weakref.ref(tensor.untyped_storage(), live.pop)] = spec.nbytes
        found.append(spec)
        found.peak = max(found.peak, sum(live.values()))
        return tensor, address

    found = Reads()
    monkeypatch.setattr(weight, "allocate", counted)
    return found


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_outputs_are_equal_within_the_budget(reads, nets, mode):
    resident, model, ids = nets
    with mode():
        outputs = [model(ids) for _ in range(3)]
        assert all(each.equal(resident(ids)) for each in outputs)
    assert type(outputs[0]) is torch.Tensor
    assert model.head.weight is model.table.weight
    assert BUDGET / 2 < reads.peak <= BUDGET


@pytest.mark.parametrize(("name", "saving"), [("m.pt", {}), ("m.zarr", {"compress": True})])
def test_other_formats(tmp_path, device, name, saving):
    resident, model = pair_of(Net, tmp_path, device, name=name, **saving)
    ids = torch.randint(WIDTH, (3, 5), device=device)
    assert all(model(ids).equal(resident(ids)) for _ in range(2))


def test_it_learns_the_order_and_reads_into_the_next_pass(tmp_path, reads):
    model = pair_of(Net, tmp_path, "cpu", 16 * LAYER_BYTES)[1]
    ids, order = torch.zeros(1, 1, dtype=torch.long), range(23, -1, -1)
    for _ in range(3):
        reads.clear()
        model(ids, order)
    names = [each.name for each in reads]
    assert len(names) == len(set(names)) <= 26 - 6
    layers = [int(name.split(".")[1]) for name in names if name.startswith("layers")]
    turn = layers.index(max(layers))  # from here on, the reads are for the next pass
    assert turn > 0
    assert layers[turn:] + layers[:turn] == sorted(layers, reverse=True)


def test_a_model_that_fits_is_read_once(tmp_path, reads):
    model = pair_of(Net, tmp_path, "cpu", "1MB")[1]
    for _ in range(3):
        model(torch.zeros(1, 1, dtype=torch.long))
    assert len(reads) == len(list(model.parameters())) + 1


def test_a_changing_order_and_failed_passes(reads, nets):
    resident, model, ids = nets
    draw = random.Random(0)
    for _ in range(8):
        order = draw.choices(range(24), k=draw.randrange(30))
        with pytest.raises(IndexError):
            model(ids, [*order[:5], 99])
        for _ in range(draw.randrange(1, 4)):
            assert model(ids, order).equal(resident(ids, order))
    assert reads.peak <= BUDGET


def test_an_interrupted_wait_keeps_nothing(nets, monkeypatch):
    resident, model, ids = nets

    def interrupt(job, seconds):
        if seconds:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("tensorduct._engine.job.Job.poll", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(ids)
    assert model(ids).equal(resident(ids))


def test_threads(nets):
    resident, model, ids = nets
    orders = [random.Random(seed).sample(range(24), 24) for seed in range(8)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda order: model(ids, order), orders))
    assert all(each.equal(resident(ids, at)) for each, at in zip(outputs, orders, strict=True))


def test_a_backward_pass_is_right_and_a_step_is_refused(reads, nets):
    resident, model, ids = nets
    for each in resident, model:
        each(ids).square().sum().backward()
    for ours, theirs in zip(model.parameters(), resident.parameters(), strict=True):
        assert ours.grad is theirs.grad is None or ours.grad.equal(theirs.grad)
    assert reads.peak <= BUDGET
    with pytest.raises(tensorduct.UnsupportedError, match="is offloaded"):
        torch.optim.SGD(list(model.parameters())[::-1], 0.1, foreach=False).step()
    assert model(ids).equal(resident(ids))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_changes_that_the_budget_cannot_hold_are_refused(tmp_path, device, mode):
    resident, model = pair_of(Net, tmp_path, device, LAYER_BYTES + 4 * WIDTH)
    own, ids = model.layers[1].weight, torch.randint(WIDTH, (3, 5), device=device)
    changes = [
        *(functools.partial(each, model.layers[1]) for each in WRITES),
        lambda: setattr(own, "data", model.layers[2].weight.data),
        own.data_ptr,
        own.t_,
        model.half,
        lambda: model.to("meta"),
    ]
    with mode():
        for change in changes:
            with pytest.raises(tensorduct.UnsupportedError, match="offloaded"):
                change()
        other = torch.zeros_like(own)
        other.data = own.data
        with pytest.raises(RuntimeError, match="offloaded tensor has no address"):
            other + 1
        assert own.equal(resident.layers[1].weight)
    assert model.to(ids.device).float()(ids).equal(resident(ids))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_that_is_written_to_stays_within_the_budget(tmp_path, device, reads, mode):
    budget = (len(WRITES) + 3) * LAYER_BYTES
    resident, model = pair_of(Net, tmp_path, device, budget)
    ids, views = torch.randint(WIDTH, (3, 5), device=device), model.state_dict()
    with mode():
        model(ids)
        for net in resident, model:
            for write, layer in zip(WRITES, net.layers, strict=False):
                write(layer)
        assert all(model(ids).equal(resident(ids)) for _ in range(3))
    assert views["layers.0.weight"].equal(resident.layers[0].weight)
    assert reads.peak <= budget


def test_an_array_of_a_weight_is_read_only(tmp_path):
    own = pair_of(Net, tmp_path, "cpu")[1].layers[0].weight.detach()
    for array in own.numpy(), np.asarray(own):
        with pytest.raises(ValueError, match="read-only"):
            array[:] = 0


def test_calls_that_change_many_weights_work_if_they_fit(tmp_path, device):
    resident, model = pair_of(Net, tmp_path, device, "1MB")
    ids, state = torch.randint(WIDTH, (3, 5), device=device), Net().state_dict()
    for net in resident, model:
        net(ids).sum().backward()
        torch.optim.SGD(net.layers[:9].parameters(), 0.01, foreach=False).step()
        net.load_state_dict({name: state[name] for name in state if ".2" in name}, strict=False)
    assert model(ids).equal(resident(ids))
    view = model.layers[9].weight.t()
    with pytest.raises(tensorduct.UnsupportedError, match="a view"):
        model.double()
    assert model(ids).equal(resident(ids))
    del view
    assert model.double()(ids).equal(resident.double()(ids))
    assert model.head.weight.grad.equal(resident.head.weight.grad)


def test_a_parametrization_and_a_copy_need_no_budget(tmp_path, device):
    resident, model = pair_of(Net, tmp_path, device, LAYER_BYTES + 4 * WIDTH)
    for net in resident, model:
        nn.utils.parametrize.register_parametrization(net.layers[1], "weight", nn.Tanh())
        net.layers[2] = copy.deepcopy(net.layers[3])
        nn.init.ones_(net.layers[2].weight)
    assert type(model.layers[2].weight) is nn.Parameter
    ids = torch.randint(WIDTH, (3, 5), device=device)
    assert model(ids).equal(resident(ids))


def test_saving_over_the_weights_own_file_is_refused(tmp_path):
    path = tmp_path / "m.npz"
    np.savez(path, **Net().state_dict())
    model = tensorduct.offload(Net(), path, "cpu", BUDGET)
    before, link = path.read_bytes(), tmp_path / "link"
    link.symlink_to(path)
    for save in [
        lambda model: torch.save(model.state_dict(), path),
        lambda model: torch.save(model, str(link)),
        lambda model: torch.save(model, path, _use_new_zipfile_serialization=False),
        lambda model: pickle.dump(model, path.open("wb")),
        lambda model: np.savez(path, **model.state_dict()),
    ]:
        with pytest.raises(tensorduct.UnsupportedError, match="would destroy them"):
            save(model)
    with pytest.raises(tensorduct.UnsupportedError, match=r"offloaded.*tensorduct\.convert"):
        tensorduct.save(model, path, format="safetensors", atomic=False)
    assert path.read_bytes() == before
    torch.save(model.state_dict(), tmp_path / "other.pt")
    del model
    torch.save({}, path)


def test_state_dicts_and_copies_have_the_values(nets):
    resident, model, ids = nets
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    for state in model.state_dict(), torch.load(file):
        assert state.keys() == resident.state_dict().keys()
        assert all(state[name].equal(each) for name, each in resident.state_dict().items())
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert other.float() is other
        assert other(ids).equal(resident(ids))
    for part, other in (model, Net()), (model.layers, Net().layers):
        with pytest.raises(tensorduct.UnsupportedError, match="is offloaded"):
            part.load_state_dict(other.state_dict())
    assert model(ids).equal(resident(ids))


def test_dropping_the_model_frees_its_memory_at_once(tmp_path):
    model = pair_of(Net, tmp_path, "cpu")[1]
    model(torch.zeros(1, 1, dtype=torch.long))
    memory = weakref.ref(model.layers[0].weight.read().untyped_storage())
    assert memory() is not None
    del model
    assert memory() is None


def test_large_weights_are_mapped_on_the_host(tmp_path, device):
    def make():
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))

    resident, model = pair_of(make, tmp_path, device, "3MB")
    x = torch.randn(2, 512, device=device)
    assert all(model(x).equal(resident(x)) for _ in range(2))
    assert model[0].weight.read().untyped_storage().resizable() == (device == "cuda")


def test_autocast(nets):
    resident, model, ids = nets
    with torch.no_grad(), torch.autocast(ids.device.type, torch.bfloat16):
        assert model(ids).equal(resident(ids))
        assert not torch.is_autocast_cache_enabled()
    assert torch.is_autocast_cache_enabled()


def test_autocast_keeps_no_cast_weight_for_the_backward_pass(nets):
    resident, model, ids = nets
    saved, casts = [], []

    def save(tensor):
        saved.append(tensor)
        return tensor

    for net in resident, model:
        saved.clear()
        with torch.autocast(ids.device.type, torch.bfloat16):
            with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
                loss = net(ids).float().square().sum()
            casts += net.layers[1].weight.bfloat16(), net.layers[2].weight.bfloat16()
        loss.backward()
        with torch.no_grad():  # each cast is still a tensor of its own
            net.layers[1].weight.zero_()
            casts[-1].add_(1)
    assert not [
        each for each in saved if each.shape == (WIDTH, WIDTH) and type(each) is torch.Tensor
    ]
    assert model.layers[5].weight.grad.equal(resident.layers[5].weight.grad)
    assert casts[0].equal(casts[2])
    assert casts[1].equal(casts[3])
    assert model(ids).equal(resident(ids))


@pytest.mark.models
@pytest.mark.filterwarnings("ignore:Dynamo")
def test_compiling_keeps_no_weight(tmp_path):
    resident, model = pair_of(Net, tmp_path, "cpu")
    ids = torch.randint(WIDTH, (3, 5))
    assert torch.compile(model, backend="aot_eager")(ids).equal(resident(ids))
    assert not any(each.offloaded.is_writable for each in model.parameters() if each.dim() > 1)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 6)


def convolutions():
    layers = [each for _ in range(9) for each in (nn.Conv2d(16, 16, 3, 1, 1), nn.BatchNorm2d(16))]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_torchs_own_modules_keep_their_kernels(tmp_path, device, mode):
    x = torch.randn(2, 16, 16, device=device)
    padding = torch.arange(16, device=device).expand(2, 16) > 9
    for make, run in [
        (encoder, lambda model: model(x, src_key_padding_mask=padding)),
        (convolutions, lambda model: model(x.expand(16, 2, 16, 16).transpose(0, 1))),
        (lambda: nn.LSTM(16, 16, 2), lambda model: model(x)[0]),
    ]:
        resident, model = pair_of(make, tmp_path, device, 30_000)
        with mode():
            assert run(model).equal(run(resident))


def test_a_model_with_memory_is_cast_as_it_is_read(tmp_path, device):
    resident = pair_of(Net, tmp_path, device)[0].bfloat16()
    model = Net().bfloat16()
    held = model.layers[5].weight
    in_a_graph = model.layers[6].weight
    loss = in_a_graph.square().sum()
    tensorduct.offload(model, tmp_path, device, BUDGET)
    assert in_a_graph is model.layers[6].weight or not in_a_graph.numel()
    del loss
    ids = torch.randint(WIDTH, (3, 5), device=device)
    assert model(ids).equal(resident(ids))
    assert held.equal(resident.layers[5].weight)


def test_the_error_gives_the_least_budget(tmp_path, reads):
    resident = pair_of(Net, tmp_path, "cpu")[0]
    model, ids = Net(), torch.randint(WIDTH, (3, 5))
    with pytest.raises(tensorduct.ArgumentError, match=r"largest module.*layers\.0") as caught:
        tensorduct.offload(model, tmp_path, "cpu", 1000)
    least = int(re.search(r"at least (\d+)", str(caught.value))[1])
    with pytest.raises(tensorduct.ArgumentError, match="at least"):
        tensorduct.offload(model, tmp_path, "cpu", least - 1)
    gc.collect()
    reads.peak = 0
    tensorduct.offload(model, tmp_path, "cpu", least)
    assert all(model(ids).equal(resident(ids)) for _ in range(2))
    assert reads.peak == least == LAYER_BYTES + 4 * WIDTH


def test_large_buffers_are_offloaded_and_small_ones_stay(tmp_path, device, reads):
    class Quantised(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("codes", torch.randint(9, (WIDTH, WIDTH), dtype=torch.int32))
            self.register_buffer("scales", torch.rand(1, WIDTH))
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            return (x @ (self.codes * self.scales)).sin() + self.calls.add_(1)

    def make():
        return nn.Sequential(*(Quantised() for _ in range(16)))

    resident, model = pair_of(make, tmp_path, device)
    x = torch.randn(2, WIDTH, device=device)
    assert all(model(x).equal(resident(x)) for _ in range(3))
    assert reads.peak <= BUDGET
    with pytest.raises(tensorduct.UnsupportedError, match="offloaded"):
        model.half()
    assert hasattr(model[0].codes, "offloaded")
    assert not model[0].codes.zero_().any()
    assert type(pair_of(make, tmp_path, device, "1MB")[1][0].codes) is torch.Tensor


def test_what_no_file_holds_is_named(tmp_path):
    offloaded = pair_of(Net, tmp_path, "cpu")[1]

    def refused(model, message, **options):
        with pytest.raises(tensorduct.Error, match=message):
            tensorduct.offload(model, tmp_path, "cpu", BUDGET, **options)

    refused(offloaded, "offloaded already")
    model = Net()
    model.register_buffer("angles", torch.empty(3, device="meta"), persistent=False)
    refused(model, "meta device that no file holds.*'angles'")
    model.angles = torch.ones(3)
    model.extra = nn.Parameter(torch.ones(2))
    refused(model, "1 missing.*'extra'")
    refused(model, r"float32 \[64\], but the model's is float32 \[2\]", rename={"scale": "extra"})
    model.turned = model.uncalled.weight.detach().t()
    refused(model, "'turned'.* is a view of 'uncalled.weight'", strict=False)
    for hold in (
        lambda each: [{"a": each}],
        lambda each: types.SimpleNamespace(a=each),
        lambda each: lambda: each,
    ):
        model.turned = hold(model.uncalled.weight.data[1:])
        refused(model, "'turned'.* is a view of 'uncalled.weight'", strict=False)
        model.turned = hold(torch.eye(2, device="meta"))
        refused(model, "'turned' holds a tensor on the meta device", strict=False)
    model.turned = [model.uncalled.weight]
    tensorduct.offload(model, tmp_path, "cpu", BUDGET, strict=False)
    assert model.extra.tolist() == [1, 1]
    assert model.turned[0] is model.uncalled.weight


def test_a_replaced_file_is_not_mixed_in_and_a_changed_one_is_an_error(tmp_path):
    resident, model = pair_of(Net, tmp_path, "cpu")
    ids = torch.randint(WIDTH, (3, 5))
    other = pair_of(Net, tmp_path, "cpu")[1]
    assert model(ids).equal(resident(ids))
    os.truncate(tmp_path / "model.safetensors", 5000)
    for _ in range(2):
        with pytest.raises(tensorduct.Error, match=r"model\.safetensors"):
            other(ids)


def test_a_plan_keeps_to_any_budget():
    draw = random.Random(0)
    for _ in range(500):
        sizes = [draw.choice([1, 30, 100, 900]) << 20 for _ in range(draw.randrange(1, 40))]
        order = draw.sample(range(len(sizes)), draw.randint(1, len(sizes)))
        budget = draw.randint(max(sizes), sum(sizes))
        made = plan.make(sizes, order, order[:3], budget)
        assert sorted(each for group in made.groups for each in group) == list(range(len(sizes)))
        assert sum(sizes[each] for each in made.resident) + made.window <= budget
        for group in made.groups:
            assert sum(sizes[each] for each in group if each not in made.resident) <= made.window


def test_a_large_model_gets_large_jobs_and_evenly_spread_residents():
    sizes = [each << 20 for each in [1002, *[32, 8, 8, 32, 112, 112, 112] * 32, 1002]]
    made = plan.make(sizes, range(len(sizes)), (), 8 << 30)
    assert {0, len(sizes) - 1} <= made.resident
    assert sum(sizes[each] for each in made.resident) > 6 << 30
    assert len(made.groups) < 48
    assert max(map(len, made.groups)) < 14


@pytest.fixture
def pins(monkeypatch, device):
    """The bytes of each pinned allocation that is alive. The CPU is made to pin as a GPU does."""
    live, allocate, scheduler = {}, pinned.pinned_buffer, install.Scheduler

    class LateCopies(list):
        def wait(self):
            while self:
                tensor, source = self.pop()
                tensor.view(-1).view(torch.uint8).copy_(source)

    def counted(nbytes):
        buffer = allocate(nbytes)
        live[weakref.ref(buffer.base, live.pop)] = nbytes
        return buffer

    def granting(nbytes):
        if device == "cpu":
            monkeypatch.setattr(pinned, "Copies", LateCopies)
            monkeypatch.setattr(install, "Scheduler", lambda *given: scheduler(*given[:2], nbytes))
        return live

    monkeypatch.setattr(pinned, "pinned_buffer", counted)
    return granting


@pytest.mark.parametrize("layers", [9, 40])
def test_pinned_weights_are_read_once(tmp_path, device, reads, pins, monkeypatch, layers):
    live, names, request = pins(layers * LAYER_BYTES), set(), weight.request_for
    options = {"name": "m.zarr", "compress": True, "pin": layers * LAYER_BYTES}
    resident, model = pair_of(Net, tmp_path, device, **options)
    ids, order = torch.randint(WIDTH, (3, 5), device=device), range(23, -1, -1)
    with torch.inference_mode():
        assert all(model(ids, order).equal(resident(ids, order)) for _ in range(2))
        monkeypatch.setattr(weight, "request_for", lambda *a: names.add(a[1].name) or request(*a))
        assert model(ids, order).equal(resident(ids, order))
    assert 0 < len(names) <= 26 - 9 if layers == 9 else not names
    assert 8 * LAYER_BYTES < sum(live.values()) <= min(layers, 26) * LAYER_BYTES
    assert reads.peak <= BUDGET
    del model
    assert not live


def test_pinned_weights_keep_their_casts_and_strides(tmp_path, device, pins):
    live = pins(1 << 20)
    resident, model = convolutions().eval(), convolutions().eval().bfloat16()
    tensorduct.save(resident.state_dict(), tmp_path / "m.safetensors", durable=False)
    tensorduct.offload(model, tmp_path, device, 20_000, pinned="1MB")
    x = torch.randn(2, 16, 8, 8, device=device).bfloat16()
    assert all(model(x).equal(resident.to(device).bfloat16()(x)) for _ in range(2))
    assert live


def test_the_cpu_pins_nothing(tmp_path, monkeypatch):
    monkeypatch.delattr(pinned, "pinned_buffer")
    resident, model = pair_of(Net, tmp_path, "cpu", pin="1MB")
    ids = torch.randint(WIDTH, (3, 5))
    assert model(ids).equal(resident(ids))
    with pytest.raises(tensorduct.ArgumentError, match="pinned is -1"):
        tensorduct.offload(Net(), tmp_path, "cpu", BUDGET, pinned=-1)
    with pytest.raises(tensorduct.ArgumentError, match="budget is the float 130000"):
        tensorduct.offload(Net(), tmp_path, "cpu", 1.3e5)


def test_a_dropped_models_copies_overwrite_nothing(tmp_path):
    need_gpu()
    model = pair_of(Net, tmp_path, "cuda", pin="1MB")[1]
    with torch.no_grad():
        model(torch.zeros(1, 1, dtype=torch.long, device="cuda"))
        with torch.cuda.stream(pinned._copy_stream(model.scale.device)):
            torch.cuda._sleep(200_000_000)
        model.layers[0].weight.offloaded.fetch.func.__self__._advance(12)
    del model
    later = [torch.zeros(WIDTH, WIDTH, device="cuda") for _ in range(64)]
    torch.cuda.synchronize()
    assert not torch.stack(later).any()


@pytest.mark.parametrize("pin", [0, 9 * LAYER_BYTES, "1MB"])
def test_no_weight_is_overwritten_under_a_slow_stream(tmp_path, pin):
    need_gpu()
    resident, model = pair_of(Net, tmp_path, "cuda", pin=pin)
    ids = torch.randint(WIDTH, (3, 5), device="cuda")
    expected = resident(ids)
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(2_000_000))
    torch.cuda.synchronize()
    outputs = []
    for stream in [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()] * 2:
        with torch.cuda.stream(stream), torch.no_grad():
            outputs.append(model(ids))
    torch.cuda.synchronize()
    assert all(each.equal(expected) for each in outputs)
