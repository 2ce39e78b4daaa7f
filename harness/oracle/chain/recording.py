"""Maths in plain PyTorch as steps of a chain, each with a bound on its error in float32."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from quantcheck.harness.oracle.accumulation import SCALING_ERROR
from quantcheck.harness.oracle.chain.graph import Constant, Node, Step
from quantcheck.harness.spec.errors import UsageError

_ROUNDING = 2.0**-24
_PRODUCTS = ("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "linear", "einsum")
_CONVERSIONS = ("to", "type", "type_as", "float", "half", "bfloat16")
_TO_PYTHON = ("item", "tolist", "numpy", "__array__", "__bool__", "__float__", "__int__")
_WRITES = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")


@dataclass(frozen=True, eq=False)
class _Term:
    """One of a function's results. Among its arguments, other terms stand for tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    index: int | None
    sources: tuple["_Term | Node", ...]

    def given(self, value_of: Callable[["_Term | Node"], Tensor]) -> Tensor:
        def filled(arg: Any) -> Any:
            return value_of(arg) if isinstance(arg, _Term | Node) else arg

        kwargs = {key: _mapped(filled, value) for key, value in self.kwargs.items()}
        result = self.function(*_mapped(filled, self.args), **kwargs)
        tensor: Tensor = result if self.index is None else result[self.index]
        return tensor


class _Bounded(NamedTuple):
    value: Tensor
    error: Tensor | float = 0.0


class Recording(TorchFunctionMode):
    """While it is active, it notes how each tensor follows from those that `name` has given."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, _Term | Node]] = {}  # the tensor keeps its id in use
        self.is_paused = False

    @property
    def values(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._known.values() if tensor.is_floating_point()]

    def name(self, node: Node, value: Tensor) -> Tensor:
        """A tensor that stands for the node."""
        tensor = value.clone()
        self._known[id(tensor)] = tensor, node
        return tensor

    def is_named(self, tensor: Tensor) -> bool:
        return isinstance(self._term(tensor), Node)

    def node(self, tensor: Tensor) -> Node:
        """One step for all that was computed since the last named tensors."""
        term = self._term(tensor)
        if not isinstance(term, _Term):
            return term if isinstance(term, Node) else Constant(tensor)
        inputs = _inputs(term)

        def evaluate(*values: Tensor, bounds: bool = False) -> _Bounded:
            return _evaluate(term, dict(zip(inputs, map(_Bounded, values), strict=True)), bounds)

        return Step(
            lambda *values: evaluate(*values).value.double(),
            *inputs,
            error=lambda result, *values: torch.as_tensor(evaluate(*values, bounds=True).error),
        )

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, sources = kwargs or {}, list[_Term | Node]()

        def noted(arg: Any) -> Any:
            if (term := self._term(arg)) is not arg:
                sources.append(term)
            return term

        terms = _mapped(noted, args), {key: _mapped(noted, arg) for key, arg in kwargs.items()}
        if self.is_paused or not sources:
            return function(*args, **kwargs)
        _check(getattr(function, "__name__", ""), kwargs)
        result = function(*args, **kwargs)
        several = isinstance(result, tuple | list)
        for index, each in enumerate(result if several else [result]):
            if isinstance(each, Tensor) and id(each) not in self._known:
                made = _Term(
                    function, *terms, index if several else None, (*dict.fromkeys(sources),)
                )
                self._known[id(each)] = each, made
        return result

    def _term(self, arg: Any) -> Any:
        return self._known[id(arg)][1] if id(arg) in self._known else arg


def _check(name: str, kwargs: dict[str, Any]) -> None:
    if name in _CONVERSIONS:
        raise UsageError(f"it works in float64, so drop .{name}(), or mark it with casts.may_round")
    if name in _TO_PYTHON:
        raise UsageError("it turns a tensor's values into Python's: use torch.where and the like")
    in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    if in_place or kwargs.get("inplace") or kwargs.get("out") is not None:
        raise UsageError(f"it writes to a tensor, in {name}: make a new one instead")


def _mapped(change: Callable[[Any], Any], arg: Any) -> Any:
    if type(arg) in (tuple, list):
        return type(arg)(_mapped(change, each) for each in arg)
    return change(arg)


def _inputs(term: _Term) -> list[Node]:
    @functools.cache
    def of(each: _Term | Node) -> Sequence[Node]:
        if isinstance(each, Node):
            return [each]
        return list(dict.fromkeys(node for source in each.sources for node in of(source)))

    return list(of(term))


def _evaluate(term: _Term | Node, known: dict[Any, _Bounded], bounds: bool) -> _Bounded:
    if isinstance(term, _Term) and term not in known:
        given = {source: _evaluate(source, known, bounds) for source in term.sources}
        value = term.given(lambda source: given[source].value)
        is_bounded = bounds and value.is_floating_point()
        known[term] = _Bounded(value, _error(term, value, given) if is_bounded else 0.0)
    return known[term]


def _error(term: _Term, value: Tensor, given: dict[Any, _Bounded]) -> Tensor:
    """To first order: how far each argument's error moves the result, and its own roundings."""
    values, error = {source: each.value for source, each in given.items()}, value.abs()
    terms = max(each.numel() for each in values.values()) / max(value.numel(), 1)
    if getattr(term.function, "__name__", "") in _PRODUCTS:  # whose terms cancel, unlike errors
        values = {source: each.abs() for source, each in values.items()}
        value, terms = term.given(values.__getitem__), max(v.shape[-1] for v in values.values())
    # A sum's roundings are independent, and each is in proportion to its terms.
    summing, error = _ROUNDING * math.sqrt(max(terms, 1)), SCALING_ERROR * error
    for source, each in given.items():
        if each.value.is_floating_point():
            moved = values | {source: values[source] + each.error + summing * each.value.abs()}
            error = error + (term.given(moved.__getitem__) - value).abs()
    return error.nan_to_num(0.0, 0.0)
