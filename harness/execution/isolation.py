"""Keeping what a subject sets from outlasting its cell."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.config import CellConfig


@contextlib.contextmanager
def isolated(config: CellConfig) -> Iterator[None]:
    """A fresh compiler and seed, with torch's settings restored afterwards.

    A run gives each cell its own process, but a reproduction script uses the caller's.
    """
    compiler.reset_compiler()
    seed, python_random = zlib.crc32(config.cell.id.encode()) + config.seed, random.getstate()
    torch.manual_seed(seed)
    random.seed(seed)
    dtype, device = torch.get_default_dtype(), torch.get_default_device()
    threads, deterministic = torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()
    try:
        with (
            compiler.preserved_compiler_settings(),
            compiler.without_cached_graphs(),
            compiler.without_captured_traces(),
            _preserved_precision(),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(
                torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
            ),
            contextlib.chdir("."),
        ):
            yield
    finally:
        random.setstate(python_random)
        torch.set_default_dtype(dtype)
        if device != torch.get_default_device():
            torch.set_default_device(None if device.type == "cpu" else device)
        torch.set_num_threads(threads)
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic)


@contextlib.contextmanager
def _preserved_precision() -> Iterator[None]:
    backends: tuple[Any, ...] = (torch.backends.cuda, torch.backends.mkldnn)
    by_backend, overall = [each.matmul.fp32_precision for each in backends], "highest"
    with contextlib.suppress(RuntimeError):  # raised once a backend's own has been set
        overall = torch.get_float32_matmul_precision()
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, by_backend, strict=True):
            backend.matmul.fp32_precision = precision
