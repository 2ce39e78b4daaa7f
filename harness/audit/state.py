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
    return is_fixed and value.numel() > _LARGE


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
    """Those that may be static scales, or the amaxes that they come from."""
    with dispatch.unwatched():
        found = dict.fromkeys(number for item in _own(module) for number in _numbers(item))
    return [number for number in found if 0 < number < math.inf]


def keeps_a_history(module: nn.Module) -> bool:
    """Of amaxes, as delayed scaling does."""
    return any(item.kind is Kind.TENSOR and _HISTORY.search(item.path) for item in _own(module))


def _own(module: nn.Module) -> Iterator[Item]:
    return (item for item in walk({"": module}) if not re.search(r"(^|\.)config\.", item.path))


def _numbers(item: Item) -> Iterator[float]:
    if type(item.value) is float:
        yield item.value
    elif isinstance(item.value, Tensor):
        for tensor in pytree.inner_tensors(item.value.detach()).values():
            if _HISTORY.search(item.path) and tensor.dim():
                tensor = tensor.amax(dim=max(range(tensor.dim()), key=tensor.size))
            if tensor.is_floating_point() and tensor.numel() <= _FEW and not tensor.is_meta:
                yield from tensor.flatten().float().tolist()
