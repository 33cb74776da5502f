"""What people try first with a URL: it works, or the error says what to do."""

import json
import pathlib
import tempfile

import buckets
import pytest
import safetensors.torch
import torch
from imitated_hub import serving_hub
from stand_in_servers import Answer, serving
from uploaded import assert_same

import tensorduct
import tensorduct.safetensors
import tensorduct.torch
from tensorduct._loading import hub_urls

STATE = {"a": torch.arange(300.0), "b": torch.ones(300)}
DENIED = Answer(403, b"<Error><Code>AccessDenied</Code></Error>")


@buckets.on("minio")
def test_the_stand_ins_load_what_they_save(bucket):
    access = {"storage_options": bucket.options}
    url = f"{bucket.url}/a b%20.pt"
    tensorduct.torch.save({"model": STATE, "step": 3}, url, **access)
    found = tensorduct.torch.load(url, "cpu", mmap=True, **access)
    assert found["step"] == 3
    assert_same(found["model"], STATE)
    with pytest.raises(FileNotFoundError, match=r"/none\.pt: not found"):
        tensorduct.torch.load(f"{bucket.url}/none.pt", **access)
    url = f"{bucket.url}/a.safetensors"
    tensorduct.safetensors.save_file(STATE, url, **access)
    assert_same(tensorduct.safetensors.load_file(url, **access), STATE)
    with tensorduct.safetensors.safe_open(url, "pt", **access) as file:
        assert file.get_slice("a")[2:4].tolist() == [2, 3]


def test_torchs_stand_in_loads_one_version_from_a_web_server(tmp_path, no_cloud_settings):
    torch.save(STATE, tmp_path / "file")
    data = (tmp_path / "file").read_bytes()

    def answer(request):
        if request.path != "/a%20b.pt?key=1":
            return Answer(404)
        first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
        body = data[first : last + 1]
        day = 2 if is_replaced and len(server.requests) > 2 else 1
        headers = {
            "Content-Range": f"bytes {first}-{first + len(body) - 1}/{len(data)}",
            "Last-Modified": f"Mon, 0{day} Jan 2024 00:00:00 GMT",
        }
        return Answer(206, body, headers)

    with serving(answer) as server:
        url, is_replaced = f"{server.url}/a%20b.pt?key=1", False
        assert_same(tensorduct.torch.load(url), STATE)
        server.requests.clear()
        is_replaced = True
        with pytest.raises(tensorduct.StorageError, match="replaced"):
            tensorduct.torch.load(url)


@buckets.on("minio")
def test_a_folder_in_a_bucket_converts_as_a_local_one(bucket, tmp_path):
    carried = {
        "config.json": b"{}",
        "tokenizer.json": b"[]",
        "modules.json": b'[{"path": "in/pool"}, {"path": "none"}]',
        "in/pool/deep/a.json": b"1",
        "additional_chat_templates/a.jinja": b"2",
    }
    files = carried | {"model.safetensors": safetensors.torch.save(STATE), "onnx/a.onnx": b"3"}
    for name, data in files.items():
        bucket.put(f"m/{name}", data)
    for target in f"{tmp_path}/out/", f"{bucket.url}/out/":
        with pytest.warns(UserWarning, match="leaves out onnx/$"):
            tensorduct.convert(f"{bucket.url}/m", target, storage_options=bucket.options)
    for out in tmp_path / "out", bucket.download(tmp_path / "all") / "out":
        assert_same(tensorduct.load(out, "cpu"), STATE)
        small = (each for each in out.rglob("*.j*"))
        assert {str(each.relative_to(out)): each.read_bytes() for each in small} == carried


@buckets.only("minio")
def test_options_that_only_a_bucket_can_use_are_the_targets(bucket, no_cloud_settings, monkeypatch):
    with serving_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.push({"model.safetensors": safetensors.torch.save(STATE)})
        paths = "hf://org/name", f"{bucket.url}/a.safetensors"
        for unclear in {"token": "the hub's"}, bucket.options | {"headers": {"a": "b"}}:
            with pytest.raises(tensorduct.ArgumentError, match="`target_options`"):
                tensorduct.convert(*paths, storage_options=unclear)
        tensorduct.convert(*paths, storage_options=bucket.options)
    assert_same(safetensors.torch.load(bucket.get("a.safetensors")), STATE)


@buckets.only("minio")
def test_botocores_settings(bucket):
    url = f"{bucket.url}/a.pt"
    config = {
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
        "user_agent_extra": "mine",
        "s3": {"payload_signing_enabled": False, "use_accelerate_endpoint": False},
    }
    tensorduct.save(STATE, url, storage_options=bucket.options | {"config_kwargs": config})
    assert bucket.names() == ["a.pt"]
    for more, message in [
        ({"config_kwargs": {"use_fips_endpoint": True}}, "must be false"),
        ({"client_kwargs": {"verify": False}}, "cannot be turned off"),
    ]:
        with pytest.raises(tensorduct.ArgumentError, match=message):
            tensorduct.load(url, storage_options=bucket.options | more)


@buckets.only("minio")
def test_refusals_name_what_is_missing(bucket, no_cloud_settings):
    url = f"{bucket.url}/a.pt"
    with pytest.raises(PermissionError, match="no credentials were found"):
        tensorduct.load(url, storage_options={"endpoint_url": bucket.endpoint})
    with bucket.relay(lambda request, send: DENIED) as relayed:
        with pytest.raises(PermissionError, match=r"AccessDenied$"):
            tensorduct.load(url, storage_options=relayed.options)
        with pytest.raises(PermissionError, match="needs permission to list"):
            tensorduct.Checkpointer(bucket.url, storage_options=relayed.options).load()
    with pytest.raises(tensorduct.ArgumentError, match="end the URL with /"):
        tensorduct.save(STATE, bucket.url, storage_options=bucket.options)


@buckets.only("minio")
def test_a_failed_save_names_its_url_and_what_readers_get(bucket):
    with pytest.raises(FileNotFoundError, match=r"s3://none/m\.pt: not found"):
        tensorduct.save(STATE, "s3://none/m.pt", storage_options=bucket.options)
    new = {name: tensor + 1 for name, tensor in STATE.items()}
    for size, said, expected in (1200, "is live", new), (None, "is not live", STATE):
        url = f"{bucket.url}/{size}/"
        tensorduct.save(STATE, url, max_shard_size=size, storage_options=bucket.options)
        with (
            bucket.relay(lambda it, send: DENIED if it.method == "DELETE" else send()) as relayed,
            pytest.raises(PermissionError, match=f"{url}: the new checkpoint {said}"),
        ):
            tensorduct.save(new, url, max_shard_size=1200, storage_options=relayed.options)
        assert_same(tensorduct.load(url, "cpu", storage_options=bucket.options), expected)


def test_a_url_is_never_taken_for_a_local_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = pathlib.Path("s3://bucket/a.pt")
    path.parent.mkdir(parents=True)
    for call in (
        lambda: tensorduct.save(STATE, path),
        lambda: tensorduct.torch.save(STATE, path),
        lambda: tensorduct.safetensors.save_file(STATE, path),
        lambda: tensorduct.load(path),
        lambda: tensorduct.torch.load(path),
    ):
        with pytest.raises(tensorduct.ArgumentError, match="give a URL as a string"):
            call()
    with pytest.raises(tensorduct.UnsupportedError, match="need a local file"):
        tensorduct.File("s3://bucket/a.pt", "w")
    assert not path.exists()
    with pytest.raises(tensorduct.ArgumentError, match="this names a file"):
        hub_urls.for_from_pretrained("hf://org/name/model.safetensors", {})


@pytest.mark.models
def test_the_trainer_and_diffusers_refuse_a_bucket(tmp_path, monkeypatch):
    import diffusers
    import transformers

    import tensorduct.diffusers
    from tensorduct.transformers import Trainer

    monkeypatch.chdir(tmp_path)
    arguments = transformers.TrainingArguments("s3://bucket/run")
    with pytest.raises(tensorduct.ArgumentError, match="Checkpointer write to buckets"):
        Trainer(torch.nn.Linear(1, 1), arguments)
    assert not list(tmp_path.iterdir())
    with pytest.raises(tensorduct.UnsupportedError, match="copy the folder"):
        tensorduct.diffusers.from_pretrained(diffusers.AutoModel, "s3://bucket/model/")


@pytest.mark.models
@buckets.only("minio", "azure", "google")
def test_from_pretrained_streams_from_a_bucket(bucket, tmp_path, monkeypatch):
    import transformers

    from tensorduct.transformers import from_pretrained

    def load(folder, **options):
        auto, url = transformers.AutoModelForCausalLM, f"{bucket.url}/{folder}"
        return from_pretrained(auto, url, storage_options=bucket.options, **options)

    config = transformers.GPT2Config(vocab_size=99, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(tmp_path / "m")
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    ways = {"one/": {}, "set/": {"max_shard_size": "9KB"}, "zarr/": {"compress": True}}
    for folder, way in ways.items():
        target = f"{bucket.url}/{folder}"
        tensorduct.convert(tmp_path / "m", target, storage_options=bucket.options, **way)
        found = load(folder)
        assert_same(found.state_dict(), model.state_dict())
        assert (found.name_or_path, found.generation_config.max_new_tokens) == (target[:-1], 7)
    tokens = torch.arange(9)[None]
    found, _ = load("", subfolder="set", output_loading_info=True)
    assert found(tokens).logits.equal(model(tokens).logits)
    with torch.no_grad():
        offloaded = load("one", budget="16MB", device_map="cpu")
        assert offloaded(tokens).logits.equal(model(tokens).logits)
    with pytest.raises(tensorduct.UnsupportedError, match="it is given disable_mmap"):
        load("one", disable_mmap=True)
    bucket.put("one/adapter_config.json", json.dumps({}).encode())
    with pytest.raises(tensorduct.UnsupportedError, match="it has an adapter"):
        load("one")
    assert not list((tmp_path / "temporary").glob("tensorduct_*"))
