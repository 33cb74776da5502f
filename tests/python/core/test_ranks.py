import re
import sys
from pathlib import Path

import pytest
from samples import need_gpu, run

SCRIPT = Path(__file__).parents[1] / "loading_ranks.py"


@pytest.mark.parametrize(
    ("backend", "ranks", "device"),
    # NCCL wants a GPU for each rank.
    [("gloo", 4, "cpu"), ("gloo", 3, "cuda"), ("nccl", 1, "cuda"), ("nccl", 2, "cuda")],
)
def test_the_ranks_of_a_group(tmp_path, backend, ranks, device):
    if device == "cuda":
        need_gpu()
        import torch

        if backend == "nccl" and torch.cuda.device_count() < ranks:
            pytest.skip(f"needs {ranks} GPUs")
    done = run(sys.executable, SCRIPT, tmp_path, backend, ranks, device, timeout=200)
    passed = [line for line in done.stdout.splitlines() if line.startswith("check_")]
    assert passed == re.findall(r"^def (check_\w+)", SCRIPT.read_text(), re.MULTILINE)
