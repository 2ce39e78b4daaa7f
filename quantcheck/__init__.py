"""Conformance and benchmarks for FP8, MXFP8 and NVFP4 PyTorch code under `torch.compile`."""

import importlib as _importlib
from types import ModuleType as _ModuleType

from harness import __version__
from harness.assertions import assert_rewrites
from harness.errors import Unsupported
from harness.history.frames import load_results
from harness.subject import Case, Hooked, Quantized, Rewrite, Scaled, Subject

__all__ = [
    "Case",
    "Hooked",
    "Quantized",
    "Rewrite",
    "Scaled",
    "Subject",
    "Unsupported",
    "__version__",
    "assert_rewrites",
    "load_results",
]


def __getattr__(name: str) -> _ModuleType:
    # `quantcheck.reference` imports torch, which takes seconds, so it loads on first use.
    if name == "reference":
        return _importlib.import_module("quantcheck.reference")
    raise AttributeError(f"module 'quantcheck' has no attribute {name!r}")
