"""Whole loads and saves with their stages on the GPU. gpu_stage_checks.py has the checks."""

import pytest
from samples import driver_environment, gds_environment, run_python

RUN = "import sys, gpu_stage_checks; gpu_stage_checks.run_checks(*sys.argv[1:])"
ON_EVERY_ROUTE = "chunks", "numcodecs_chunks", "ranges", "checksums", "damage", "fallbacks"


@pytest.mark.parametrize("driver", ["double", "real"])
@pytest.mark.parametrize("route", ["auto", "uncached"])
def test_stages_through_the_slots(tmp_path, driver, route):
    more = ("heaps", "urls", "choices") if route == "auto" else ()
    settings = {"TENSORDUCT_ROUTE": route, "TENSORDUCT_BLOCK_BYTES": "256KiB"}
    run_python(RUN, tmp_path, *ON_EVERY_ROUTE, *more, **driver_environment(driver), **settings)


@pytest.mark.parametrize("route", ["cufile", "fgds"])
def test_stages_stay_on_dma(tmp_path, route):
    run_python(RUN, tmp_path, *ON_EVERY_ROUTE, **gds_environment() | {"TENSORDUCT_ROUTE": route})
