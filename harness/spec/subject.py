"""The protocol between the harness and an implementation under test."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from quantcheck.harness.spec.axes import BASE, NO_FALLBACK, check_name
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.recipes import RECIPES, Recipe
from quantcheck.harness.spec.user_ops import OpDeclaration

if TYPE_CHECKING:
    import torch


class Quantized(NamedTuple):
    """A quantiser's raw output, which is compared byte for byte.

    Attributes:
        data: The codes in the input's orientation, in the format's dtype or as `uint8`. FP4 is
            packed along the blocks, with the even-indexed value in the low four bits.
        scales: One decode factor for each block, with no padding and no swizzle.

    Examples:
        ```python
        def quantize(x):
            decode = x.abs().max().float().clamp(min=1e-12) / 448
            codes = (x.float() / decode).clamp(-448, 448).to(torch.float8_e4m3fn)
            return quantcheck.Quantized(codes, decode)
        ```
    """

    data: torch.Tensor
    scales: torch.Tensor


class Scaled(NamedTuple):
    """An operand of `gemm` or `grouped_gemm`, quantised already, with the summed dimension last.

    Attributes:
        data: The codes, laid out as in `Quantized`. FP4 comes as `uint8`.
        scales: One decode factor for each block. The recipe `bf16` has none.
        tensor_scale: NVFP4's decode factor for the whole tensor.

    Examples:
        ```python
        def rowwise_gemm(a: quantcheck.Scaled, b: quantcheck.Scaled, bias):
            product = (a.data.float() * a.scales) @ (b.data.float() * b.scales).t()
            return (product if bias is None else product + bias).bfloat16()
        ```
    """

    data: torch.Tensor
    scales: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None


class Shifted(NamedTuple):
    """In place of `Scaled`, where the recipe gives the operand zero points.

    Attributes:
        data: The codes, as `int8`.
        scales: One decode factor for each block.
        zero_points: The code of zero in each block, as `int8`.

    Examples:
        ```python
        def dequantised_rows(b: quantcheck.Shifted):
            return (b.data.float() - b.zero_points) * b.scales
        ```
    """

    data: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor


Stored = Scaled | Shifted


@dataclass(frozen=True, kw_only=True)
class Case:
    """What a builder is asked to build. quantcheck makes it, and the builder only reads it.

    Attributes:
        op: The op's name.
        recipe: The recipe, whose name is `recipe.name`.
        variant: The variant's name, which is usually `"base"`.
        fallback: The fallback's name, which is usually `"none"`.
        options: The op's settings, as the variant leaves them.
        params: The parameters by name, on `device`. quantcheck updates them in place between
            calls, unless the weights are fixed, and reads their `.grad`.
        checkpoint: Where the weights are fixed: each of them by name, already quantised, as a list
            of the layers that were merged into it. Only the variant `merged` has more than one.
        scales: The float32 decode factors of a static recipe, by role. They never change.
        device: Where to make tensors. It is the meta device when building for a target.
        dtype: The dtype of the activations.
        generation: The device's, such as `"sm90"` or `"cpu"`, or the target's that it stands for.
        native: Whether that generation has a matrix multiplication for the recipe.
        probe: For `train_step`: call it with the model's modules by name, so that quantcheck sees
            their values.
        mesh: In a variant that runs on several ranks, their one-dimensional `DeviceMesh`. `params`
            and each call's tensors are then this rank's shares.
        timed: Whether it is for `quantcheck bench`, which times no kernel in Triton's interpreter.

    Examples:
        ```python
        def linear(case: quantcheck.Case):
            return lambda x: mylib.linear(x, **case.params, recipe=case.recipe.name)
        ```
    """

    op: str
    recipe: Recipe
    variant: str
    fallback: str
    options: Mapping[str, Any]
    params: Mapping[str, torch.nn.Parameter]
    checkpoint: Mapping[str, Sequence[Stored]] = field(default_factory=dict)
    scales: Mapping[str, torch.Tensor]
    device: torch.device
    dtype: torch.dtype
    generation: str
    native: bool
    probe: Callable[[Mapping[str, torch.nn.Module]], None]
    mesh: Any = None
    timed: bool = False


@dataclass(frozen=True)
class Rewrite:
    """A pass over Inductor's post-grad graph, and what it should do to a call's graphs.

    Attributes:
        run: The pass. It changes a graph in place, and returns its number of matches or None.
        matches: The exact number, over the forward and the backward graph of each compilation.
            A pass that returns None must change a graph, unless this is 0, and `nodes` says how.
            The op `attention_quant` has its own.
        nodes: The exact counts before and after, by operator or by a predicate on a node. A
            mutating custom op is found inside its wrapper, and dead nodes are gone afterwards.
        misses: Says why the last run matched no more. The result quotes it.
        options: The Inductor settings that the pass needs, such as
            `{"enable_auto_functionalized_v2": False}`.

    Examples:
        ```python
        quantcheck.Rewrite(cancel_negations, matches=1, nodes={torch.ops.aten.neg.default: (2, 0)})
        ```
    """

    run: Callable[[torch.fx.Graph], int | None]
    _: KW_ONLY
    matches: int | None = None
    nodes: Mapping[Any, tuple[int, int]] = field(default_factory=dict)
    misses: Callable[[], Iterable[str]] = tuple
    options: Mapping[str, Any] = field(default_factory=dict)


class Tracer(Protocol):
    def __call__(self, *, mode: Any, dynamic: bool | None, backend: Any) -> Callable[..., Any]:
        """A step that traces itself, and compiles with `backend(graph, example_inputs)`."""


@dataclass(frozen=True)
class Hooked:
    """What a builder returns where some of its work must stay outside the compiled call.

    Attributes:
        call: The callable under test. Nothing else is compiled.
        around: `around(call, *args, **kwargs)` runs in place of each call, and must make it. It is
            part of the cell's timing.
        after_backward: Runs after the backward pass, before the gradients are read.
        context: Returns a context manager, inside which each forward and backward pass runs.
        amax_histories: Returns delayed scaling's raw histories for the `state` check, with keys
            such as `"input"`, `"fc1_weight"` or `"grad_output3"`.
        operands_seen: Returns the tensors that the subject's debug hooks saw in this step.
        rewrite: A graph pass, which runs in the modes that use Inductor.
        trace: `trace(mode=..., dynamic=..., backend=...)` returns a step that traces itself, which
            the modes `regional` and `full` call.
        state: For the variant `resumed`: what has the `state_dict` and `load_state_dict`, if that
            is not `call`.
        quantized_gathers: Promises that operands travel between ranks only once they are quantised.

    Examples:
        ```python
        quantcheck.Hooked(layer, after_backward=layer.backward_dw)
        ```
    """

    call: Callable[..., Any]
    _: KW_ONLY
    around: Callable[..., Any] | None = None
    after_backward: Callable[[], object] | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    amax_histories: Callable[[], Mapping[str, torch.Tensor]] | None = None
    operands_seen: Callable[[], Sequence[torch.Tensor]] | None = None
    rewrite: Rewrite | None = None
    trace: Tracer | None = None
    state: Any = None
    quantized_gathers: bool = False


Builder = Callable[[Case], Callable[..., Any] | Hooked]
_WEIGHTS = ("updated", "fixed")
_B = TypeVar("_B", bound=Builder)


@dataclass(frozen=True)
class Implementation:
    op: str
    recipes: tuple[str, ...]
    variants: tuple[str, ...]
    fallbacks: tuple[str, ...]
    emulates: bool
    fixed_weights: bool
    build: Builder


class Subject:
    """A library under test. A subject's file holds one in an attribute named `subject`.

    Args:
        name: The first part of its cells' ids.
        requires: The import names of the modules that it needs. A run records their versions, and
            judges none of its cells if one is missing.
        expectations: The path of its TOML file of xfails and skips.

    Examples:
        ```python
        subject = quantcheck.Subject("mylib", requires=["mylib"], expectations="mylib.toml")
        ```
    """

    def __init__(
        self,
        name: str,
        *,
        requires: Iterable[str] = (),
        expectations: str | os.PathLike[str] | None = None,
    ) -> None:
        check_name("subject", name)
        self.name = name
        self.requires = _names(requires)
        self.expectations = None if expectations is None else Path(expectations)
        self._implementations: list[Implementation] = []
        self._recipes: dict[str, Recipe] = {}
        self._ops: dict[str, OpDeclaration] = {}

    def implements(
        self,
        op: str | OpDeclaration,
        *,
        recipes: Iterable[str | Recipe],
        variants: Iterable[str] = (),
        fallbacks: Iterable[str] = (),
        emulates: bool = False,
        weights: Literal["updated", "fixed"] = "updated",
    ) -> Callable[[_B], _B]:
        """A decorator that registers a builder: a function from a `Case` to the callable to test.

        Args:
            op: A built-in op's name, or what `declare_op` returned.
            recipes: Names of built-in recipes, or what `declare_recipe` returned.
            variants: The variants that the builder handles beside `base`.
            fallbacks: The fallbacks that it handles beside `none`.
            emulates: Whether it also runs on a GPU that has no matrix multiplication for a recipe.
            weights: `"fixed"` if it reads the parameters only once, as a layer for inference does.
                It is then called anew for each set of them, and only the forward pass is judged.

        Examples:
            ```python
            @subject.implements("linear", recipes=["bf16"])
            def linear(case):
                return lambda x: torch.nn.functional.linear(x, **case.params)
            ```
        """
        if weights not in _WEIGHTS:
            raise unknown("value of `weights`", weights, _WEIGHTS)
        if isinstance(op, OpDeclaration) and self._ops.setdefault(op.name, op) is not op:
            raise UsageError(f"two ops are named {op.name!r}: rename one")
        listed = [recipes] if isinstance(recipes, str | Recipe) else list(recipes)
        for own in (recipe for recipe in listed if isinstance(recipe, Recipe)):
            if recipes_of(self).get(own.name, own) != own:
                raise UsageError(f"two recipes are named {own.name!r}: rename one")
            self._recipes[own.name] = own
        names = tuple(recipe.name if isinstance(recipe, Recipe) else recipe for recipe in listed)

        def register(build: _B) -> _B:
            self._implementations.append(
                Implementation(
                    op.name if isinstance(op, OpDeclaration) else op,
                    names,
                    (BASE, *_names(variants)),
                    (NO_FALLBACK, *_names(fallbacks)),
                    emulates,
                    weights == "fixed",
                    build,
                )
            )
            return build

        return register


def implementations(subject: Subject) -> list[Implementation]:
    return subject._implementations


def declarations_of(subject: Subject) -> Subject:
    """A copy without its builders, which another process can read without importing it."""
    path = subject.expectations and subject.expectations.absolute()
    copy = Subject(subject.name, requires=subject.requires, expectations=path)
    copy._implementations = [replace(each, build=_not_loaded) for each in subject._implementations]
    copy._recipes = subject._recipes
    copy._ops = {name: replace(each, maths=None) for name, each in subject._ops.items()}
    return copy


def _not_loaded(case: Case) -> Hooked:
    raise RuntimeError("this process has only the subject's declarations")


def recipes_of(subject: Subject) -> dict[str, Recipe]:
    """The built-in ones, and then its own."""
    return {**RECIPES, **subject._recipes}


def declared_ops(subject: Subject) -> Mapping[str, OpDeclaration]:
    return subject._ops


def find_implementation(subject: Subject, op: str, recipe: str) -> Implementation | None:
    matches = (i for i in implementations(subject) if i.op == op and recipe in i.recipes)
    return next(matches, None)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
