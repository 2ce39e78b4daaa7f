"""A call's tensors, with their axes named, and what follows from those alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.spec.formats import Format
from quantcheck.harness.spec.recipes import Cast

OUTPUT = "output"

Sizes = Mapping[str, int]  # by dimension
Filler = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Arg:
    """An argument, a parameter or a result.

    `dims` names its axes, as in "tokens inner" or "2*outer inner". "..." stands for any others.
    """

    dims: str
    _: KW_ONLY
    role: str = "input"  # the recipe's operand that it is. A parameter may be a GEMM's "weight"
    # By dimension: what its filler blocks hold at a real size, or those of a result's gradient.
    fillers: Mapping[str, Filler] = field(default_factory=dict)
    positions: str | None = None  # the dimension, if its values are positions along one
    per_position: int = 1  # such values count in this many parts of one, as a page's slots do
    counts: str | None = None  # or if they are the lengths of runs, each with weights of its own
    dtype: Format | None = None  # of a result that is not in the activations'
    view: bool = False  # a result that is None where the library refuses it
    cast: Cast | None = None  # of a result that may come as `Quantized`, in its own orientation

    def shape(self, sizes: Sizes) -> torch.Size:
        def length(axis: str) -> int:
            return math.prod(int(n) if n.isdigit() else sizes[n] for n in axis.split("*"))

        return torch.Size(map(length, self.dims.split()))

    def axis(self, dimension: str) -> int | None:
        axes = self.dims.split()
        for index, axis in enumerate(axes):
            if dimension in axis.split("*"):
                return index - len(axes) if "..." in axes[:index] else index
        return None

    def parts(self, axis: int) -> int:
        """How many times that axis holds its dimension, as a gated layer's weight does twice."""
        return math.prod(int(n) for n in self.dims.split()[axis].split("*") if n.isdigit())


@dataclass(frozen=True, kw_only=True)
class Signature:
    args: Mapping[str, Arg]
    params: Mapping[str, Arg] = field(default_factory=dict)
    results: Mapping[str, Arg]  # in the order in which a call returns them, from OUTPUT
    probes: Mapping[str, Arg] = field(default_factory=dict)  # what is seen inside a whole model
    # What a call writes to, and is judged on: the parameters with each one's codes and scales.
    caches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def written(self) -> set[str]:
        return {name for names in self.caches.values() for name in names}

    @property
    def weights(self) -> list[str]:
        """The parameters that are GEMM operands."""
        return [name for name, param in self.params.items() if param.role == "weight"]

    def find(self, name: str) -> Arg:
        """A gradient has its tensor's axes, and a field of `Quantized` its result's."""
        known = {**self.args, **self.params, **self.results, **self.probes}
        spellings = name, name.removeprefix("grad_"), name.rpartition(".")[0]
        return next(known[each] for each in spellings if each in known)

    def dynamic_dims(self, args: Sequence[Any]) -> list[tuple[Tensor, int]]:
        """The axes that follow the token count, among a call's arguments."""
        flat = (each for arg in args for each in (arg if isinstance(arg, tuple) else [arg]))
        given = zip((each for each in flat if each is not None), self.args.values(), strict=False)
        return [(tensor, axis) for tensor, arg in given if (axis := arg.axis("tokens")) is not None]

    def layers(self, args: Sequence[Tensor]) -> int:
        """How many linear layers get rows from a sample's arguments."""
        runs = (tensor for tensor, arg in zip(args, self.args.values(), strict=True) if arg.counts)
        return next((int(each.count_nonzero()) for each in runs), len(self.weights))

    def flops(self, sizes: Sizes) -> int:
        """Of the forward pass, in which a token meets each weight, or only its own run's."""
        weights = sum(self.params[name].shape(sizes).numel() for name in self.weights)
        runs = math.prod(arg.shape(sizes).numel() for arg in self.args.values() if arg.counts)
        return 2 * sizes["tokens"] * weights // runs

    def nbytes(self, name: str, sizes: Sizes, dtype: Format) -> int:
        """In `dtype`, unless it states its own."""
        arg = self.find(name)
        stored = arg.cast.format if arg.cast else arg.dtype or dtype
        return arg.shape(sizes).numel() * stored.bits // 8
