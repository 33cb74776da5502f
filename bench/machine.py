"""Says what a benchmark ran on."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path


def describe(gpu: str | None, folder: Path, modules: Iterable[str]) -> None:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpus = len(os.sched_getaffinity(0))
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    disk = subprocess.check_output(["df", "--output=fstype,source", folder], text=True)
    providers = importlib.metadata.packages_distributions()
    packages = (providers.get(name, [name])[0] for name in dict.fromkeys([*modules, "torch"]))
    versions = (f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(f"- GPU: {gpu or 'none, so everything loads into host memory'}")
    print(f"- Host: {cpus} CPUs ({cpu[1] if cpu else platform.machine()}), {memory:.0f} GiB")
    print(f"- Storage: {' on '.join(disk.split()[-2:])}, Linux {platform.release()}")
    print(f"- Python {platform.python_version()}, {', '.join(versions)}")
