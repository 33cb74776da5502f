"""The manual's snippets run, its links lead somewhere, and its references leave nothing out."""

import os
import re
import shlex
import sys

import doc_scene
import frozen
import imitated_hub
import pytest
import safetensors.torch
import torch
from samples import BUILD, ROOT, driver_environment, program, run, run_python

import tensorduct

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
# Each of these pages starts with a whole Python program.
GUIDES = "loading", "serving", "checkpoints", "swapping", "zarr", "cloud", "converting", "raw-files"
GUIDES += "saving", "datasets", "background-saves", "distributed-checkpoints", "xarray"
GUIDES += ("netcdf",)
GUIDES += ("writing-arrays",)
HUB_PROGRAMS = {"README-0", "hub-0"}
PROGRAMS = {*HUB_PROGRAMS, "offloading-0", "trainers-0", *(f"{guide}-0" for guide in GUIDES)}
# The other snippets' URLs and absolute paths are replaced by files in the current folder.
NEARBY = {
    "s3://bucket/": "",
    "abfs://container/": "",
    "openai-community/gpt2": "Llama-3-8B",
    "google/ddpm-cifar10-32": "pipeline",
    "/nvme/": "",
    "/data": ".",
    "/a/folder/on/the/nvme": ". --size 4M",
}


def snippets(language):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(
            re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)
        )
    ]


def made_local(code):
    for far, near in NEARBY.items():
        code = code.replace(far, near)
    assert "://" not in code
    return re.sub(r"\bcuda\b(:\d)?(?!\.)", "cuda:0" if torch.cuda.is_available() else "cpu", code)


@pytest.fixture
def scene(tmp_path, monkeypatch, configure, no_cloud_settings):
    monkeypatch.chdir(tmp_path)
    yield doc_scene.names(doc_scene.write_files())
    tensorduct.trim()  # waits for the saves, before their folder goes


@pytest.mark.parametrize("code", [each for each in snippets("python") if each.id in PROGRAMS])
def test_a_guides_program_runs_in_an_empty_folder(code, tmp_path, monkeypatch, no_cloud_settings):
    monkeypatch.chdir(tmp_path)
    if "init_process_group" in code:  # with what torchrun gives a lone rank
        rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
        run_python(code, **rank, **address)
    elif "hf://" in code:
        with imitated_hub.serving_hub() as hub:
            weights = safetensors.torch.save({"pooler.dense.bias": torch.ones(384)})
            hub.push(
                {"model.safetensors": weights}, "models/sentence-transformers/all-MiniLM-L6-v2"
            )
            monkeypatch.setenv("HF_ENDPOINT", hub.url)
            exec(code, {})
    else:
        exec(code, {})


@pytest.mark.models
@pytest.mark.parametrize("code", [each for each in snippets("python") if each.id in HUB_PROGRAMS])
def test_a_guides_program_runs_on_the_hub_itself(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python(code, HF_HUB_CACHE=str(tmp_path))


@pytest.mark.parametrize("code", [each for each in snippets("python") if each.id not in PROGRAMS])
def test_a_python_snippet_runs(code, scene):
    if "needs CuPy" in code and torch.cuda.is_available():
        pytest.importorskip("cupy")
    if "tensorduct.diffusers" in code:
        doc_scene.write_pipeline()
    if "deepspeed.install()" in code:  # which cannot be undone
        pytest.importorskip("deepspeed")
        run_python(code)
    elif "group=group" in code:
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            exec(made_local(code), scene | {"group": torch.distributed.group.WORLD})
        finally:
            torch.distributed.destroy_process_group()
    else:
        exec(made_local(code), scene)


@pytest.mark.long
def test_the_programs_commands_run(scene):
    lines = [line for each in snippets("sh") for line in each.values[0].splitlines()]
    commands = {line for line in lines if line.startswith("tensorduct ")}
    commands -= {line for line in commands if "--require" in line}  # of the machine
    assert len(commands) > 4
    for command in sorted(commands):
        program(*shlex.split(made_local(command), comments=True)[1:])


AROUND_C = """
#include <stdio.h>
#include <tensorduct.h>
int main(void) {
    duct_error error;
    duct_buffer *buffer;
    duct_checkpoint *checkpoint;
    uint64_t nbytes = 2048;
    if (duct_buffer_create(DUCT_MEMORY_CUDA, 0, 32 << 20, &buffer, &error) ||
        duct_checkpoint_open("w.safetensors", NULL, &checkpoint, &error))
        return 1;
    void *on_gpu = duct_buffer_data(buffer), *fused = on_gpu, *stream = NULL;
    (void)fused, (void)stream, (void)nbytes;
    {%s}
    return 0;
}"""


@pytest.mark.parametrize("code", snippets("c"))
def test_a_c_snippet_runs(code, scene, tmp_path):
    flags = ["-std=c11", "-Wall", "-Werror", f"-I{ROOT}/include", f"-L{BUILD}"]
    flags += ["-ltensorduct", f"-Wl,-rpath,{BUILD}"]
    tensorduct.save({"w": torch.zeros(4096, 1024)}, "w.safetensors", durable=False)
    source = code if "int main" in code else AROUND_C % code
    run("cc", "-xc", "-", *flags, "-o", "snippet", input=source)
    assert run(tmp_path / "snippet", env=os.environ | driver_environment("double")).stderr == ""


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", re.sub("```.*?```", "", page.read_text(), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub("```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def frozen_names(pattern):
    return [found.groups() for fact in frozen.recorded() if (found := re.fullmatch(pattern, fact))]


def test_the_python_reference_has_every_name_and_keyword():
    reference = (ROOT / "docs/python.md").read_text()
    names = {name for (name,) in frozen_names(r"Python tensorduct\.(\w+)")}
    assert len(names) > 30
    assert {name for name in names if not re.search(rf"[`.]{name}`", reference)} == set()
    members = frozen_names(r"Python tensorduct\.(?!Future)[A-Z]\w+\.([a-z]\w*)")
    assert {name for (name,) in members if not re.search(rf"[`.]{name}\b", MANUAL)} == set()
    calls = (
        signature
        for name, signature in frozen.recorded().items()
        if re.match(r"Python tensorduct\.([A-Z]|\w+$)", name) and signature[0] == "("
    )
    keywords = {word for signature in calls for word in re.findall(r"(\w+)=", signature)}
    assert {word for word in keywords if not re.search(rf"`{word}[`=]|\b{word}=", MANUAL)} == set()


def test_every_setting_and_flag_is_in_its_reference_and_the_man_page():
    man_page = (ROOT / "docs/tensorduct.1").read_text().replace("\\-", "-")
    for name in vars(tensorduct.settings()):
        variable = f"TENSORDUCT_{name.upper()}"
        assert f"| `{name}` | `{variable}` |" in (ROOT / "docs/settings.md").read_text()
        assert variable in man_page
    options = re.findall(r"^\.BI? (--\S+).*\n\((.*)\)$", man_page, re.MULTILINE)
    described = {(command, flag) for flag, commands in options for command in commands.split(", ")}
    assert described == set(frozen_names(r"flag (\w+) (\S+)"))
    reference = (ROOT / "docs/command-line.md").read_text()
    assert {flag for _, flag in described if flag not in reference} == set()


def test_the_tables_and_the_chart_show_the_recorded_figures(tmp_path):
    def labels(picture):
        return re.findall(r">([^<]+)</text>", picture.read_text())

    pytest.importorskip("matplotlib")
    run(sys.executable, ROOT / "bench/report.py", "--docs", tmp_path)
    hint, page = "`make bench-report` redraws it", "benchmarks.md"
    assert (ROOT / "docs" / page).read_text() == (tmp_path / page).read_text(), hint
    assert "tensorduct" in labels(tmp_path / "speed.svg")
    assert labels(ROOT / "docs/speed.svg") == labels(tmp_path / "speed.svg"), hint
