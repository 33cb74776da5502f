"""What the tests of saves to buckets share."""

import pytest
import servers
import torch

import tensorduct

MIB = 1 << 20
PROGRAM = servers.BUILD / "tensorduct"


@pytest.fixture(autouse=True)
def small_parts(configure):
    configure(upload_bytes=16 * MIB)


def state_of(nbytes, seed=0, device="cpu"):
    """With three widths, which safetensors puts in another order."""
    large = torch.arange(seed, seed + nbytes // 8, dtype=torch.int32, device=device)
    return {
        "half": torch.full([1001], seed, dtype=torch.float16, device=device),
        "first": large,
        "empty": torch.empty(0, 3, device=device),
        "step": torch.tensor(seed),
        "second": large + 1,
    }


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    assert all(torch.equal(found[name].cpu(), expected[name].cpu()) for name in expected)


def save(bucket, state, name, **more):
    tensorduct.save(state, f"{bucket.url}/{name}", storage_options=bucket.options, **more)


def load(bucket, name):
    return tensorduct.load(f"{bucket.url}/{name}", "cpu", storage_options=bucket.options)


def parts_in(requests):
    return [each for each in requests if "partNumber=" in each.path or "blockid=" in each.path]
