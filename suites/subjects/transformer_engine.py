"""TransformerEngine, through the adapter that it shares with the reference."""

import functools
import importlib
import os
from collections.abc import Callable, Mapping
from inspect import signature
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import quantcheck
from quantcheck.suites.subjects.te_modules import Adapter, register_modules

subject = quantcheck.Subject(
    "transformer_engine",
    requires=["transformer_engine"],
    expectations=Path(__file__).with_suffix(".toml"),
)

_DEVICE_TYPE = "cuda"
# Each one's class, and the function that says whether this machine can run it.
_RECIPES = MappingProxyType(
    {
        "fp8_current": ("Float8CurrentScaling", "is_fp8_available"),
        "fp8_delayed": ("DelayedScaling", "is_fp8_available"),
        "fp8_block": ("Float8BlockScaling", "is_fp8_block_scaling_available"),
        "mxfp8": ("MXFP8BlockScaling", "is_mxfp8_available"),
        "nvfp4": ("NVFP4BlockScaling", "is_nvfp4_available"),
    }
)
# These need parts of the library that the shared signatures do not cover.
_OTHER_API = (
    *("debug", "quantized_input", "distributed_weights", "cpu_offload", "non_opaque_quantizer"),
    "single_grouped_parameter",
)
# Its callers pad each group themselves.
LACKS = (("grouped_linear", "ragged"), *((None, name) for name in _OTHER_API))
_GROUP_UNIT = 128  # rows, for its grouped casts to NVFP4 and its fused one to MXFP8
_NOT_FUSED = (
    "TransformerEngine has no fused path for this release, GPU and cuBLASLt. "
    "The variant host_splits judges its other path"
)
# Where each operand's column is in a GEMM's part of the two histories, and that part's width.
_SLOTS = (
    ("scaling_fwd", 3, {"input": 0, "weight": 1, "output": 2}),
    ("scaling_bwd", 2, {"grad_output": 0}),
)


class _TransformerEngine(Adapter):
    def checkpoint(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.library.checkpoint(function, *args, use_reentrant=False)

    def amax_histories(self) -> Mapping[str, Tensor]:
        gemms = [name for name in self.case.params if "weight" in name and "norm" not in name]
        return {
            weight.replace("weight", role): self.module.fp8_meta[key].amax_history[
                :, index * width + slot
            ]
            for index, weight in enumerate(gemms)
            for key, width, slots in _SLOTS
            for role, slot in slots.items()
        }

    def process_group(self) -> Any:
        """The library asks the default group for its rank, and gathers tensors on the device."""
        if not dist.is_initialized():
            backend = "nccl" if self.case.device.type == "cuda" else "gloo"
            store = dist.HashStore()  # type: ignore[attr-defined]
            with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
                dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return dist.group.WORLD

    def autocast_arguments(self) -> dict[str, object]:
        # Given no recipe, even a disabled context makes one, which it refuses to do when compiled.
        recipe = self.recipe or _recipe("Float8CurrentScaling")
        return super().autocast_arguments() | {"recipe": recipe}


class _Grouped(_TransformerEngine):
    def grouping_arguments(self) -> dict[str, object]:
        case, self._fused = self.case, False
        if not case.options["host_splits"]:
            self._fused = self._has_fused_path()
            # Delayed scaling has no other path, and the other variants are not about the path.
            is_plain = (case.variant, case.fallback) == ("base", "none")
            if is_plain and not (self._fused or case.recipe.stateful):
                raise quantcheck.Unsupported(_NOT_FUSED)
        # The host's path is the default, and releases before 2.19 lack the argument.
        return {"use_grouped_tensor": True} if self._fused else {}

    def _has_fused_path(self) -> bool:
        grouped = importlib.import_module(self.library.GroupedLinear.__module__)
        ask = getattr(grouped, "is_module_grouped_tensor_path_supported", None)
        if not ask or "use_grouped_tensor" not in signature(self.library.GroupedLinear).parameters:
            return False
        dtype = torch.bfloat16 if self.case.variant == "autocast" else self.case.dtype
        return bool(ask(self.recipe, dtype))

    def around(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        name = self.case.recipe.name
        if name == "nvfp4" or (name == "mxfp8" and self._fused):
            call = functools.partial(_with_padded_groups, call)
        return super().around(call, *args, **kwargs)


def _with_padded_groups(
    call: Callable[..., Any], x: Tensor, splits: Tensor | list[int], **kwargs: Any
) -> Any:
    """The library leaves this to its caller. Rows of zeros change no scale and no gradient."""
    if "out" in kwargs:
        raise quantcheck.Unsupported("the output buffers have no room for padded groups")
    counts = splits if isinstance(splits, list) else splits.tolist()
    padded = [count + -count % _GROUP_UNIT for count in counts]
    groups = zip(x.flatten(0, -2).split(counts), padded, strict=True)
    rows = torch.cat([F.pad(group, (0, 0, 0, size - len(group))) for group, size in groups])
    returned = call(
        rows, padded if isinstance(splits, list) else splits.new_tensor(padded), **kwargs
    )
    output, *biases = returned if isinstance(returned, tuple) else (returned,)
    kept = [group[:count] for group, count in zip(output.split(padded), counts, strict=True)]
    output = torch.cat(kept).unflatten(0, x.shape[:-1])
    return (output, *biases) if biases else output


def module(case: quantcheck.Case) -> quantcheck.Hooked:
    if case.device.type != _DEVICE_TYPE:
        raise quantcheck.Unsupported("TransformerEngine needs a GPU")
    return built(case, importlib.import_module("transformer_engine.pytorch"))


def built(case: quantcheck.Case, library: ModuleType) -> quantcheck.Hooked:
    recipe = None
    if case.recipe.name in _RECIPES:
        name, question = _RECIPES[case.recipe.name]
        is_available, reason = getattr(library, question)(return_reason=True)
        if not is_available:
            raise quantcheck.Unsupported(f"TransformerEngine refuses the recipe: {reason}")
        nearest = case.variant == "nearest_rounding"
        recipe = _recipe(name, **{"disable_stochastic_rounding": True} if nearest else {})
    kind = _Grouped if "host_splits" in case.options else _TransformerEngine
    return kind(case, library, recipe).hooked()


def _recipe(name: str, **settings: object) -> object:
    return getattr(importlib.import_module("transformer_engine.common.recipe"), name)(**settings)


register_modules(
    subject, module, recipes=["bf16", *(r for r in _RECIPES if r != "fp8_block")], lacks=LACKS
)
# Blackwell has no GEMM for these blocks, so the library runs them through MXFP8's.
register_modules(subject, module, recipes=["fp8_block"], lacks=LACKS, emulates=True)
