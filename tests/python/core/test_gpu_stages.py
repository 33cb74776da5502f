"""Whole loads and saves with their stages on the GPU. gpu_stage_checks.py has the checks."""

import pytest
from samples import driver_environment, gds_environment, run_python

RUN = "import sys, gpu_stage_checks; gpu_stage_checks.run_checks(*sys.argv[1:])"


@pytest.mark.parametrize("driver", ["double", "real"])
@pytest.mark.parametrize(
    ("route", "checks"),
    [
        ("auto", ("ranges", "checksums", "damage", "fallbacks", "numcodecs_chunks")),
        ("auto", ("heaps", "urls", "choices")),
        ("uncached", ("chunks",)),
    ],
    ids=["stages", "scheduling", "chunks"],
)
def test_stages_through_the_slots(tmp_path, driver, route, checks):
    settings = {"TENSORDUCT_ROUTE": route, "TENSORDUCT_BLOCK_BYTES": "256KiB"}
    run_python(RUN, tmp_path, *checks, **driver_environment(driver), **settings)


@pytest.mark.parametrize(
    ("route", "checks"),
    [("cufile", ("chunks", "ranges", "checksums", "damage")), ("fgds", ("checksums", "fallbacks"))],
    ids=["cufile", "fgds"],
)
def test_stages_stay_on_dma(tmp_path, route, checks):
    run_python(RUN, tmp_path, *checks, **gds_environment() | {"TENSORDUCT_ROUTE": route})
