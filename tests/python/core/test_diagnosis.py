"""`doctor` and `bench`, on this machine and on pretended ones."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
from samples import (
    BUILD,
    GDS_MACHINE,
    ROOT,
    driver_environment,
    file_system_of,
    gds_environment,
    libcufile_environment,
)

ROUTES = ["cached", "uncached", "cufile", "fgds"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "LD_LIBRARY_PATH": ""}


def program(*words, env=None, **options):
    command = [BUILD / "tensorduct", *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | (env or {}), **options
    )


def findings(*words, **options):
    done = program(*words, "--json", **options)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)


def summary(route):
    return route["available"], route["dma"], route["code"]


def steps(found):
    return [step["code"] for step in found["next_steps"]]


def test_doctor_is_useful_with_no_gpu(tmp_path):
    found = findings("doctor", env=NO_GPU, cwd=tmp_path)
    assert [summary(found["routes"][name]) for name in ROUTES] == [(True, "no", "ok")] * 2 + [
        (False, "no", "no_gpu")
    ] * 2
    assert found["volume"]["file_system"] == file_system_of(tmp_path)
    assert (found["system"]["kernel"], found["gpus"], steps(found)[0]) == (
        os.uname().release,
        [],
        "no_gpu",
    )
    assert found["probe"] == {"path": str(tmp_path), "written": True}
    text = program("doctor", tmp_path, "--require", "uncached", env=NO_GPU)
    assert text.returncode == 0
    assert found["verdict"] in text.stdout
    assert "Install the NVIDIA driver" in text.stdout
    assert not os.listdir(tmp_path)


def test_doctor_says_whether_the_build_has_kernels(tmp_path):
    has_kernels = b".address_size 64" in (BUILD / "tensorduct").read_bytes()  # a line of any PTX
    found = findings("doctor", tmp_path, env=NO_GPU)
    assert found["system"]["gpu_kernels"] == has_kernels
    assert ("no_gpu_kernels" in steps(found)) != has_kernels
    text = program("doctor", tmp_path, env=NO_GPU).stdout
    assert ("with GPU kernels" if has_kernels else "Install clang") in text


def test_doctor_on_a_machine_that_has_it_all(tmp_path):
    env = gds_environment(GDS_MACHINE + ",iommu")
    found = findings("doctor", tmp_path, "--require", "cufile", "--require", "fgds", env=env)
    assert [[summary(gpu["routes"][name]) for name in ROUTES[2:]] for gpu in found["gpus"]] == [
        [(True, "yes", "ok")] * 2
    ] * 2
    assert found["routes"]["cufile"]["reason"] == "cuFile counted DMA by nvidia-fs"
    facts = (
        "bar1_bytes",
        "pcie_generation",
        "pcie_max_generation",
        "pcie_lanes",
        "pcie_max_lanes",
        "iommu",
    )
    assert [found["gpus"][1][fact] for fact in facts] == [128 << 30, 4, 5, 8, 16, "translating"]
    facts = "mount_point", "file_system", "device", "transport", "udev"
    assert [found["volume"][fact] for fact in facts] == [
        "/mnt/fast data",
        "xfs",
        "nvme0n1p2",
        "nvme",
        True,
    ]
    assert (found["cufile"]["version"], found["driver"]["cuda"], steps(found)) == (
        "1.17",
        "13.0",
        ["narrow_link"],
    )


BARE = "modules,udev,mount,xfs,nvme"
OLD_P2PDMA = {"CUFILE_USE_PCIP2PDMA": "true", "TENSORDUCT_TEST_CUFILE_VERSION": "1150"}
NO_FGDS = GDS_MACHINE.replace("fgds,", "")


@pytest.mark.parametrize(
    ("machine", "extra", "expected", "advice"),
    [
        (BARE, {}, (True, "no", "compatibility_mode"), "no_kernel_support"),
        (BARE + ",pci,iommu", {}, (True, "no", "compatibility_mode"), "iommu"),
        (BARE + ",p2pdma", OLD_P2PDMA, (True, "yes", "ok"), "no_fgds_device"),
        (BARE, OLD_P2PDMA, (True, "no", "compatibility_mode"), "p2pdma_unavailable"),
        (
            BARE + ",p2pdma,multipath,patched-kernel",
            OLD_P2PDMA,
            (True, "yes", "ok"),
            "force_cufile",
        ),
        (NO_FGDS + ",stock-drivers", {}, (True, "no", "compatibility_mode"), "no_storage_driver"),
        (NO_FGDS + ",tcp,multipath", {}, (True, "no", "compatibility_mode"), "drive"),
        ("modules,mount,xfs,nvme", {}, (False, "no", "no_udev"), "no_kernel_support"),
        ("modules,mount,overlay", {}, (False, "no", "file_system"), "file_system"),
        (BARE + ",nvidia-fs", {}, (False, "no", "no_device_nodes"), "no_device_nodes"),
        ("udev", {}, (False, "no", "no_proc_modules"), "no_proc_modules"),
        (
            NO_FGDS.replace("xfs", "plain-ext4"),
            {},
            (True, "no", "compatibility_mode"),
            "ext4_data_mode",
        ),
        (
            GDS_MACHINE,
            {"TENSORDUCT_CUFILE_LIBRARY": "/none"},
            (False, "no", "no_libcufile"),
            "prefer_fgds",
        ),
        (
            NO_FGDS,
            {"TENSORDUCT_TEST_FAULT": "fall-back"},
            (True, "no", "compatibility_mode"),
            "compatibility_mode",
        ),
        (NO_FGDS, {"TENSORDUCT_TEST_FAULT": "corrupt"}, (False, "no", "wrong_data"), "wrong_data"),
        (NO_FGDS, {"TENSORDUCT_TEST_FAULT": "crash"}, (False, "no", "crashed"), "crashed"),
        (NO_FGDS, {"TENSORDUCT_TEST_FAULT": "hang"}, (False, "no", "timed_out"), "timed_out"),
    ],
)
def test_doctor_names_what_is_wrong(tmp_path, machine, extra, expected, advice):
    limit = 1 if advice == "timed_out" else 60
    done = program(
        "doctor",
        "--json",
        "--require=cufile",
        f"--timeout={limit}",
        env=gds_environment(machine) | extra,
        cwd=tmp_path,
    )
    found = json.loads(done.stdout)
    assert summary(found["routes"]["cufile"]) == expected
    assert advice in steps(found)
    assert done.returncode == (expected[1] != "yes")
    assert (f"({expected[2]})" in done.stderr) == bool(done.returncode)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("version", ["1150", "1170", "1190"])
@pytest.mark.parametrize("drive", ["nvme", "raid"])
def test_following_the_advice_once_leads_to_p2pdma(tmp_path, version, drive):
    features = {"modules", "udev", "mount", "xfs", "multipath", "linux-6.8", drive}
    config, path = {}, tmp_path / "cufile.json"
    chosen = {"CUFILE_ENV_PATH_JSON": str(path), "TENSORDUCT_TEST_CUFILE_VERSION": version}

    def doctor():
        path.write_text(json.dumps(config))
        return findings("doctor", tmp_path, env=gds_environment(",".join(features)) | chosen)

    advice = str(doctor()["next_steps"])
    for key in re.findall(r"([\w.]+)\.use_pci_p2pdma", advice):
        section = config
        for name in key.split("."):
            section = section.setdefault(name, {})
        section["use_pci_p2pdma"] = True
    if "nvme_core multipath=N" in advice:
        features.remove("multipath")
    if "RMForceStaticBar1=1" in advice:
        features.add("p2pdma")
    if "Linux 7.1" in advice:
        features ^= {"linux-6.8", "linux-7.1"}
    found = doctor()
    assert found["routes"]["cufile"]["reason"] == "cuFile counted DMA by P2PDMA"
    assert "force_cufile" not in steps(found)
    assert ("block" in config, "linux-7.1" in features) == (version != "1150", drive == "raid")


@pytest.mark.parametrize(
    ("machine", "expected"),
    [("modules,udev", (True, "no", "compatibility_mode")), ("modules", (False, "no", "no_udev"))],
)
def test_doctor_with_the_real_libcufile(tmp_path, machine, expected):
    found = findings("doctor", env=libcufile_environment(machine), cwd=tmp_path)
    assert summary(found["routes"]["cufile"]) == expected
    counted = found["routes"]["cufile"]["requests"]
    assert bool(counted and counted["posix"] and not counted["nvfs"]) == expected[0]
    assert not os.listdir(tmp_path)


def test_the_installed_program_finds_nvidias_wheel(tmp_path):
    library = libcufile_environment("")["TENSORDUCT_CUFILE_LIBRARY"]
    env = os.environ | NO_GPU | {"TENSORDUCT_CUFILE_LIBRARY": ""}
    said = subprocess.check_output(
        [sys.executable, "-m", "tensorduct", "doctor", "--json", tmp_path], env=env
    )
    found = json.loads(said)["cufile"]["library"]
    assert found.startswith(("/usr", "/lib")) or os.path.samefile(found, library)


def test_doctor_on_a_real_gpu(tmp_path):
    found = findings("doctor", tmp_path, env=driver_environment("real"))
    assert found["gpus"][0]["routes"]["uncached"]["available"]
    assert found["routes"]["cufile"]["code"] not in ("no_gpu", "crashed", "timed_out", "wrong_data")


def test_doctor_only_reads_what_is_not_its_own(tmp_path, public_program):
    volume = tmp_path / "volume"
    (volume / "caf\udce9").mkdir(parents=True)
    file, data = volume / "caf\udce9" / "weights", os.urandom(70_000)
    file.write_bytes(data)
    assert summary(findings("doctor", file, env=gds_environment())["routes"]["cufile"]) == (
        True,
        "yes",
        "ok",
    )
    (volume / "empty").mkdir(0o555)
    for folder, mode in (volume, 0o555), (tmp_path, 0o755):
        folder.chmod(mode)
    nobody = {"user": 65534} if os.geteuid() == 0 else {}
    said = [
        subprocess.check_output(
            [public_program, "doctor", "--json", place],
            cwd=tmp_path,
            env=os.environ | NO_GPU,
            **nobody,
        )
        for place in ("volume", "volume/empty")
    ]
    volume.chmod(0o755)
    found, empty = map(json.loads, said)
    assert found["probe"] == {"path": "volume/caf?/weights", "written": False}
    assert (found["routes"]["uncached"]["code"], empty["routes"]["uncached"]["code"]) == (
        "ok",
        "no_probe_file",
    )
    assert file.read_bytes() == data


def test_every_code_is_documented():
    sources = "".join(
        (ROOT / "src" / name).read_text() for name in ("gds/refusal.c", "diagnose/doctor.c")
    )
    codes = set(re.findall(r'(?:\] =\s+\{|add_step\(\s*&?steps, )"(\w+)"', sources))
    manual = (ROOT / "docs" / "gpudirect-storage.md").read_text()
    assert len(codes) > 30
    assert {code for code in codes if f"`{code}`" not in manual} == set()


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["doctor", "none"], 1, "none: cannot open: No such file"),
        (["doctor", "--require", "fast"], 2, "one of auto"),
        (["doctor", "--timeout", "soon"], 2, "positive number"),
        (["doctor", "a", "b"], 2, "takes [DIR]"),
        (["bench"], 2, "takes DIR"),
        (["bench", ".", "--size", "12"], 2, "1M or more"),
        (["bench", ".", "--device", "cuda:77"], 1, "there is no GPU"),
        (["bench", "/dev/null"], 1, "/dev/null: this is not a folder"),
        (["bench", "/proc"], 1, "/proc: cannot write a file"),
    ],
)
def test_wrong_calls(tmp_path, words, status, cause):
    done = program(*words, cwd=tmp_path)
    assert (done.returncode, done.stdout, os.listdir(tmp_path)) == (status, "", [])
    assert cause in done.stderr


def test_bench_measures_every_route_that_works(tmp_path):
    found = findings("bench", tmp_path, "--size=6M", "--device=cuda:1", env=gds_environment())
    assert (found["bytes"], found["device"], found["volume"]["file_system"]) == (
        6 << 20,
        "cuda:1",
        "xfs",
    )
    assert all(found["ceilings"].values())
    assert all(
        found["routes"][name]["cold_read"] and found["routes"][name]["write"] for name in ROUTES
    )
    assert (found["routes"]["cached"]["warm_read"] > 0, found["routes"]["cufile"]["dma"]) == (
        True,
        "yes",
    )
    assert not os.listdir(tmp_path)


def test_bench_prints_bars_and_settings_that_work(tmp_path):
    done = program("bench", tmp_path, "--size=4M", "--tune", "--device=cpu")
    assert (
        len(re.findall(r"^  (?:the disk|cached|uncached) +[\d.]+ GB/s  #*", done.stdout, re.M)) == 7
    )
    assert "#" * 40 in done.stdout
    assert re.search(r"cufile .*\(no_gpu\)", done.stdout, re.S)
    chosen = dict(re.findall(r"(TENSORDUCT_\w+)=(\d+)", done.stdout))
    assert len(chosen) == 4
    assert findings("doctor", tmp_path, env=chosen)["routes"]["uncached"]["available"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_killed_bench_leaves_no_file(tmp_path, number):
    def eventually(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def is_writing():
        with contextlib.suppress(FileNotFoundError):
            return any(path.stat().st_size > 1 << 20 for path in tmp_path.iterdir())

    command = [BUILD / "tensorduct", "bench", tmp_path, "--size=64M", "--tune", "--device=cpu"]
    with subprocess.Popen(
        command,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as bench:
        eventually(is_writing)
        os.killpg(bench.pid, number)
    assert bench.returncode == -number
    eventually(lambda: not os.listdir(tmp_path))
