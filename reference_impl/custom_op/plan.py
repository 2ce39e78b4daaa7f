"""Packing a dataclass into what a custom op can take: `Tensor[]`, `SymInt[]` and one string.

A plan is derived once from the dataclass's annotations:

    Tensor, QuantizedMatrix, or a union    the tensors, and a token for which kind it was
    int                                    a size, which may be symbolic
    bool, str, torch.dtype                 a token
    a `Value`, such as a quantiser         its key
    a delayed quantiser's `Link`           its scale, its history and its settings
    list[X], X | None, nested records      a token for the length or presence, then the parts
    EagerOnly[X]                           nothing: it must be None in a compiled graph

Dynamo traces `pack`, so it stays plain. `unpack` runs inside the op.
"""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Protocol, TypeVar

import torch
from torch import Tensor

from quantcheck.reference_impl.custom_op.spec import TensorSpec
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, tensors_of
from quantcheck.reference_impl.quantizers.delayed import DelayedQuantizer, Link
from quantcheck.reference_impl.quantizers.fp8 import StaticQuantizer
from quantcheck.reference_impl.tensor import QuantizedTensor
from quantcheck.reference_impl.values import Value, from_key

_T = TypeVar("_T")
_SEPARATOR = ";"

# An input that gets a gradient. Backward returns one for each, None included, in field order.
Differentiable = Annotated[_T, "differentiable"]
# Saved tensors that grow with the batch, which may be offloaded or sharded until backward.
Activation = Annotated[_T, "activation"]
EagerOnly = Annotated[_T, "eager_only"]


class Packed:
    """With `opened`, a `QuantizedTensor` is packed as the plain tensors that it holds."""

    def __init__(self, *, opened: bool = False) -> None:
        self.opened = opened
        self.tensors: list[Any] = []
        self.sizes: list[int] = []
        self.tokens: list[Any] = []
        # Positions in `tensors`.
        self.differentiable: list[int | None] = []
        self.activations: list[int] = []
        self.links: list[Link] = []

    def layout(self) -> str:
        words = []
        for token in self.tokens:
            word = token if isinstance(token, str) else getattr(token, "key", None)
            if word is None or _SEPARATOR in word:
                raise TypeError(f"this {type(token).__name__} cannot be a compile-time value")
            words.append(word)
        return _SEPARATOR.join(words)


class Reader:
    def __init__(
        self, tensors: Iterable[Any], sizes: Iterable[int], tokens: str | Iterable[Any]
    ) -> None:
        self.tensors, self.sizes = iter(tensors), iter(sizes)
        self.tokens = iter(tokens.split(_SEPARATOR) if isinstance(tokens, str) else tokens)
        self.recorders: list[DelayedQuantizer] = []  # one for each link that it has read


class Plan(Protocol):
    def pack(self, value: Any, into: Packed) -> None: ...

    def unpack(self, source: Reader) -> Any: ...


def links_in(layout: str) -> int:
    return layout.split(_SEPARATOR).count("link")


def plan_for(annotation: Any) -> Plan:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return _marked(*arguments)
    members = set(arguments) if origin in (typing.Union, types.UnionType) else {annotation}
    if members <= {Tensor, QuantizedTensor, QuantizedMatrix, types.NoneType}:
        return _Operand()
    if len(members) == 2 and types.NoneType in members:
        return _Optional(plan_for(*(members - {types.NoneType})))
    if origin is list:
        return _List(plan_for(arguments[0]))
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if isinstance(annotation, type) and issubclass(annotation, Value):
        return _Value()
    if dataclasses.is_dataclass(annotation) or hasattr(annotation, "_fields"):
        return _Record(annotation)
    raise TypeError(f"an op cannot take a field of type {annotation}")


def _marked(annotation: Any, *marks: str) -> Plan:
    if "eager_only" in marks:
        return _Optional(_Object())
    if typing.get_origin(annotation) is list:
        return _List(_marked(typing.get_args(annotation)[0], *marks))
    return _Marked(plan_for(annotation), "differentiable" in marks, "activation" in marks)


class _Record:
    def __init__(self, cls: Any) -> None:
        self.cls = cls
        hints = typing.get_type_hints(cls, include_extras=True)
        self.fields = tuple((name, plan_for(hint)) for name, hint in hints.items())

    def pack(self, value: Any, into: Packed) -> None:
        for name, plan in self.fields:
            plan.pack(getattr(value, name), into)

    def unpack(self, source: Reader) -> Any:
        return self.cls(**{name: plan.unpack(source) for name, plan in self.fields})


class _Operand:
    """None, a plain tensor, a quantised tensor or bare quantised storage."""

    def pack(self, value: Any, into: Packed) -> None:
        if value is None:
            into.tokens.append("none")
        elif isinstance(value, QuantizedMatrix):
            maker = value.quantizer
            if isinstance(maker, DelayedQuantizer) and maker.stands_for:
                maker = StaticQuantizer(maker.format)  # the same layout, and it has a key
            into.tokens.extend(["matrix", maker])
            into.tensors.extend(value.tensors())
        elif into.opened and stored_copies(value):
            into.tokens.append("quantized")
            _COPIES.pack(value.copies, into)
            _SHAPE.pack(value.shape, into)
            _DTYPE.pack(value.dtype, into)
        else:
            into.tokens.append("tensor")
            into.tensors.append(value)

    def unpack(self, source: Reader) -> Any:
        kind = next(source.tokens)
        if kind == "none":
            return None
        if kind == "tensor":
            return next(source.tensors)
        if kind == "matrix":
            return _Value().unpack(source).assemble(source.tensors)
        copies, shape, dtype = _COPIES.unpack(source), _SHAPE.unpack(source), _DTYPE.unpack(source)
        if isinstance(copies[0].data, TensorSpec):
            return TensorSpec(tuple(shape), dtype, copies[0].data.device, copies)
        return QuantizedTensor(tensors_of(copies), copies[0].quantizer, shape, dtype)


def stored_copies(operand: object) -> list[QuantizedMatrix]:
    """The copies in a quantised tensor or its spec. Anything else has none."""
    return operand.copies if isinstance(operand, (QuantizedTensor, TensorSpec)) else []


@dataclasses.dataclass
class _List:
    item: Plan

    def pack(self, value: Sequence[Any], into: Packed) -> None:
        into.tokens.append(str(len(value)))
        for item in value:
            self.item.pack(item, into)

    def unpack(self, source: Reader) -> list[Any]:
        return [self.item.unpack(source) for _ in range(int(next(source.tokens)))]


@dataclasses.dataclass
class _Optional:
    inner: Plan

    def pack(self, value: Any, into: Packed) -> None:
        into.tokens.append("none" if value is None else "some")
        if value is not None:
            self.inner.pack(value, into)

    def unpack(self, source: Reader) -> Any:
        return None if next(source.tokens) == "none" else self.inner.unpack(source)


@dataclasses.dataclass
class _Marked:
    inner: Plan
    differentiable: bool
    activation: bool

    def pack(self, value: Any, into: Packed) -> None:
        start = len(into.tensors)
        self.inner.pack(value, into)
        if self.differentiable:
            into.differentiable.append(start if isinstance(value, Tensor) else None)
        if self.activation:
            into.activations.extend(range(start, len(into.tensors)))

    def unpack(self, source: Reader) -> Any:
        return self.inner.unpack(source)


class _Size:
    def pack(self, value: int, into: Packed) -> None:
        into.sizes.append(value)

    def unpack(self, source: Reader) -> int:
        return next(source.sizes)


class _Object:
    def pack(self, value: Any, into: Packed) -> None:
        into.tokens.append(value)

    def unpack(self, source: Reader) -> Any:
        return next(source.tokens)


class _Value:
    def pack(self, value: Any, into: Packed) -> None:
        link = value.stands_for if isinstance(value, DelayedQuantizer) else value
        if isinstance(link, Link):
            into.tokens.extend(["link", link.settings])
            into.tensors.extend([link.scale, link.history])
            into.links.append(link)
        else:
            into.tokens.append(value)

    def unpack(self, source: Reader) -> Any:
        token = next(source.tokens)
        if isinstance(token, str) and token == "link":
            link = Link(next(source.tensors), next(source.tensors), next(source.tokens))
            source.recorders.append(link.recorder())
            return source.recorders[-1]
        return from_key(token) if isinstance(token, str) else token


class _Flag:
    def pack(self, value: bool, into: Packed) -> None:
        into.tokens.append("yes" if value else "no")

    def unpack(self, source: Reader) -> bool:
        return bool(next(source.tokens) == "yes")


class _DType:
    def pack(self, value: torch.dtype, into: Packed) -> None:
        into.tokens.append(f"{value}")

    def unpack(self, source: Reader) -> Any:
        return getattr(torch, next(source.tokens).removeprefix("torch."))


_COPIES, _SHAPE, _DTYPE = _List(_Operand()), _List(_Size()), _DType()
_SCALARS: dict[type, Plan] = {int: _Size(), bool: _Flag(), str: _Object(), torch.dtype: _DTYPE}
