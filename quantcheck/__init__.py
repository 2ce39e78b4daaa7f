"""Conformance and benchmarks for FP8, MXFP8 and NVFP4 PyTorch code under `torch.compile`."""

import importlib as _importlib
from pathlib import Path as _Path
from types import ModuleType as _ModuleType

# In a checkout, the subpackages are links to the folders beside this one. A zip archive, or git
# on Windows, has no links.
if not (_Path(__file__).parent / "harness").is_dir():
    __path__.append(str(_Path(__file__).parents[1]))

from quantcheck.harness import __version__
from quantcheck.harness.api.assertions import (
    assert_capturable,
    assert_compiles_like_eager,
    assert_conforms,
    assert_no_recompiles,
    assert_rewrites,
    collect,
    replay,
)
from quantcheck.harness.api.audit import audit
from quantcheck.harness.api.simulation import simulate
from quantcheck.harness.audit.report import AuditReport
from quantcheck.harness.execution.module.calls import Call
from quantcheck.harness.history.frames import load_results
from quantcheck.harness.spec.errors import Unsupported, UsageError
from quantcheck.harness.spec.subject import (
    Case,
    Hooked,
    Quantized,
    Rewrite,
    Scaled,
    Shifted,
    Subject,
)
from quantcheck.harness.spec.user_ops import Casts, declare_op
from quantcheck.harness.spec.user_recipes import declare_recipe

__all__ = [
    "AuditReport",
    "Call",
    "Case",
    "Casts",
    "Hooked",
    "Quantized",
    "Rewrite",
    "Scaled",
    "Shifted",
    "Subject",
    "Unsupported",
    "UsageError",
    "__version__",
    "assert_capturable",
    "assert_compiles_like_eager",
    "assert_conforms",
    "assert_no_recompiles",
    "assert_rewrites",
    "audit",
    "collect",
    "declare_op",
    "declare_recipe",
    "load_results",
    "replay",
    "simulate",
]


def __getattr__(name: str) -> _ModuleType:
    # `quantcheck.reference` imports torch, which takes seconds, so it loads on first use.
    if name == "reference":
        return _importlib.import_module("quantcheck.reference")
    raise AttributeError(f"module 'quantcheck' has no attribute {name!r}")
