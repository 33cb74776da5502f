"""A save or a conversion removes only what it was told to replace, and leaves what loads."""

import json
import os
import signal
import struct
import subprocess
import tempfile
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import load_file, save_file
from samples import BUILD, contents_of, faults_environment, held_by, program, run_python
from stand_in_servers import Files, serving

import tensorduct
import tensorduct.dcp

OLD = {name: numpy.zeros(9, "f4") for name in "ab"}
NEW = {name: numpy.ones(9, "f4") for name in "ab"}
FORMS = {"file": {}, "set": {"max_shard_size": 1}}
ACL = "system.posix_acl_access"


def save(tensors, path, **options):
    tensorduct.save(tensors, path, durable=False, **options)


def files_in(folder):
    return {
        each.relative_to(folder): each.read_bytes() for each in folder.rglob("*") if each.is_file()
    }


def refuses(folder, cause, call, *arguments, **options):
    before = files_in(folder)
    with pytest.raises(tensorduct.Error, match=cause):
        call(*arguments, **options)
    assert files_in(folder) == before


# ---- Permissions ----


def acl_for(user):
    """user::rw-, user:USER:r--, group::---, mask::r--, other::---"""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *each) for each in entries)


def permissions_of(path):
    about = path.stat()
    acl = os.getxattr(path, ACL) if ACL in os.listxattr(path) else None
    return about.st_mode & 0o7777, about.st_uid, about.st_gid, acl


def restrict(path):
    os.setxattr(path, ACL, acl_for(4321))
    path.chmod(0o2750 if path.is_dir() else 0o640)
    if os.geteuid() == 0:
        os.chown(path, 1234, 5678)
    return permissions_of(path)


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("new", [*FORMS.values(), {"format": "torch"}], ids=[*FORMS, "torch"])
@pytest.mark.parametrize("old", FORMS.values(), ids=FORMS)
def test_new_files_keep_the_old_permissions(tmp_path, old, new, atomic):
    save(OLD, tmp_path, **old)
    expected = {restrict(each) for each in tmp_path.iterdir()}
    save(NEW, tmp_path, atomic=atomic, **new)
    assert {permissions_of(each) for each in tmp_path.iterdir()} == expected


def test_an_inherited_acl_does_not_open_a_replaced_file(tmp_path):
    save(OLD, tmp_path / "m.pt")
    (tmp_path / "m.pt").chmod(0o640)
    expected = permissions_of(tmp_path / "m.pt")
    os.setxattr(tmp_path, "system.posix_acl_default", acl_for(4321))
    save(NEW, tmp_path / "m.pt")
    assert permissions_of(tmp_path / "m.pt") == expected
    save(NEW, tmp_path / "new.pt")
    assert permissions_of(tmp_path / "new.pt")[3] == acl_for(4321)


def test_safetensors_are_as_private_as_the_bin_that_they_supersede(tmp_path):
    save(OLD, tmp_path, format="torch")
    expected = restrict(tmp_path / "pytorch_model.bin")
    tensorduct.convert(tmp_path, tmp_path)
    assert permissions_of(tmp_path / "model.safetensors") == expected


def test_private_chunks_stay_private_beside_public_metadata(tmp_path):
    save(OLD, tmp_path / "m.zarr")
    (tmp_path / "m.zarr/a/c.0").chmod(0o600)
    save(NEW, tmp_path / "m.zarr")
    assert (tmp_path / "m.zarr/a/c.0").stat().st_mode & 0o777 == 0o600


def test_private_shards_stay_private_beside_a_public_index(tmp_path):
    save(OLD, tmp_path, max_shard_size=1)
    (tmp_path / "model.safetensors.index.json").chmod(0o644)
    (tmp_path / "model-00002-of-00002.safetensors").chmod(0o600)
    save(NEW, tmp_path, max_shard_size=1)
    assert [each.stat().st_mode & 0o777 for each in sorted(tmp_path.iterdir())] == [
        0o600,
        0o600,
        0o644,
    ]


@pytest.mark.parametrize("atomic", [True, False])
def test_each_zarr_node_keeps_its_permissions(tmp_path, atomic):
    path = tmp_path / "m.zarr"
    save(OLD, path)
    for each in [path, *path.rglob("*")]:
        restrict(each)
    (path / "b").chmod(0o700)
    expected = {each: permissions_of(each) for each in [path, *path.rglob("*")]}
    save(NEW | {"c": NEW["a"]}, path, atomic=atomic)
    assert {each: permissions_of(each) for each in expected} == expected
    assert permissions_of(path / "c") == expected[path]
    assert permissions_of(path / "c/c.0") == expected[path / "zarr.json"]


def test_nobody_else_sees_a_save_in_progress(tmp_path):
    save(OLD, tmp_path / "source.pt")
    killed = faults_environment(at=4)
    program("convert", tmp_path / "source.pt", tmp_path / "m.pt", status=-9, env=killed)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.glob(".tensorduct-*")] == [0o700]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a second user")
def test_a_group_that_cannot_be_kept_passes_on_no_rights():
    with tempfile.TemporaryDirectory() as anyones:
        run_python(
            """
import os, sys, numpy, tensorduct
os.chdir(sys.argv[1])
os.chmod(".", 0o777)
tensorduct.save({"old": numpy.ones(1)}, "m.pt")
os.chown("m.pt", 65534, 5678)
os.chmod("m.pt", 0o664)
os.setgroups([])
os.setegid(65534)
os.seteuid(65534)
tensorduct.save({"new": numpy.ones(1)}, "m.pt")""",
            anyones,
        )
        about = os.stat(f"{anyones}/m.pt")
        assert (about.st_gid, about.st_mode & 0o777) == (65534, 0o644)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_distributed_checkpoint_keeps_its_permissions(tmp_path):
    state = {"w": torch.ones(3), "rates": [0.1]}
    dcp.save(state, storage_writer=tensorduct.dcp.FileSystemWriter(tmp_path))
    expected = {restrict(each) for each in tmp_path.iterdir()}
    dcp.save(state, storage_writer=tensorduct.dcp.FileSystemWriter(tmp_path))
    assert len(os.listdir(tmp_path)) == 3
    assert {permissions_of(each) for each in tmp_path.iterdir()} == expected


def test_the_dcp_writer_takes_no_url_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = tensorduct.dcp.FileSystemWriter("s3://bucket/step-1")
    assert writer.path == "s3://bucket/step-1"
    with pytest.raises(tensorduct.ArgumentError, match="gs://: pathlib drops one of the slashes"):
        writer.reset(Path("gs://bucket/step-1"))
    refused = pytest.raises(dcp.CheckpointException, match="can only be read")
    with serving(Files(tmp_path)) as server, refused:
        dcp.save({"w": torch.ones(2)}, checkpoint_id=f"{server.url}/a", storage_writer=writer)
    assert not os.listdir(tmp_path)


# ---- Model folders ----

NAMES = [
    ("model.safetensors", "pytorch_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("pytorch_lora_weights.safetensors", "pytorch_lora_weights.bin"),
]


@pytest.mark.parametrize("names", NAMES, ids=lambda names: names[0])
@pytest.mark.parametrize("old", FORMS.values(), ids=FORMS)
def test_a_save_takes_the_name_that_the_folder_uses(tmp_path, names, old):
    save(OLD, tmp_path / names[0], **old)
    save(NEW, tmp_path)
    assert os.listdir(tmp_path) == [names[0]]
    assert held_by(tmp_path) == contents_of(load_file(tmp_path / names[0])) == contents_of(NEW)
    save(NEW, tmp_path / names[0], **old)
    save(OLD, tmp_path, format="torch")
    assert os.listdir(tmp_path) == [names[1]]
    assert held_by(tmp_path) == contents_of(OLD)
    save(NEW, tmp_path)
    assert held_by(tmp_path) == held_by(tmp_path / names[0]) == contents_of(NEW)


@pytest.mark.parametrize(
    ("file", "text", "name"),
    [
        ("config.json", '{"_diffusers_version": "0.30.0"}', NAMES[1][0]),
        ("adapter_config.json", "{}", NAMES[2][0]),
        ("config.json", "not JSON", NAMES[0][0]),
    ],
)
def test_without_weights_the_configuration_tells(tmp_path, file, text, name):
    (tmp_path / file).write_text(text)
    save(NEW, tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted([file, name])


def test_transformers_loads_each_save_into_its_folder(tmp_path):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, n_positions=4)
    model = transformers.GPT2Model(config)
    model.save_pretrained(tmp_path, max_shard_size=500)
    small = {"max_shard_size": 500}
    for options in {"format": "torch"}, small, {}, small | {"format": "torch"}, {}, small:
        torch.nn.init.normal_(model.wte.weight)
        save(model, tmp_path, **options)
        loaded = transformers.GPT2Model.from_pretrained(tmp_path)
        assert torch.equal(loaded.wte.weight, model.wte.weight)
        assert torch.equal(tensorduct.load(tmp_path)["wte.weight"], model.wte.weight)


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ([NAMES[0][0], NAMES[2][0]], {}, "either could be meant"),
        (["other.safetensors"], {"format": "torch"}, "would take its other.safetensors"),
        ([NAMES[2][0]], {"max_shard_size": 1}, "peft reads .* only as one file"),
        ([NAMES[1][0]], {"max_shard_size": 1, "format": "torch"}, "diffusers reads .* one file"),
        (["model_index.json"], {}, "a diffusers pipeline"),
        (["zarr.json"], {"format": "torch"}, "would take its Zarr arrays"),
        (["refs", "snapshots"], {}, "would take its snapshot"),
    ],
)
def test_a_save_that_the_folder_would_not_load_is_refused(tmp_path, files, options, cause):
    for name in files:
        save_file(OLD, tmp_path / name)
    refuses(tmp_path, cause, save, NEW, tmp_path, **options)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_diffusers_takes_a_whole_set_before_the_single_file(tmp_path, form):
    single = tmp_path / NAMES[1][0]
    save(NEW, single, max_shard_size=1)
    save_file(OLD, single)
    assert held_by(tmp_path) == contents_of(NEW)
    tensorduct.convert(tmp_path, tmp_path, **form)
    assert held_by(tmp_path) == held_by(single) == contents_of(NEW)
    save(NEW, single, max_shard_size=1)
    for each in tmp_path.glob("*-of-*"):
        each.unlink()
    save_file(OLD, single)
    assert held_by(tmp_path) == contents_of(OLD)


@pytest.mark.parametrize("name", ["q.weight", "base_model.model.q.base_layer.weight"])
def test_a_whole_model_does_not_replace_an_adapter(tmp_path, name):
    save({"base_model.model.q.lora_A.weight": OLD["a"]}, tmp_path / NAMES[2][0])
    refuses(tmp_path, "holds a peft adapter", save, {name: NEW["a"]}, tmp_path)
    save({"base_model.model.v.lora_A.weight": NEW["a"]}, tmp_path)
    assert list(load_file(tmp_path / NAMES[2][0])) == ["base_model.model.v.lora_A.weight"]


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module."])
def test_a_wrappers_names_do_not_replace_a_librarys_weights(tmp_path, prefix):
    wrapped = {prefix + name: each for name, each in NEW.items()}
    save(wrapped, tmp_path)
    (tmp_path / "config.json").write_text("{}")
    refuses(tmp_path, "save the model within the wrapper", save, wrapped, tmp_path)
    save(wrapped, tmp_path, overwrite=True)


def test_a_configuration_that_names_other_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"transformers_weights": "w.safetensors"}))
    refuses(tmp_path, r"has transformers load w\.safetensors", save, NEW, tmp_path)


# ---- Conversions onto their source ----


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_in_place_needs_an_atomic_save(tmp_path, form, name):
    save(OLD, tmp_path, **form)
    path = tmp_path / name
    refuses(tmp_path, "removed before it is read", tensorduct.convert, path, path, atomic=False)
    tensorduct.convert(path, path, dtype="float16")
    assert os.listdir(tmp_path) == ["model.safetensors"]
    assert load_file(tmp_path / "model.safetensors")["a"].dtype == "float16"


@pytest.mark.parametrize("atomic", [True, False])
def test_merging_shards_beside_them_spares_them(tmp_path, atomic):
    save(OLD, tmp_path, max_shard_size=1)
    before = files_in(tmp_path)
    tensorduct.convert(tmp_path, tmp_path / "model.safetensors", dtype="float16", atomic=atomic)
    tensorduct.convert(tmp_path, tmp_path / "model.safetensors", dtype="float16")
    assert files_in(tmp_path).items() > before.items()
    assert tensorduct.open(tmp_path)["a"].dtype == "float16"


@pytest.mark.parametrize(
    ("old", "source", "target", "options"),
    [
        ("set", "model-00001-of-00002.safetensors", "", {}),
        ("set", "", "model.safetensors", FORMS["set"]),
        ("file", "", "model.safetensors", FORMS["set"]),
        ("file", "model.safetensors", "model.safetensors.index.json", {}),
        ("file", "model.safetensors", "", {"format": "torch"}),
    ],
)
def test_a_source_that_the_target_does_not_name_stays(tmp_path, old, source, target, options):
    save(OLD, tmp_path, **FORMS[old])
    paths = tmp_path / source, tmp_path / target
    refuses(tmp_path, "it would remove .*, of its source", tensorduct.convert, *paths, **options)


def test_a_set_is_not_converted_onto_one_of_its_shards(tmp_path):
    save(OLD, tmp_path, max_shard_size=1)
    shard = tmp_path / "model-00001-of-00002.safetensors"
    refuses(tmp_path, "one of its source's files", tensorduct.convert, tmp_path, shard)


def test_in_place_loses_no_value_and_no_entry_of_the_index(tmp_path):
    save({"a": numpy.array([1, numpy.inf, 1e5], "f4"), "b": OLD["b"]}, tmp_path, max_shard_size=1)
    refuses(
        tmp_path, "100000 is too large", tensorduct.convert, tmp_path, tmp_path, dtype="float16"
    )
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(index.read_text().replace('"total_size"', '"run": 7, "total_size"'))
    refuses(tmp_path, "metadata of its own in its index", tensorduct.convert, tmp_path, tmp_path)


@pytest.mark.parametrize("name", ["m.safetensors", "m.pt.index.json", "m.zarr"])
def test_in_place_does_not_undo_a_save_made_meanwhile(tmp_path, name):
    path = tmp_path / name
    save(OLD, path)
    command = [BUILD / "tensorduct", "convert", path, path, "--route=auto"]
    last_write = "zarr.json" if path.suffix == ".zarr" else "reserve"
    environment = os.environ | faults_environment(last_write, -1)
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as slow:
        os.waitpid(slow.pid, os.WUNTRACED)
        save(NEW, path)
        while slow.poll() is None:
            slow.send_signal(signal.SIGCONT)
            time.sleep(0.005)
        assert "the source has changed" in slow.stderr.read()
    assert held_by(path) == contents_of(NEW)


def test_a_conversion_says_what_it_leaves_out(tmp_path):
    torch.save({"model": {"w": torch.ones(2)}, "step": 1000}, tmp_path / "state.pt")
    with pytest.warns(UserWarning, match="state.pt: it holds more than a flat dictionary"):
        tensorduct.convert(tmp_path / "state.pt", tmp_path / "flat.pt")
    assert (
        b"it holds more" in program("convert", tmp_path / "state.pt", tmp_path / "flat.pt").stderr
    )


def test_in_place_drops_no_training_state(tmp_path):
    path = tmp_path / "state.pt"
    torch.save({"model": {"w": torch.ones(2)}, "step": 1000}, path)
    (tmp_path / "latest.pt").symlink_to(path)
    for source in path, tmp_path / "latest.pt":
        refuses(tmp_path, "replacing it would lose", tensorduct.convert, source, path)
    torch.save({"w": torch.ones(2)}, path)
    program("convert", path, path, "--dtype", "float16")
    assert torch.load(path)["w"].dtype == torch.float16


# ---- Only for a checkpoint that opens ----


def nested(depth):
    state = {"w": torch.ones(1)}
    for _ in range(depth):
        state = {"k" * 700: state}
    return state


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize(
    ("name", "make", "options", "cause"),
    [
        (os.fsdecode(b"caf\xe9.pt"), lambda: NEW, FORMS["set"], "its name is not UTF-8"),
        ("n" * 240 + ".pt", lambda: NEW, FORMS["set"], "File name too long"),
        ("m.pt", lambda: nested(100), {}, "could not be loaded again"),
    ],
    ids=["not UTF-8", "long shard names", "long tensor name"],
)
def test_what_would_not_open_replaces_nothing(tmp_path, name, make, options, cause, atomic):
    save(OLD, tmp_path / name)
    refuses(tmp_path, cause, save, make(), tmp_path / name, atomic=atomic, **options)


def test_what_is_over_the_readers_limits_replaces_nothing(tmp_path):
    save(OLD, tmp_path / "m.zarr")
    save(OLD, tmp_path)
    long_names = {"x" * 60000 + str(number): OLD["a"] for number in range(1700)}
    refuses(tmp_path, "index would be over the limit", save, long_names, tmp_path, **FORMS["set"])
    log = {"log": "x" * 100_000_000}
    refuses(tmp_path, "would be over the limit", save, NEW, tmp_path / "m.zarr", metadata=log)
