"""Importing a module registers its cases, which then run in this order."""

import importlib
import sys
from pathlib import Path

# Two cases use the tests' helpers.
sys.path.append(str(Path(__file__).parents[2] / "tests" / "python"))

_MODULES = """
    loads serving pretrained offload files saves training
    arrays datasets decoding decoders swaps remote uploads limits
"""
for _module in _MODULES.split():
    importlib.import_module(f".{_module}", __name__)
