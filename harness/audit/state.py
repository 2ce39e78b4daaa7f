"""Putting a model or a layer back as it was, without a copy of its weights."""

import math
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.harness.compat import dispatch, objects, pytree
from quantcheck.harness.execution.module.contents import Item, Kind, walk
from quantcheck.harness.execution.module.saved_state import Saved

MOST_COPIED = 2**25  # parameters
_LARGE = 2**12
_FEW = 4  # values of a tensor that may hold static scales
_POINT = re.compile("zero|zp|point|offset|shift", re.IGNORECASE)
_HISTORY = re.compile("history|delayed", re.IGNORECASE)


def random_state_kept(device: torch.device) -> AbstractContextManager[Any]:
    kept: AbstractContextManager[Any] = torch.random.fork_rng([device] * (device.type == "cuda"))
    return kept


def saved(module: nn.Module, *, weights: bool = False) -> Saved:
    """With its hooks, since some libraries unpack their weights in one that then removes itself.

    Its `weights` are copied only if they are asked for, and if that is cheap.
    """
    weights = weights and sum(each.numel() for each in module.parameters()) <= MOST_COPIED
    hooks = [
        Item("", held, Kind.HOLDER, enclosed=False)
        for each in module.modules()
        for name, held in vars(each).items()
        if name in objects.module_bookkeeping() and isinstance(held, dict | set)
    ]
    with dispatch.unwatched():
        return Saved(
            [*(item for item in walk({"": module}) if weights or not _is_a_weight(item)), *hooks]
        )


def _is_a_weight(item: Item) -> bool:
    value = item.value
    is_fixed = isinstance(value, nn.Parameter) or pytree.is_wrapper_subclass(type(value))
    return is_fixed and item.kind is Kind.TENSOR and value.numel() > _LARGE


def fingerprints(model: nn.Module) -> dict[str, float]:
    """Of the parameters that `saved` may leave out."""
    with dispatch.unwatched():
        plain = (
            (n, p)
            for n, p in model.named_parameters()
            if type(p) is nn.Parameter and p.is_floating_point() and p.itemsize > 1
        )
        return {
            name: float(
                p.detach().norm(dtype=torch.float32 if p.itemsize < 8 else None).nan_to_num()
            )
            for name, p in plain
        }


def numbers_in(module: nn.Module) -> list[float]:
    """Floats that may be static scales or their amaxes, and integers that may be zero points."""
    with dispatch.unwatched():
        found = [each for item in _own(module) for each in _numbers(item)]
    scales = (float(n) for _, n in found if isinstance(n, float) and 0 < n < math.inf)
    points = (int(n) for path, n in found if _POINT.search(path) and float(n).is_integer())
    return [*dict.fromkeys(scales), *dict.fromkeys(points)]


def vectors_in(module: nn.Module, length: int) -> dict[str, Tensor]:
    """Rows of positive factors that are not all the same, by their paths."""
    with dispatch.unwatched():
        return {
            path: each.flatten()
            for path, each in _tensors(module)
            if each.shape[-1:] == (length,) == (each.numel(),)
            and each.itemsize > 1
            and 0 < each.min() < each.max() < math.inf
        }


def scales_in(module: nn.Module) -> list[Tensor]:
    """By their names. Only those that are not one number, however often repeated."""
    with dispatch.unwatched():
        held = (tensor for path, tensor in _tensors(module) if "scale" in path)
        return [each for each in held if each.numel() and each.float().std(correction=0) > 0]


def keeps_a_history(module: nn.Module) -> bool:
    """Of amaxes, as delayed scaling does."""
    return any(item.kind is Kind.TENSOR and _HISTORY.search(item.path) for item in _own(module))


def _own(module: nn.Module) -> Iterator[Item]:
    return (item for item in walk({"": module}) if not re.search(r"(^|\.)config\.", item.path))


def _tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Those of floats, also inside a subclass."""
    for item in _own(module):
        if isinstance(item.value, Tensor):
            for name, each in pytree.inner_tensors(item.value.detach()).items():
                if each.is_floating_point() and not each.is_meta and each.layout == torch.strided:
                    yield item.path + name, each


def _numbers(item: Item) -> Iterator[tuple[str, float]]:
    if type(item.value) in (float, int):
        yield item.path, item.value
    elif isinstance(item.value, Tensor):
        for name, tensor in pytree.inner_tensors(item.value.detach()).items():
            if _HISTORY.search(item.path) and tensor.dim():
                tensor = tensor.amax(dim=max(range(tensor.dim()), key=tensor.size))
            if tensor.numel() <= _FEW and not (tensor.is_meta or tensor.is_quantized):
                values = tensor.float() if tensor.is_floating_point() else tensor.long()
                yield from ((item.path + name, each) for each in values.flatten().tolist())
