"""A user's own op, from plain data and a few lines of maths."""

from __future__ import annotations

import inspect
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from quantcheck.harness.spec.axes import BASE, check_name
from quantcheck.harness.spec.errors import UsageError, unknown

if TYPE_CHECKING:
    from torch import Tensor

TOKENS, OUTPUT, CASTS = "tokens", "output", "casts"
_MOST_DIMENSIONS = 6

Value = bool | int | float | str | None
Axes = Mapping[str, str]  # by tensor


class Casts(Protocol):
    """Marks the places at which the maths of a declared op loses precision.

    Examples:
        ```python
        def maths(casts: quantcheck.Casts, x, gate):
            return casts.quantize(x * casts.may_round(gate.sigmoid()))
        ```
    """

    def may_round(self, values: Tensor) -> Tensor:
        """An implementation may round these to the activations' dtype, or keep them in float32."""

    def quantize(self, values: Tensor, role: Literal["input", "weight"] = "input") -> Tensor:
        """Quantised as that operand of the recipe is, with blocks along the last axis.

        Gives the dequantised values. They may have been rounded first, as by `may_round`.
        """

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T`, with both quantised by the recipe, on the GPU's accumulator."""

    def activation(self, name: str, values: Tensor) -> Tensor:
        """One of the activations of `layernorm_mlp`, in any of its legal forms.

        A gated one takes the two halves of the last axis, and activates the first.
        """


@dataclass(frozen=True, kw_only=True, eq=False)
class OpDeclaration:
    name: str
    maths: Callable[..., Any] | None  # None where it is not imported
    dims: tuple[str, ...]
    args: Axes
    params: Axes
    weights: Axes
    results: Axes
    options: Mapping[str, Value]
    variants: Mapping[str, Mapping[str, Value]]
    # Verdicts are remembered by it, and two declarations of one name may differ in their maths.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)


def declare_op(
    name: str,
    maths: Callable[..., Any],
    *,
    dims: Iterable[str] | str,
    args: Axes,
    results: Axes | str,
    params: Axes | None = None,
    weights: Axes | None = None,
    options: Mapping[str, Value] | None = None,
    variants: Mapping[str, Mapping[str, Value]] | None = None,
) -> OpDeclaration:
    """Declare an op of your own, to give to `Subject.implements`. It has no backward pass.

    A tensor is described by its axes, as in `"tokens 2*features"`. An axis is a product of
    dimensions, whole numbers and options. [Add an op](../how-to/add-an-op.md) has the rest.

    Args:
        name: Its name in cells' ids, which no built-in op may have.
        maths: Computes the results in PyTorch. By the names of its parameters, it gets `casts`,
            any of the tensors in float64, and any of the options.
        dims: The dimensions whose sizes quantcheck chooses. The first must be `"tokens"`.
        args: The call's arguments, in order, each with its axes.
        results: The axes of the result. Several are a mapping that begins with `"output"`.
        params: What `case.params` holds with values near 1, as a norm's weight has.
        weights: What `case.params` holds for a matrix multiplication.
        options: What `case.options` holds. A tensor that has an option's name is there only where
            that option is true, and is otherwise None in the maths.
        variants: By name, the options that each changes.

    Examples:
        ```python
        square_quant = quantcheck.declare_op(
            "square_quant",
            lambda casts, x: casts.quantize(x * x),
            dims=["tokens", "features"],
            args={"x": "tokens features"},
            results="tokens features",
        )
        ```
    """
    check_name("op", name)
    try:
        declared = OpDeclaration(
            name=name,
            maths=maths,
            dims=_dims(dims),
            args=_named("args", args),
            params=_named("params", params or {}),
            weights=_named("weights", weights or {}),
            results=_named("results", {OUTPUT: results} if isinstance(results, str) else results),
            options=_options("options", options or {}),
            variants=_variants(variants or {}, options or {}),
        )
        _check_tensors(declared)
        _check_maths(declared)
    except UsageError as error:
        raise UsageError(f"op {name}: {error}") from None
    return declared


def _dims(given: object) -> tuple[str, ...]:
    names = tuple(given.split() if isinstance(given, str) else _listed(given))
    if not all(isinstance(each, str) and each.isidentifier() for each in names):
        raise UsageError(f"`dims` must be names, not {given!r}")
    if names[:1] != (TOKENS,) or len(set(names)) < len(names) or len(names) > _MOST_DIMENSIONS:
        raise UsageError(
            f'`dims` must be up to {_MOST_DIMENSIONS} different names, beginning with "tokens", '
            f"not {given!r}"
        )
    return names


def _listed(given: object) -> Iterable[Any]:
    return given if isinstance(given, list | tuple) else [None]


def _named(key: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"`{key}` must be a mapping by name, not {given!r}")
    for name in given:
        if not isinstance(name, str) or not name.isidentifier() or name == CASTS:
            raise UsageError(f"`{key}` cannot have the name {name!r}")
    return dict(given)


def _options(key: str, given: object) -> dict[str, Value]:
    options = _named(key, given)
    for name, value in options.items():
        if not isinstance(value, Value):
            raise UsageError(f"`{key}`: {name} must be a number, a string or a bool, not {value!r}")
    return options


def _variants(given: object, options: Iterable[str]) -> dict[str, dict[str, Value]]:
    variants = {}
    for name, changes in _named("variants", given).items():
        if name == BASE:
            raise UsageError("`variants` cannot change base, which has the `options` themselves")
        variants[name] = _options(f"variants[{name!r}]", changes)
        for key in variants[name].keys() - set(options):
            raise UsageError(f"`variants`: {name}: {unknown('option', key, options)}")
    return variants


def _check_tensors(op: OpDeclaration) -> None:
    every = [op.options, *({**op.options, **changes} for changes in op.variants.values())]
    sizes = [n for n in op.options if all(type(o[n]) is int and o[n] > 0 for o in every)]  # type: ignore[operator]
    kinds = {"args": op.args, "params": op.params, "weights": op.weights, "results": op.results}
    given, used = dict[str, list[str]](), set[str]()
    for key, tensors in kinds.items():
        for name, axes in tensors.items():
            if not isinstance(axes, str) or not axes.split():
                raise UsageError(f'`{key}`: {name} needs axes, as in "tokens width", not {axes!r}')
            factors = [factor for axis in axes.split() for factor in axis.split("*")]
            for factor in factors:
                if factor not in (*op.dims, *sizes) and not (factor.isdecimal() and int(factor)):
                    raise UsageError(
                        f"`{key}`: {name}: {unknown('dimension', factor, [*op.dims, *sizes])}"
                    )
            if name in given and (key != "results" or given[name] != axes.split()):
                raise UsageError(f"`{key}`: another tensor is named {name}")
            if key in ("params", "weights") and TOKENS in factors:
                raise UsageError(f"`{key}`: {name} cannot have tokens, which differ between calls")
            if TOKENS in factors and (factors.count(TOKENS) > 1 or TOKENS not in axes.split()):
                raise UsageError(f"`{key}`: {name} can have the tokens only as one whole axis")
            given[name] = axes.split()
            used.update(factors if key != "results" else ())
    if next(iter(op.args), None) in (None, *op.options):
        raise UsageError("`args` needs a first argument, which no option turns off")
    if next(iter(op.results), None) != OUTPUT or OUTPUT in op.options:
        raise UsageError('`results` must begin with "output", which no option turns off')
    for name in op.dims:
        if name in op.options or name not in used:
            raise UsageError(
                f"`dims`: {name} must be an axis of what a call is given, and no option"
            )


def _check_maths(op: OpDeclaration) -> None:
    if not callable(op.maths):
        raise UsageError(f"`maths` must be a function, not {op.maths!r}")
    known = [CASTS, *op.args, *op.params, *op.weights, *op.options]
    for name, each in inspect.signature(op.maths).parameters.items():
        if name not in known and each.default is each.empty and each.kind != each.VAR_KEYWORD:
            raise UsageError(f"`maths`: {unknown('parameter', name, dict.fromkeys(known))}")
