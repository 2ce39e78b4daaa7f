"""The libraries that only an audit of a checkpoint needs."""

import importlib
from typing import Any

from quantcheck.harness.spec.errors import UsageError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UsageError(f"this needs {name}: run `pip install transformers`") from None
