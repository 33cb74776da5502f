"""Saves to buckets, and what other readers make of them."""

import io
import json
import os
import subprocess
import zipfile

import buckets
import numpy as np
import pytest
import safetensors.torch
import torch
from stand_in_servers import Answer
from uploaded import MIB, PROGRAM, assert_same, load, parts_in, save, small_parts, state_of  # noqa: F401

import tensorduct
import tensorduct.safetensors
import tensorduct.torch


@buckets.on("minio", "azure", "google")
@pytest.mark.parametrize("name", ["model.safetensors", "a b+é&.pt"])
def test_an_object_in_parts_equals_the_local_file(bucket, tmp_path, name):
    state = state_of(11 * MIB)
    with bucket.relay() as relayed:
        save(relayed, state, name)
    tensorduct.save(state, tmp_path / name)
    stored = bucket.get(name)
    assert stored == (tmp_path / name).read_bytes()
    sizes = sorted(int(each.headers["content-length"]) for each in parts_in(relayed.requests))
    assert sizes == [len(stored) - 10 * MIB, 5 * MIB, 5 * MIB]
    header = {"azure": "content-md5", "google": "x-goog-hash"}.get(bucket.kind)
    headers = {header} if header else {"x-amz-checksum-crc32c", "content-md5"}
    assert all(headers & set(each.headers) for each in parts_in(relayed.requests))
    if name.endswith(".pt"):
        assert zipfile.ZipFile(io.BytesIO(stored)).testzip() is None
        assert_same(torch.load(io.BytesIO(stored)), state)
    else:
        assert_same(safetensors.torch.load(stored), state)
    assert (bucket.names(), bucket.unfinished()) == ([name], [])


@buckets.on("minio")
@pytest.mark.parametrize("state", [{}, {"a": torch.empty(0)}, state_of(800)], ids=len)
def test_a_small_object_is_one_request(bucket, state):
    bucket.put("small.pt", b"")
    with bucket.relay() as relayed:
        save(relayed, state, "small.pt")
    assert [each.method for each in relayed.requests if each.method not in ("GET", "HEAD")] == [
        "PUT"
    ]
    assert_same(torch.load(io.BytesIO(bucket.get("small.pt"))), state)


@buckets.only("google")
@pytest.mark.parametrize("budget", [None, 3 * MIB, 0])
@pytest.mark.parametrize("snapshot", ["host", "gpu"])
def test_later_changes_do_not_reach_a_save_in_the_background(bucket, device, budget, snapshot):
    state = state_of(6 * MIB, device=device)
    pending = tensorduct.save_async(
        state,
        f"{bucket.url}/state.pt",
        budget=budget,
        snapshot=snapshot,
        storage_options=bucket.options,
    )
    for tensor in state.values():
        tensor.fill_(7)
    pending.result()
    assert_same(torch.load(io.BytesIO(bucket.get("state.pt"))), state_of(6 * MIB))
    assert [(each.route, each.code) for each in pending.report.reasons] == [("remote", "upload")]


@buckets.only("google")
@pytest.mark.parametrize("budget", [None, 3 * MIB])
def test_an_optimizer_steps_only_after_its_state_is_copied(bucket, device, budget):
    model = torch.nn.Linear(1024, 512, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1024, device=device)).sum().backward()
    optimizer.step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    weight, average = model.weight.clone(), optimizer.state[model.weight]["exp_avg"].clone()
    pending = tensorduct.torch.save_async(
        state,
        f"{bucket.url}/state.pt",
        optimizer=optimizer,
        budget=budget,
        storage_options=bucket.options,
    )
    optimizer.step()
    pending.result()
    found = torch.load(io.BytesIO(bucket.get("state.pt")))
    assert torch.equal(found["model"]["weight"], weight)
    assert torch.equal(found["optimizer"]["state"][0]["exp_avg"], average)


@buckets.on("minio")
def test_sets_and_single_objects_replace_each_other(bucket, tmp_path):
    others = ["model-00001-of-00002.safetensors", "model.fp16.safetensors", "notes.txt"]
    for name in others:
        bucket.put(name, b"another's")
    for seed, size in enumerate([4000, 4000, None, 4000, None]):
        state = state_of(8000, seed)
        save(bucket, state, "", max_shard_size=size)
        assert_same(load(bucket, ""), state)
        names = ["model.safetensors"]
        if size:
            index = json.loads(bucket.get("model.safetensors.index.json"))["weight_map"]
            for tensor, shard in index.items():
                assert torch.equal(safetensors.torch.load(bucket.get(shard))[tensor], state[tensor])
            names = ["model.safetensors.index.json", *index.values()]
        assert bucket.names() == sorted({*names, *others})


@buckets.only("minio")
def test_a_model_folder_keeps_the_local_rules(bucket, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    (source / "config.json").write_text('{"torch_dtype": "float32"}')
    (source / "tokenizer.json").write_text("{}")
    tensorduct.save({"weight": torch.ones(3)}, source)

    def convert(**more):
        tensorduct.convert(source, f"{bucket.url}/", storage_options=bucket.options, **more)

    convert(dtype="float16")
    assert bucket.names() == ["config.json", "model.safetensors", "tokenizer.json"]
    assert json.loads(bucket.get("config.json")) == {"torch_dtype": "float16"}
    convert(format="torch")
    assert bucket.names() == ["config.json", "pytorch_model.bin", "tokenizer.json"]
    with pytest.raises(tensorduct.ArgumentError, match="would find no weights"):
        save(bucket, {"module.weight": torch.ones(3)}, "")
    bucket.put("tokenizer.json", b"[]")
    with pytest.raises(tensorduct.ArgumentError, match=r"tokenizer\.json differs"):
        convert()
    convert(overwrite=True)
    assert bucket.get("tokenizer.json") == b"{}"
    bucket.put("adapter_model.safetensors", b"another's")
    with pytest.raises(tensorduct.ArgumentError, match="adapter_model"):
        convert(overwrite=True)


@buckets.only("minio")
def test_a_conversion_has_options_for_each_side_and_keeps_its_source(bucket):
    state = state_of(8000)
    save(bucket, state, "a.safetensors", max_shard_size=4000)
    save(bucket, state, "a.zarr")
    before = bucket.names()
    for source, target in [("a.safetensors",) * 2, ("a.zarr",) * 2, ("a.zarr/first", "a.zarr/")]:
        paths = f"{bucket.url}/{source}", f"{bucket.url}/{target}"
        with pytest.raises(tensorduct.ArgumentError, match="would replace its source"):
            tensorduct.convert(*paths, atomic=False, storage_options=bucket.options)
    assert bucket.names() == before
    with bucket.relay() as relayed:
        paths = f"{bucket.url}/a.safetensors", f"{bucket.url}/b.pt"
        tensorduct.convert(*paths, storage_options=bucket.options, target_options=relayed.options)
    assert relayed.requests
    assert not any("a.safetensors" in each.path for each in relayed.requests)
    assert_same(torch.load(io.BytesIO(bucket.get("b.pt"))), state)


@buckets.on("minio")
def test_zarr_is_replaced_only_on_request(bucket, tmp_path):
    zarr = pytest.importorskip("zarr")
    save(bucket, {"old": torch.ones(3), "group/inner": torch.ones(2)}, "a.zarr")
    bucket.put("a.zarr/notes/0", b"another's")
    state = state_of(12 * MIB)
    with pytest.raises(tensorduct.UnsupportedError, match="turn `atomic` off"):
        save(bucket, state, "a.zarr")
    with pytest.raises(tensorduct.UnsupportedError, match="lies in a Zarr store"):
        save(bucket, state, "a.zarr/inner.zarr")
    save(bucket, state, "a.zarr/", atomic=False)
    assert_same(load(bucket, "a.zarr"), state)
    assert not any("old" in name or "group" in name for name in bucket.names())
    assert bucket.get("a.zarr/notes/0") == b"another's"
    group = zarr.open_group(bucket.download(tmp_path) / "a.zarr", mode="r")
    assert np.array_equal(group["second"][:], state["second"])
    save(bucket, state, "model/", compress=True)
    assert_same(load(bucket, "model"), state)


@buckets.only("minio")
def test_zarr_replaces_neither_a_dataset_nor_other_files(bucket, tmp_path):
    zarr = pytest.importorskip("zarr")
    group = zarr.open_group(tmp_path / "data.zarr", mode="w")
    group.create_array("t2m", shape=[4], dtype="f4", dimension_names=["x"])[:] = 1
    bucket.upload(tmp_path)
    bucket.put("other.zarr/c", b"another's")
    before = bucket.names()
    for name, words in [("data.zarr", "holds a dataset"), ("other.zarr", "other than Zarr")]:
        with pytest.raises(FileExistsError, match=words):
            save(bucket, {"a": torch.ones(1)}, name, atomic=False)
    assert bucket.names() == before
    save(bucket, {"a": torch.ones(1)}, "data.zarr", atomic=False, overwrite=True)
    assert not any("t2m" in name for name in bucket.names())


@buckets.only("azure")
def test_the_stand_ins_and_the_program_save_to_buckets(bucket, tmp_path):
    state, access = state_of(800), {"storage_options": bucket.options}
    tensorduct.torch.save({"state": state, "epoch": 3}, f"{bucket.url}/a.pt", **access)
    assert torch.load(io.BytesIO(bucket.get("a.pt")))["epoch"] == 3
    tensorduct.safetensors.save_file(state, f"{bucket.url}/b", **access)
    assert_same(safetensors.torch.load(bucket.get("b")), state)
    tensorduct.save(state, tmp_path / "c.pt")
    options = bucket.options
    target = f"{bucket.url}/c.safetensors?{options.pop('sas_token')}"
    done = subprocess.run(
        [PROGRAM, "convert", tmp_path / "c.pt", target],
        env=os.environ | {"TENSORDUCT_TARGET_OPTIONS": json.dumps(options)},
        capture_output=True,
        text=True,
    )
    assert done.stdout.startswith(f"{bucket.url}/c.safetensors: wrote 5 tensors"), done.stderr
    assert_same(safetensors.torch.load(bucket.get("c.safetensors")), state)
    for wrong in [{"metadata": 1}, {"compress": True}, {"format": "none"}]:
        with pytest.raises(tensorduct.ArgumentError, match=r"c\.safetensors: "):
            tensorduct.save(state, target, storage_options=options, **wrong)


@buckets.only("minio")
def test_credentials_are_renewed_during_an_upload(bucket):
    given = []

    def answer(request, send):
        if "partNumber=2" in request.path and len(given) == 1:
            return Answer(400, b"<Error><Code>ExpiredToken</Code></Error>")
        return send()

    def options():
        given.append(None)
        return relayed.options | {"headers": {"x-round": str(len(given))}}

    state = state_of(6 * MIB)
    with bucket.relay(answer) as relayed:
        tensorduct.save_async(state, f"{bucket.url}/a.pt", storage_options=options).result()
    assert len(given) == 2
    assert_same(load(bucket, "a.pt"), state)


@buckets.only("minio")
def test_only_the_request_that_makes_an_object_sets_its_properties(bucket):
    with bucket.relay() as relayed:
        options = relayed.options | {"headers": {"x-amz-meta-run": "7"}}
        tensorduct.save(state_of(6 * MIB), f"{bucket.url}/a.pt", storage_options=options)
    assert [each.method for each in relayed.requests if "x-amz-meta-run" in each.headers] == [
        "POST"
    ]
    assert bucket.client.get("a.pt").attributes["run"] == "7"
