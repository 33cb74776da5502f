"""The installed C library, and the examples."""

import importlib.metadata
import os
import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from samples import BUILD, DOUBLES, ROOT, driver_environment, run, run_python

import tensorduct

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder)
    return folder


@pytest.fixture(scope="module")
def library_folder(prefix):
    return next(prefix.rglob("libtensorduct.so")).parent


@pytest.fixture(scope="module")
def link_flags(library_folder):
    folders = f"{library_folder / 'pkgconfig'}:{os.environ.get('PKG_CONFIG_PATH', '')}"
    env = os.environ | {"PKG_CONFIG_PATH": folders}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "tensorduct", env=env).stdout)
    return [*flags, f"-Wl,-rpath,{library_folder}"]


@pytest.fixture(scope="module")
def cuda_include():
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    headers = [*toolkit.glob("include/cuda.h"), *wheels.glob("*/include/cuda.h")]
    if not headers:
        pytest.skip("cuda.h is not installed")
    return [f"-isystem{each.parent}" for each in [headers[0], *wheels.glob("*/include/cufile.h")]]


def test_exactly_the_headers_functions_are_exported(library_folder):
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "include/tensorduct.h").read_text(), flags=re.DOTALL)
    declared = set(re.findall(r"^(?!typedef)\w[\w *]*\b(duct_\w+)\(", header, re.MULTILINE))
    assert len(declared) > 30
    listing = ["nm", "--defined-only", "--extern-only"]
    shared = run(*listing, "--dynamic", library_folder / "libtensorduct.so").stdout
    static = run(*listing, library_folder / "libtensorduct.a").stdout
    assert set(re.findall(r" [B-Z] (\S+)", re.sub("@@TENSORDUCT_.*", "", shared))) == declared
    assert set(re.findall(r" [B-Z] (\S+)", static)) == declared
    assert "cuda" not in run("readelf", "--dynamic", library_folder / "libtensorduct.so").stdout


def test_the_versions_agree():
    assert importlib.metadata.version("tensorduct") == tensorduct.__version__


def test_the_c_example_by_pkg_config(tmp_path, model, link_flags):
    run(
        "cc",
        "-std=c11",
        *STRICT,
        ROOT / "examples/load_tensor.c",
        *link_flags,
        "-o",
        tmp_path / "a",
    )
    said = run(tmp_path / "a", model[0], "b", env=os.environ | driver_environment("double")).stdout
    assert (
        said
        == f"28 bytes of float32 in CUDA test double 0, starting with 0x{model[1]['b'][0]:02x}\n"
    )


@pytest.mark.parametrize("target", ["tensorduct", "static"])
def test_the_c_example_by_cmake(tmp_path, model, prefix, target):
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.18)
        project(user C)
        find_package(tensorduct 0.1 REQUIRED)
        add_executable(user {ROOT}/examples/load_tensor.c)
        target_link_libraries(user tensorduct::{target})""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", tmp_path / "out")
    assert run(tmp_path / "out/user", model[0], "w").stdout.endswith(f"0x{model[1]['w'][0]:02x}\n")


@pytest.mark.parametrize("driver", ["double", "real"])
def test_the_cpp_example(tmp_path, model, link_flags, cuda_include, driver):
    env = os.environ | driver_environment(driver)
    sources = [ROOT / "examples/own_allocator.cpp", DOUBLES / "libcuda.so.1"]
    run("c++", "-std=c++11", *STRICT, *cuda_include, *sources, *link_flags, "-o", tmp_path / "a")
    lines = run(tmp_path / "a", model[0], env=env).stdout.splitlines()
    assert lines[1:] == [
        f"{name} starts with 0x{data[0]:02x}" for name, data in sorted(model[1].items())
    ]


def test_the_python_example():
    assert "the outputs are equal" in run(sys.executable, ROOT / "examples/load_model.py").stdout


def test_our_declarations_match_the_real_headers(cuda_include):
    check = [
        "cc",
        "-std=c11",
        "-D_GNU_SOURCE",
        "-fsyntax-only",
        f"-I{ROOT}/include",
        f"-I{ROOT}/src",
        f"-I{ROOT}/python",
    ]
    torch_include = Path(torch.__file__).parent / "include"
    assert not run(*check, *cuda_include, ROOT / "tests/c/cuda_declarations.c").stderr
    assert not run(*check, *cuda_include, ROOT / "tests/c/cufile_declarations.c").stderr
    assert not run(*check, "-isystem", torch_include, ROOT / "tests/c/dlpack_declarations.c").stderr


def test_nvidias_assembler_takes_the_kernels(tmp_path):
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    packages = Path(torch.__file__).parents[1]
    found = [*toolkit.glob("bin/ptxas"), *packages.glob("triton/backends/nvidia/bin/ptxas")]
    if not found or not (BUILD / "kernels.ptx").exists():
        pytest.skip("there is no ptxas, or the build has no kernels")
    for gpu in "sm_75", "sm_90":
        run(
            found[0],
            "--warning-as-error",
            f"-arch={gpu}",
            BUILD / "kernels.ptx",
            "-o",
            tmp_path / "a",
        )


def test_importing_the_package_imports_no_framework():
    code = "import sys, tensorduct.safetensors; print({'torch', 'numpy', 'jax'} & set(sys.modules))"
    assert run_python(code).stdout == "set()\n"


def test_ml_dtypes_is_imported_only_for_its_own_types(model):
    code = """
import sys, tensorduct
for name in "b", "w":
    [array] = tensorduct.load(sys.argv[1], names=[name], framework="numpy").values()
    print(array.dtype, "ml_dtypes" in sys.modules)
"""
    assert run_python(code, model[0]).stdout == "float32 False\nbfloat16 True\n"


@pytest.mark.parametrize("driver", ["none", pytest.param("double", marks=pytest.mark.long), "real"])
def test_the_demo(tmp_path, driver):
    env = {"CUDA_VISIBLE_DEVICES": ""} if driver == "none" else driver_environment(driver)
    said = run(BUILD / "examples/demo", tmp_path / "demo", env=os.environ | env).stdout
    assert ("into host memory instead" in said) == (driver == "none")
    assert "Every byte is right" in said
    assert "of the ceiling" in said


def test_the_manual_is_installed(prefix):
    assert (prefix / "share/man/man1/tensorduct.1").read_text().startswith(".TH TENSORDUCT 1")
    assert (prefix / "share/doc/tensorduct/settings.md").exists()
