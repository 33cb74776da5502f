"""A conversion between model folders gives a folder that works."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import servers
import torch
from samples import described, program

import tensorduct

CONFIG = """{
\t"note": "\\"dtype\\": \\"float32\\" é", "big": 1000000000000000019884624838656,
\t"torch_dtype" : "%s", "text_config": {"dtype":"%s"}, "quantization_config":{"dtype":"float64"}\r
}"""
OTHERS = {"tokenizer.json": b"{}", "spiece.model": b"\0\xff", "merges.txt": b"", "code.py": b"#"}
STATE = {"a.weight": torch.arange(3000.0).view(3, -1), "step": torch.arange(3)}


def files_of(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir() if each.is_file()}


def companions(dtype="float32"):
    return OTHERS | {"config.json": (CONFIG % (dtype, dtype)).encode()}


@pytest.fixture
def source(tmp_path):
    """As in the hub's cache, the files are links."""
    folder = tmp_path / "source"
    tensorduct.save(STATE, f"{folder}/", max_shard_size=12000)
    for name, contents in (companions() | {"trainer_state.json": b"{}"}).items():
        (tmp_path / name).write_bytes(contents)
        (folder / name).symlink_to(tmp_path / name)
    return folder


def test_a_compressed_folder_loads_and_converts_back(source, tmp_path):
    small, back = tmp_path / "small", tmp_path / "back"
    program("convert", source, f"{small}/", "--compress")
    assert files_of(small) == companions()
    assert sorted(os.listdir(small)) == sorted([*companions(), "model.zarr"])
    into = {name: torch.zeros_like(each) for name, each in STATE.items()}
    tensorduct.load_into(small, into)
    for found in tensorduct.load(small), dict(tensorduct.stream(small)), into:
        assert described(found) == described(STATE)
    tensorduct.convert(small, f"{back}/")
    assert files_of(back).keys() == {*companions(), "model.safetensors"}
    assert described(tensorduct.load(back)) == described(STATE)


@pytest.mark.parametrize("compress", [False, True])
def test_the_configuration_follows_each_cast(source, tmp_path, compress):
    for dtype in "bfloat16", "float16":
        tensorduct.convert(source, f"{tmp_path}/out/", dtype=dtype, compress=compress)
        assert companions(dtype).items() <= files_of(tmp_path / "out").items()
        assert tensorduct.open(tmp_path / "out")["a.weight"].dtype == dtype


def test_a_cast_in_place_replaces_the_link_and_not_its_target(source, tmp_path):
    tensorduct.convert(source, source, dtype="bfloat16")
    assert companions("bfloat16").items() <= files_of(source).items()
    assert (tmp_path / "config.json").read_bytes() == companions()["config.json"]


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_a_different_file_is_kept(source, tmp_path, name, compress):
    out = tmp_path / "out"
    tensorduct.save({"old": torch.ones(1)}, f"{out}/", compress=compress)
    (out / name).write_text('{"mine": 1}')
    before = files_of(out)
    with pytest.raises(tensorduct.ArgumentError, match=f"out: its {name} differs"):
        tensorduct.convert(source, out, compress=compress)
    assert (files_of(out), list(tensorduct.open(out))) == (before, ["old"])
    tensorduct.convert(source, out, compress=compress, overwrite=True)
    assert companions().items() <= files_of(out).items()
    assert described(tensorduct.load(out)) == described(STATE)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "other.pt"])
def test_compressed_weights_are_never_hidden(source, tmp_path, name):
    (out := tmp_path / "out").mkdir()
    tensorduct.save({"old": torch.ones(1)}, out / name)
    with pytest.raises(tensorduct.ArgumentError, match=f"would take its {name}"):
        tensorduct.convert(source, out, compress=True)
    assert os.listdir(out) == [name]


def test_later_weights_win_over_compressed_ones(source, tmp_path):
    out = tmp_path / "out"
    tensorduct.convert(source, f"{out}/", compress=True)
    tensorduct.convert(out, out, dtype="float16")
    assert tensorduct.open(out).format == "safetensors"
    assert companions("float16").items() <= files_of(out).items()


@pytest.mark.parametrize(
    ("name", "config", "weights"),
    [
        ("config.json", {"_diffusers_version": "1"}, "diffusion_pytorch_model.safetensors"),
        ("adapter_config.json", {}, "adapter_model.safetensors"),
    ],
)
def test_the_weights_get_the_name_that_the_sources_library_reads(tmp_path, name, config, weights):
    (tmp_path / name).write_text(json.dumps(config))
    tensorduct.save(STATE, tmp_path / weights)
    tensorduct.convert(tmp_path, f"{tmp_path}/out/")
    assert sorted(os.listdir(tmp_path / "out")) == sorted([name, weights])


def test_a_missing_dtype_is_added_once(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t", "part": {"dtype": null}}')
    tensorduct.save(STATE, tmp_path)
    for dtype in "float16", "bfloat16":
        tensorduct.convert(tmp_path, f"{tmp_path}/out/", dtype=dtype)
        members = json.loads((tmp_path / "out/config.json").read_text(), object_pairs_hook=list)
        assert members == [
            ("torch_dtype", dtype),
            ("model_type", "t"),
            ("part", [("dtype", dtype)]),
        ]


@pytest.mark.filterwarnings("ignore:.*the conversion leaves out")
def test_modules_templates_and_an_adapter_come_along(source, tmp_path):
    names = ["1_Pooling/config.json", "additional_chat_templates/a.jinja"]
    (source / "modules.json").write_text('[{"path": ""}, {"path": "1_Pooling"}]')
    names += ["adapter_config.json", "adapter_model.bin"]
    for name in [*names, "checkpoint-1/config.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    with pytest.raises(tensorduct.ArgumentError, match="merge the adapter"):
        tensorduct.convert(source, f"{tmp_path}/out/", compress=True)
    tensorduct.convert(source, f"{tmp_path}/out/")
    assert [(tmp_path / "out" / name).read_text() for name in names] == names
    assert not (tmp_path / "out/checkpoint-1").exists()
    assert (tmp_path / "out/modules.json").read_text() == (source / "modules.json").read_text()


@pytest.mark.filterwarnings("ignore:.*the conversion leaves out")
def test_only_the_subfolders_that_modules_json_names_come_along(source, tmp_path):
    wanted = ["pool/config.json", "1_Router/query/config.json", "parts/dense/model.bin"]
    others = ["10_epoch/optimizer.pt", "parts/old/model.bin", ".git/config", "../beside/a.json"]
    for name in wanted + others:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    beside = source.parent / "beside"
    (source / "link").symlink_to(beside)
    (source / "pool/circle").symlink_to(source)
    paths = ["", ".", "./pool/", "1_Router", "parts//dense", "absent", "config.json", ".git"]
    paths += ["..", "../beside", "pool/../../beside", str(beside), "/10_epoch", "link", 7, None]
    modules = [*({"path": path} for path in paths), {}, "10_epoch", None]
    (source / "modules.json").write_text(json.dumps(modules))
    out = tmp_path / "deep/out"
    out.mkdir(parents=True)
    tensorduct.convert(source, f"{out}/")
    nested = [each for each in out.glob("*/**/*") if each.is_file()]
    assert sorted(str(each.relative_to(out)) for each in nested) == sorted(wanted)
    assert [(out / name).read_text() for name in wanted] == wanted
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("modules", [None, "", "[{", '{"path": "1_Pooling"}'])
@pytest.mark.filterwarnings("ignore:.*the conversion leaves out")
def test_a_numbered_subfolder_is_no_module_by_its_name_alone(source, tmp_path, modules):
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text("{}")
    if modules is not None:
        (source / "modules.json").write_text(modules)
    tensorduct.convert(source, f"{tmp_path}/out/")
    assert not (tmp_path / "out/1_Pooling").exists()


def test_an_adapter_does_not_replace_its_base(source):
    (adapter := source / "checkpoint-1").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    tensorduct.save({"base_model.lora_A": torch.ones(1)}, adapter)
    with pytest.raises(tensorduct.ArgumentError, match="the source is a peft adapter"):
        tensorduct.convert(adapter, source)
    assert described(tensorduct.load(source)) == described(STATE)


def test_two_models_converted_at_once_do_not_mix(tmp_path):
    for name in "ab":
        tensorduct.save({name: torch.ones(1 << 20)}, f"{tmp_path}/{name}/")
        for file in "config.json", "tokenizer.json":
            (tmp_path / name / file).write_text(name)
    with ThreadPoolExecutor() as pool:
        for out in (tmp_path / str(number) for number in range(10)):
            calls = [pool.submit(tensorduct.convert, tmp_path / name, f"{out}/") for name in "ab"]
            (name,) = (name for name, call in zip("ab", calls, strict=True) if not call.exception())
            assert list(tensorduct.open(out)) == [name]
            assert {(out / file).read_text() for file in ("config.json", "tokenizer.json")} == {
                name
            }


def test_a_cast_that_would_hide_compressed_weights_may_not_overflow(tmp_path):
    tensorduct.save({"w": torch.tensor([1e6])}, tmp_path, compress=True)
    with pytest.raises(tensorduct.Error, match="float16"):
        tensorduct.convert(tmp_path, tmp_path, dtype="float16")
    assert tensorduct.load(tmp_path)["w"] == 1e6


def test_a_named_file_gets_only_the_weights(source, tmp_path):
    (out := tmp_path / "out").mkdir()
    tensorduct.convert(source, out / "model.safetensors")
    assert os.listdir(out) == ["model.safetensors"]


def model(folder, *names, weights="model.safetensors"):
    """Each file but the JSON ones holds its own path."""
    folder.mkdir(exist_ok=True)
    tensorduct.save({folder.name: torch.ones(2)}, folder / weights)
    texts = {"config.json": '{"torch_dtype": "float32"}', "modules.json": '[{"path": "2_Dense"}]'}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(texts.get(name, "{}" if ".json" in name else f"{folder}/{name}"))
    return folder


def tree(folder):
    files = (each for each in folder.rglob("*") if each.is_file())
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


@pytest.mark.parametrize(
    ("listing", "old", "new"),
    [
        ("modules.json", "2_Dense/model.safetensors", "2_Dense/pytorch_model.bin"),
        ("modules.json", "2_Dense/a/model.safetensors.index.json", "2_Dense/a/pytorch_model.bin"),
        ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    ],
)
def test_the_parts_of_two_models_do_not_mix(tmp_path, listing, old, new):
    first = model(tmp_path / "m", "config.json", listing, old)
    second = model(tmp_path / "n", "config.json", listing, new)
    plain = model(tmp_path / "plain", "config.json")
    (out := tmp_path / "out").mkdir()
    for _ in range(2):
        tensorduct.convert(first, out)
    for source, overwrite in (second, False), (plain, False), (plain, True):
        with pytest.raises(tensorduct.ArgumentError, match=f"out: .* {old}"):
            tensorduct.convert(source, out, overwrite=overwrite)
        assert tree(out) == tree(first)
    tensorduct.convert(second, out, overwrite=True)
    assert tree(out) == tree(second)


def test_a_base_with_an_adapter_is_finished_by_a_second_run_and_cast_in_place(tmp_path):
    source = model(tmp_path / "m", "config.json", "adapter_config.json", "adapter_model.bin")
    tensorduct.convert(source, f"{tmp_path}/out/")
    (tmp_path / "out/model.safetensors").unlink()  # as a kill before the commit leaves it
    tensorduct.convert(source, tmp_path / "out")
    assert tree(tmp_path / "out") == tree(source)
    tensorduct.convert(source, source, dtype="float16")
    assert tensorduct.open(source)["m"].dtype == "float16"


def test_what_is_left_out_is_named(source, tmp_path):
    left = ["parts/old/a", "sparse_linear.pt", "unet/config.json", "vision_head.safetensors"]
    for name in [*left, "parts/dense/model.bin", "training_args.bin", ".git/config", "logo.png"]:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    (source / "modules.json").write_text('[{"path": "parts/dense"}, {"path": "empty"}]')
    (source / "empty").mkdir()
    expected = "leaves out parts/old/, sparse_linear.pt, unet/, vision_head.safetensors"
    with pytest.warns(UserWarning, match=f"source: the conversion {expected}$"):
        tensorduct.convert(source, f"{tmp_path}/out/")
    assert f"{expected}\n".encode() in program("convert", source, tmp_path / "out").stderr


@pytest.mark.filterwarnings("error")
def test_a_whole_conversion_gives_no_warning(source, tmp_path):
    tensorduct.convert(source, f"{tmp_path}/small/", compress=True)
    for _ in range(2):
        tensorduct.convert(tmp_path / "small", f"{tmp_path}/small/back/")


def test_the_licence_and_the_card_come_along(tmp_path):
    source = model(tmp_path / "m", "README.md", "LICENSE", "LICENSE-MODEL", "Notice.md")
    tensorduct.convert(source, f"{tmp_path}/new/")
    assert tree(tmp_path / "new") == tree(source)
    out = model(tmp_path / "out", "README.md")
    card = {"README.md": tree(out)["README.md"]}
    tensorduct.convert(source, out)
    assert tree(out) == tree(source) | card
    tensorduct.convert(source, out, overwrite=True)
    assert tree(out) == tree(source)


def test_a_pipeline_is_refused(tmp_path):
    source = model(tmp_path / "m", "model_index.json", "unet/a.bin", weights="sd.safetensors")
    with pytest.raises(tensorduct.ArgumentError, match=r"pipeline.*folder of each of its parts"):
        tensorduct.convert(source, f"{tmp_path}/out/")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("named", ["", "model.zarr"])
def test_compressed_weights_are_replaced_in_place(source, tmp_path, named):
    small = tmp_path / "small"
    tensorduct.convert(source, f"{small}/", compress=True)
    tensorduct.convert(small / named, small, dtype="float64")
    assert sorted(os.listdir(small)) == sorted([*companions(), "model.safetensors"])
    assert companions("float64").items() <= files_of(small).items()
    assert torch.equal(tensorduct.load(small)["a.weight"], STATE["a.weight"].double())
    with pytest.raises(tensorduct.ArgumentError, match="into a new folder"):
        tensorduct.convert(small, small, compress=True)


def test_replacing_compressed_weights_removes_nothing_else(tmp_path):
    tensorduct.save(STATE, f"{tmp_path}/a/", compress=True)
    (tmp_path / "a/model.zarr/notes").write_text("mine")
    before = tree(tmp_path / "a")
    (tmp_path / "b").mkdir()
    (tmp_path / "b/model.zarr").symlink_to(tmp_path / "a/model.zarr")
    tensorduct.convert(tmp_path / "b", tmp_path / "b")
    assert (os.listdir(tmp_path / "b"), tree(tmp_path / "a")) == (["model.safetensors"], before)
    tensorduct.convert(tmp_path / "a", tmp_path / "a")
    assert tree(tmp_path / "a").keys() == {"model.safetensors", "model.zarr/notes"}


def test_a_zarr_store_is_not_taken_for_a_model_folder(source, tmp_path):
    for name in "data", "data.zarr":
        tensorduct.save({"old": torch.ones(1)}, tmp_path / name, format="zarr")
    for compress in False, True:
        with pytest.raises(tensorduct.ArgumentError, match="a Zarr store, not a model folder"):
            tensorduct.convert(source, f"{tmp_path}/data/", compress=compress)
    assert list(tensorduct.open(tmp_path / "data")) == ["old"]
    for name, overwrite in ("data", True), ("data.zarr", False):
        tensorduct.convert(source, tmp_path / name, overwrite=overwrite)
        assert described(tensorduct.load(tmp_path / name)) == described(STATE)


@pytest.mark.parametrize("names_file", [False, True])
@pytest.mark.parametrize("ending", [".safetensors", ".bin"])
@pytest.mark.parametrize(
    "stem", ["pytorch_lora_weights", "adapter_model", "diffusion_pytorch_model"]
)
def test_the_weights_keep_their_librarys_name(tmp_path, stem, ending, names_file):
    source = model(tmp_path / "m", weights=stem + ending)
    tensorduct.convert(source / (stem + ending) if names_file else source, f"{tmp_path}/out/")
    assert os.listdir(tmp_path / "out") == [f"{stem}.safetensors"]


def test_a_lora_does_not_replace_a_model(source, tmp_path):
    lora = model(tmp_path / "lora", weights="pytorch_lora_weights.safetensors")
    with pytest.raises(tensorduct.ArgumentError, match="the source is a diffusers adapter"):
        tensorduct.convert(lora, source)


@pytest.mark.parametrize("weights", ["model.safetensors", "pytorch_model.bin"])
def test_a_cast_of_a_file_into_a_folder_updates_its_configuration(tmp_path, weights):
    folder = model(tmp_path / "m", "config.json", weights=weights)
    tensorduct.convert(folder / weights, folder, dtype="float16")
    assert (folder / "config.json").read_text() == '{"torch_dtype": "float16"}'
    assert tensorduct.open(folder)["m"].dtype == "float16"


def test_the_advice_for_a_compressed_folder(source, tmp_path):
    with pytest.raises(tensorduct.ArgumentError, match=r"must exist already, or .* a final /"):
        tensorduct.convert(source, tmp_path / "out/", compress=True)
    assert b"model.zarr in a model folder" in program("convert", "--help").stdout


@pytest.mark.parametrize(
    "weights",
    [
        "model.zarr",
        "adapter_model.bin",
        "pytorch_lora_weights.bin",
        "pytorch_lora_weights.safetensors",
    ],
)
def test_a_folder_opens_on_a_server_that_cannot_list(tmp_path, need_server, weights):
    (folder := tmp_path / "root/m").mkdir(parents=True)
    tensorduct.save(STATE, folder / weights, compress=weights == "model.zarr")
    need_server("nginx")
    with servers.nginx(folder.parent) as web:
        for url in f"{web}/m/", f"{web}/m":
            assert described(tensorduct.load(url)) == described(STATE)
