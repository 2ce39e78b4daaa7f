"""What a call has left, as copies that can be compared."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, objects, pytree
from quantcheck.harness.execution.module.contents import Item, Kind, walk

# Results, gradients and state, each by name. What is neither a tensor nor a float is its text.
Value = Tensor | float | str | None
Seen = dict[str, dict[str, Value]]
_ADDRESS = re.compile(" at 0x[0-9a-fA-F]+")


def comparable(items: Iterable[Item]) -> dict[str, Value]:
    """The tensors are still the live ones."""
    found: dict[str, Value] = {}
    for item in items:
        if item.kind is Kind.OPAQUE:
            kind = type(item.value)
            raise TypeError(
                f"{item.path} cannot be compared: a {kind.__module__}.{kind.__qualname__} shows "
                "neither attributes nor a pickled form. Pass or return its tensors instead"
            )
        path = item.path
        while path in found:
            path += "'"
        found[path] = _value(item)
    return found


def snapshot(seen: Seen) -> Seen:
    return {
        what: {path: copy for name, value in values.items() for path, copy in _copies(name, value)}
        for what, values in seen.items()
    }


def _value(item: Item) -> Value:
    value = item.value
    if isinstance(value, Tensor):
        return value
    if isinstance(value, float | np.floating):
        return float(value)
    if item.kind is Kind.TENSOR:
        with dispatch.unwatched():
            return torch.from_numpy(np.array(value))
    if item.kind is Kind.PLAIN:
        return _ADDRESS.sub("", repr(value) if isinstance(value, str) else str(value))
    return f"a {type(value).__name__}"


def _copies(name: str, value: Any) -> Iterator[tuple[str, Value]]:
    if not isinstance(value, Tensor):
        yield name, value
    elif pytree.is_wrapper_subclass(type(tensor := objects.arrived(value))):
        yield name, f"a {type(tensor).__name__} of {tensor.dtype} {list(tensor.shape)}"
        inner, context = objects.opened(tensor)
        described = walk({f"the metadata of {name}": context})
        parts = comparable(item for item in described if item.kind in (Kind.PLAIN, Kind.TENSOR))
        for path, part in (parts | {f"{name}.{key}": t for key, t in inner.items()}).items():
            yield from _copies(path, part)
    else:
        yield name, widened(tensor.detach())


def widened(tensor: Tensor) -> Tensor:
    """A copy that torch can compare: it takes FP8 only bit for bit, and FP4 not at all."""
    if tensor.is_nested:
        return torch.cat([widened(part).flatten() for part in tensor.unbind()])
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        return widened(tensor.to_dense())
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj()).clone()
    if tensor.dtype == torch.float4_e2m1fn_x2:
        return tensor.view(torch.uint8).clone()
    narrow = tensor.is_floating_point() and tensor.itemsize == 1
    return tensor.float() if narrow else tensor.clone()
