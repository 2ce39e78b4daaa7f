"""Importing and configuring vLLM on a machine that may have no GPU."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

QUANTIZATION = "model_executor.layers.quantization"
# Without a GPU vLLM turns Triton off, unless it is told that the GPUs are only hidden.
_WITHOUT_A_GPU = (("CUDA_VISIBLE_DEVICES", ""), ("VLLM_TARGET_DEVICE", "cpu"))


def module(name: str) -> Any:
    with mock.patch.dict(os.environ, () if torch.cuda.is_available() else _WITHOUT_A_GPU):
        _ = importlib.import_module("vllm.platforms").current_platform  # chosen on first use
        importlib.import_module("vllm.triton_utils")
    return importlib.import_module(f"vllm.{name}")


@contextlib.contextmanager
def configured(dtype: torch.dtype) -> Iterator[Any]:
    """The configuration that its layers and passes read while they are made."""
    api = module("config")
    # A whole `VllmConfig` would read a checkpoint, and import the server.
    config = SimpleNamespace(
        compilation_config=api.CompilationConfig(mode=0, backend="eager", custom_ops=["all"]),
        model_config=SimpleNamespace(dtype=dtype),
        device_config=None,
        compile_debug_dump_path=lambda: None,
    )
    with api.set_current_vllm_config(config):
        yield config


def fp8_quantizer(*, static: bool) -> Any:
    """Its layer with one static scale, or with a scale for each token."""
    shapes = module(f"{QUANTIZATION}.utils.quant_utils").GroupShape
    shape = shapes.PER_TENSOR if static else shapes.PER_TOKEN
    layer = module(f"{QUANTIZATION}.input_quant_fp8").QuantFP8
    with configured(torch.bfloat16):
        return layer(static, shape, use_ue8m0=False, compile_native=False)
