"""Sums across ranks, whose dtype and order are an implementation's choice."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from quantcheck.harness.oracle.accumulation import SCALING_ERROR
from quantcheck.harness.oracle.chain.graph import Node, Option, Step, Use
from quantcheck.harness.oracle.chain.rounded import Rounded
from quantcheck.harness.oracle.rounding import spacing
from quantcheck.harness.spec.formats import Format

# TransformerEngine adds it to the sum, vLLM to the first rank's part, and DTensor to each part.
_BIAS_PLACES = ("to the sum", "on the first rank", "in equal shares")


def reduced(name: str, partials: Sequence[Node], dtype: Format, bias: Tensor | None = None) -> Node:
    """Each part travels in `dtype` or in float32, and they are added in either, in any order."""
    parts: list[Node] = [Use(f"{name} part", each) for each in partials]
    place = Option(f"{name} bias", "usual", _BIAS_PLACES)
    if bias is not None:
        bias = bias.double()
        early = (functools.partial(_early, bias, rank, len(parts)) for rank in range(len(parts)))
        biased = (Step(add, part, place) for add, part in zip(early, parts, strict=True))
        parts = [Use(f"{name} biased part", Rounded(each, None, dtype)) for each in biased]
    total: Node = Step(
        lambda *terms: torch.stack(terms).sum(dim=0), *parts, error=functools.partial(_error, dtype)
    )
    if bias is not None:
        rounded = Use(f"{name} sum", Rounded(total, dtype, None))
        total = Step(lambda each, where: each + bias * (where == _BIAS_PLACES[0]), rounded, place)
    return Rounded(total, dtype, None)


def _early(bias: Tensor, rank: int, ranks: int, part: Tensor, place: str) -> Tensor:
    return part + bias * (0.0, float(not rank), 1 / ranks)[_BIAS_PLACES.index(place)]


def _error(dtype: Format, total: Tensor, *terms: Tensor) -> Tensor:
    """A ring's order differs from element to element. Each sum but the last may be rounded."""
    largest = torch.stack(terms).abs().sum(dim=0)
    roundings = max(len(terms) - 2, 0)
    return SCALING_ERROR * largest + math.sqrt(roundings) * spacing(largest, dtype) / 2
