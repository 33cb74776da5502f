"""hf:// URLs, on an imitation of the hub. Those marked `models` use the hub itself."""

import json
import pickle
import threading
import time

import numpy
import pytest
import safetensors.torch
import torch
import zarr
from imitated_hub import Hub, serving_hub
from samples import contents_of, program, run_python
from stand_in_servers import Answer

import tensorduct
import tensorduct.safetensors
import tensorduct.torch
from tensorduct._loading import hub_urls

URL = "hf://org/name"
INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
SMALL_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def hub(no_cloud_settings, monkeypatch):
    with serving_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url + "/")
        yield hub


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


def weights(seed=0, count=1 << 16):
    return {"weight": torch.arange(count * 1.0).view(4, -1) + seed, "bias": torch.ones(4) + seed}


def sharded(tensors):
    places = dict(zip(tensors, SHARDS, strict=True))
    files = {places[name]: safetensors.torch.save({name: each}) for name, each in tensors.items()}
    return files | {INDEX: json.dumps({"weight_map": places}).encode(), "config.json": b"{}"}


def files_in(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


def check(source, expected, *arguments, **options):
    assert contents_of(tensorduct.load(source, *arguments, **options)) == contents_of(expected)


def test_every_way_of_loading_takes_a_name(hub, device):
    expected = weights()
    commit = hub.push(sharded(expected))
    check(URL, expected, device)
    check([f"{URL}/{each}" for each in SHARDS], expected, device)
    assert contents_of(dict(tensorduct.stream(URL, device))) == contents_of(expected)
    layer = torch.nn.Linear(1 << 14, 4, device=device)
    tensorduct.load_into(f"{URL}/{INDEX}", layer)
    assert contents_of(layer.state_dict()) == contents_of(expected)
    with tensorduct.open(URL) as checkpoint:
        assert checkpoint.path == f"{URL}@{commit}/"
    with tensorduct.safetensors.safe_open(f"{URL}/{SHARDS[1]}", "pt") as file:
        assert file.get_tensor("bias").equal(expected["bias"])
    assert b"weight" in program("inspect", URL).stdout
    empty = torch.nn.Linear(1 << 14, 4, device="meta")
    offloaded = tensorduct.offload(empty, URL, device=device, budget="1MB")
    with torch.no_grad():
        row = torch.eye(1, 1 << 14, device=device)
        assert offloaded(row).equal(layer(row))


@pytest.mark.parametrize(
    ("url", "repository", "branch"),
    [
        ("hf://org/name@v1/a #1?/", "models/org/name", "v1"),
        ("hf://models/org/name@refs/pr/3/a #1?", "models/org/name", "refs/pr/3"),
        ("hf://datasets/org/name@a%2Fb/a #1?/m.safetensors", "datasets/org/name", "a/b"),
    ],
)
def test_revisions_and_paths(hub, url, repository, branch):
    for seed, each in enumerate(["main", branch]):
        hub.push({"a #1?/m.safetensors": safetensors.torch.save(weights(seed))}, repository, each)
    check(url, weights(1))
    check(pickle.loads(pickle.dumps(tensorduct.open(url))), weights(1))


def test_one_commit_serves_a_load_and_its_workers(hub):
    def move_after_each_request(request):
        answer = hub.answer(request)
        hub.push(sharded(weights(len(hub.commits))))
        return answer

    hub.origin.answer = move_after_each_request
    for source in URL, [f"{URL}/{SHARDS[0]}", f"{URL}@main/{SHARDS[1]}"]:
        hub.push(sharded(weights(-1)))
        checkpoint = tensorduct.open(source)
        check(checkpoint, weights(-1))
        check(pickle.loads(pickle.dumps(checkpoint)), weights(-1))


@pytest.mark.parametrize("redirects", [True, False])
def test_a_file_is_resolved_once_until_its_signature_expires(hub, redirects):
    hub.redirects, expected = redirects, weights(count=1 << 21)
    hub.push(sharded(expected))
    for url in URL, f"{hub.url}/org/name/resolve/main/{SHARDS[0]}":
        hub.origin.requests.clear()
        checkpoint = tensorduct.open(url)
        assert checkpoint["weight"].read().equal(expected["weight"])
        assert not redirects or hub.resolved().count(SHARDS[0]) == 1
        hub.signing_key += 1
        assert checkpoint["weight"][3, -9:].equal(expected["weight"][3, -9:])
        assert checkpoint["weight"].read().equal(expected["weight"])
        assert not redirects or hub.resolved().count(SHARDS[0]) == 2


def test_a_load_asks_for_nothing_that_is_not_there(hub):
    hub.push({f"sub/{name}": data for name, data in sharded(weights()).items()})
    check(f"{URL}/sub", weights())
    assert len(hub.origin.requests) == 1 + len(hub.resolved())
    assert sorted(hub.resolved()) == [f"sub/{each}" for each in (*SHARDS, INDEX)]


def test_a_model_folder_on_any_server_is_opened_in_one_round_of_requests(hub):
    hub.push({"model.safetensors": safetensors.torch.save(weights())})
    together = threading.Barrier(6, timeout=10)
    hub.origin.answer = lambda request: (together.wait(), hub.answer(request))[1]
    tensorduct.open(f"{hub.url}/org/name/resolve/main/", storage_options={"retries": 0})
    assert len(hub.origin.requests) == 6


def test_a_used_up_rate_limit_is_waited_for(hub):
    hub.push(sharded(weights()))
    opens = time.monotonic() + 0.9
    limited = Answer(429, headers={"ratelimit": '"pages";r=7;t=200, "api";r=0;t=0'})
    hub.origin.answer = lambda each: limited if time.monotonic() < opens else hub.answer(each)
    check(URL, weights(), storage_options={"retries": 1})


def test_the_token_goes_to_the_hub_alone(hub, monkeypatch, tmp_path):
    hub.push(sharded(weights()))
    hub.private.add("models/org/name")
    elsewhere = json.dumps({"endpoint_url": hub.cdn.url, "key": "a", "secret": "b"})
    monkeypatch.setenv("TENSORDUCT_STORAGE_OPTIONS", elsewhere)
    (tmp_path / "token").write_text(f"{Hub.TOKEN}\n")
    for variable in {"HF_TOKEN": Hub.TOKEN}, {"HF_HOME": "~"}, {"HF_TOKEN_PATH": "~/token"}:
        with monkeypatch.context() as patch:
            patch.setenv(*variable.popitem())
            check(URL, weights())
            with pytest.raises(tensorduct.Error, match="401"):
                tensorduct.open(URL, storage_options={"anon": True})
            with pytest.raises(tensorduct.Error, match="401"):
                tensorduct.open(f"{hub.url}/org/name/resolve/main/{INDEX}")
            patch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "yes")
            with pytest.raises(tensorduct.Error, match="401"):
                tensorduct.open(URL)
    assert hub.cdn.requests
    assert Hub.TOKEN not in repr(hub.cdn.requests)
    check(URL, weights(), storage_options={"headers": {"Authorization": f"Bearer {Hub.TOKEN}"}})


@pytest.mark.parametrize(
    ("url", "token", "kind", "message"),
    [
        (
            "hf://org/gated",
            "",
            PermissionError,
            "gated; ask for access at http.*/org/gated, .*login",
        ),
        ("hf://org/gated", "hf_other", PermissionError, "gated; .* use a token that may"),
        ("hf://org/none", "", PermissionError, "does not exist, or is private.*set HF_TOKEN"),
        (
            "hf://org/none",
            Hub.TOKEN,
            FileNotFoundError,
            "does not exist.*hf://datasets/.*your token",
        ),
        ("hf://org/name@v9", "", FileNotFoundError, "no branch, tag or commit 'v9'"),
        ("hf://org/name/none", "", FileNotFoundError, "/none: not found"),
        ("hf://gpt2", "", ValueError, "must be hf://org/name"),
        ("hf://gpt2@main/x", "", ValueError, "must be hf://org/name"),
        ("hf://org/name@/x", "", ValueError, "must be hf://org/name"),
        ("hf://org/name/../x", "", ValueError, "must be hf://org/name"),
        ("hf://buckets/org/name", "", tensorduct.UnsupportedError, "buckets cannot be read"),
        ("org/name-1.5B", "", FileNotFoundError, "write hf://org/name-1.5B"),
        ("run/model.pt", "", FileNotFoundError, "^(?!.*hf://)"),
    ],
)
def test_an_error_says_what_to_do(hub, monkeypatch, url, token, kind, message):
    for name in "name", "gated":
        hub.push(sharded(weights()), f"models/org/{name}")
    hub.gated.add("models/org/gated")
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(kind, match=message) as caught:
        tensorduct.load(url)
    assert not token or token not in str(caught.value)


def test_saving_is_refused(hub):
    for save in tensorduct.save, tensorduct.torch.save, tensorduct.safetensors.save_file:
        with pytest.raises(tensorduct.UnsupportedError, match="hf upload"):
            save(weights(), f"{URL}/model.safetensors")
    assert not hub.origin.requests


def test_the_cache_serves_the_files_that_it_has_of_the_commit(hub, cache, device):
    old = hub.push(sharded(weights()))
    hub.cache(cache, old, [INDEX, SHARDS[0]])
    check(URL, weights(), device)
    assert hub.resolved() == [SHARDS[1]]
    hub.push(sharded(weights(1)))
    check(URL, weights(1), device)
    hub.cache(cache, old, SHARDS, has_tree=True)
    hub.origin.requests.clear()
    check(f"{URL}@{old}", weights(), device)
    assert not hub.origin.requests
    assert "remote" not in str(tensorduct.last_report())


@pytest.mark.parametrize("has_tree", [False, True])
@pytest.mark.parametrize("is_down", [False, True])
def test_without_the_hub_a_model_is_whole_or_an_error(hub, cache, monkeypatch, has_tree, is_down):
    files = sharded(weights())
    loose = {
        f"loose/{name}.safetensors": files[each] for name, each in zip("ab", SHARDS, strict=True)
    }
    commit = hub.push(files | loose)
    if is_down:
        hub.origin.answer = lambda _: Answer(503)
        monkeypatch.setenv("TENSORDUCT_STORAGE_OPTIONS", '{"retries": 0}')
    else:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(OSError, match="503" if is_down else "cache does not have it, and HF_HUB"):
        tensorduct.load(URL)
    hub.cache(cache, commit, [INDEX, SHARDS[0], "loose/a.safetensors"], has_tree=has_tree)
    for url in URL, f"{URL}/loose/":
        with pytest.raises(OSError, match=r"cache .*, and (HF_HUB_OFFLINE|the hub could not)"):
            tensorduct.load(url)
    hub.cache(cache, commit, SHARDS)
    check(URL, weights())
    assert is_down or not hub.origin.requests


def push_zarr(hub, folder, more=None):
    values = numpy.arange(64 * 64.0).reshape(64, 64)
    values[32:] = 0  # which is not stored
    zarr.open_group(folder / "d.zarr").create_array(
        "t", data=values, chunks=(4, 64), shards=(16, 64), dimension_names=("y", "x")
    )
    return values, hub.push((more or {}) | files_in(folder), "datasets/org/name")


@pytest.mark.parametrize("others", [0, 1000])
def test_a_zarr_store_in_a_dataset(hub, tmp_path, others):
    more = {f"other/{number}": b"" for number in range(others)}
    values, _ = push_zarr(hub, tmp_path / "source", more)
    store = tensorduct.open("hf://datasets/org/name/d.zarr", framework="numpy")
    for row in 0, 5, 9, 40:
        assert (store["t"][row] == values[row]).all()
    assert hub.resolved().count("d.zarr/t/c/0/0") == 1
    hub.references.clear()
    with pytest.raises(OSError, match="401"):
        store["t"][20]
    hub.origin.answer = lambda _: Answer(404, headers={"x-error-code": "RepoNotFound"})
    with pytest.raises(OSError, match="no longer serves"):
        store["t"][20]


def test_xarray_opens_a_dataset(hub, tmp_path):
    xarray = pytest.importorskip("xarray")
    from tensorduct.xarray import TensorductBackendEntrypoint

    values, _ = push_zarr(hub, tmp_path / "source")
    with xarray.open_dataset(
        "hf://datasets/org/name/d.zarr", engine=TensorductBackendEntrypoint
    ) as dataset:
        assert (dataset["t"].values == values).all()


def test_a_chunk_that_the_cache_lacks_is_never_a_fill_value(hub, cache, monkeypatch, tmp_path):
    values, commit = push_zarr(hub, tmp_path / "source")
    url, names = "hf://datasets/org/name/d.zarr", [*hub.commits[commit]]
    expected = {"t": torch.from_numpy(values)}
    for has_tree in False, True:
        some = [each for each in names if not each.endswith("c/1/0")]
        hub.cache(cache, commit, some, "datasets/org/name", has_tree)
        check(url, expected)
        with monkeypatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "true")
            with pytest.raises(OSError, match="Hugging Face cache"):
                tensorduct.load(url)
    hub.cache(cache, commit, names, "datasets/org/name")
    monkeypatch.setenv("HF_HUB_OFFLINE", "true")
    check(url, expected)


@pytest.mark.parametrize("others", [0, 1000])
def test_a_conversion_takes_the_configuration_and_the_tokenizer(hub, cache, tmp_path, others):
    carried = {"tokenizer.json": b"[]", "modules.json": b'[{"path": "pool"}]', "pool/a.json": b"1"}
    more = {f"data-{number}": b"" for number in range(others)} | {"onnx/model.onnx": b""}
    hub.cache(cache, hub.push(more | sharded(weights()) | carried), ["tokenizer.json"])
    assert b"leaves out onnx/" in program("convert", URL, f"{tmp_path}/out/").stderr
    check(tmp_path / "out", weights())
    found = files_in(tmp_path / "out")
    del found["model.safetensors"]
    assert found == carried | {"config.json": b"{}"}


@pytest.mark.models
def test_real_models_are_as_huggingface_hub_downloads_them(tmp_path, monkeypatch):
    download = "import huggingface_hub as h, sys; h.snapshot_download(sys.argv[1])"
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    for name in SMALL_MODEL, "timm/resnet18.a1_in1k":
        with tensorduct.open(f"hf://{name}") as checkpoint:
            streamed = tensorduct.load(checkpoint)
        run_python(download, name)
        (file,) = tmp_path.glob(f"*{name.partition('/')[2]}/snapshots/*/model.safetensors")
        assert file.parent.name in checkpoint.path
        assert contents_of(streamed) == contents_of(safetensors.torch.load_file(file))
        with monkeypatch.context() as patch:
            patch.setenv("HF_HUB_OFFLINE", "1")
            check(f"hf://{name}", streamed)


@pytest.mark.models
def test_from_pretrained_streams_a_real_model_and_takes_its_conversion(tmp_path):
    program("convert", f"hf://{SMALL_MODEL}", f"{tmp_path}/out/")
    code = """
import glob, os, sys, transformers, tensorduct.transformers
ours = tensorduct.transformers.from_pretrained(transformers.AutoModel, sys.argv[1]).state_dict()
assert not glob.glob(os.environ["HF_HUB_CACHE"] + "/*/snapshots/*/*.safetensors")
theirs = transformers.AutoModel.from_pretrained(sys.argv[2]).state_dict()
assert ours.keys() == theirs.keys() and all(ours[name].equal(theirs[name]) for name in ours)
assert len(transformers.AutoTokenizer.from_pretrained(sys.argv[2])) > 30000
"""
    run_python(code, f"hf://{SMALL_MODEL}", tmp_path / "out", HF_HUB_CACHE=str(tmp_path / "cache"))


def test_from_pretrained_gets_the_parts_of_a_url():
    parts = {"revision": "a/b", "subfolder": "x@y"}
    assert hub_urls.for_from_pretrained(f"{URL}@a%2Fb/x@y/", {}) == ("org/name", parts)
    assert hub_urls.for_from_pretrained(f"{URL}/x@y", {"revision": "a/b"}) == ("org/name", parts)
    with pytest.raises(ValueError, match="`revision` differ"):
        hub_urls.for_from_pretrained(f"{URL}@v1", parts)


def test_torchs_stand_in_downloads_its_file(hub, monkeypatch, tmp_path):
    huggingface_hub = pytest.importorskip("huggingface_hub")
    torch.save(weights(), tmp_path / "a.pt")
    known = {("org/name", "in/a.pt", "dataset", "v1"): str(tmp_path / "a.pt")}
    monkeypatch.setattr(
        huggingface_hub,
        "hf_hub_download",
        lambda name, path, repo_type, revision: known[name, path, repo_type, revision],
    )
    found = tensorduct.torch.load("hf://datasets/org/name@v1/in/a.pt")
    assert contents_of(found) == contents_of(weights())
