"""Calling a bare product that takes only its real shapes, and finding which rows meet which expert.

That is found by changing some rows or some experts and seeing which results move. It must be what
the kernel's integer arguments say.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.indices import Told, misrouted
from quantcheck.harness.audit.layers import bits_of
from quantcheck.harness.audit.products import unwatched
from quantcheck.harness.audit.tape import Step
from quantcheck.harness.compat import pytree

_ROUNDED = 2.0**-6  # a few times, to bfloat16
_CLEAR = 1 / 4  # of a row's whole change. One that is further from all or nothing mixes several


class Route(NamedTuple):
    """Of the tokens that meet one matrix."""

    matrix: int | None  # its index in the argument
    expert: int | None  # and in the parameter
    rows: Tensor  # of the result
    sources: Tensor  # the row of the input from which each comes
    problem: str = ""  # where the kernel was told otherwise


@dataclass(frozen=True)
class Rigid:
    run: Callable[[Tensor, Mapping[Step, Tensor]], Tensor]  # with other values for some steps
    input: Tensor  # as it really was, for all experts

    def call(self, route: Route, x: Tensor) -> Tensor:
        """The other rows hold its extremes, so that a scale for all of them is its own."""
        extremes = x.detach()[torch.stack([x.abs().amax(1).argmax(), *extreme_rows(x)])]
        count, outputs = len(route.rows), []
        filled = extremes[torch.arange(len(self.input)) % len(extremes)].to(self.input)
        for part in x.split(count):
            whole = filled.index_copy(0, route.sources[: len(part)].to(x.device), part.to(filled))
            outputs.append(self.run(whole, {})[route.rows[: len(part)]])
        return torch.cat(outputs)

    @functools.cached_property
    def usual(self) -> Tensor:
        return self.run(self.input, {})

    def sources(self) -> Tensor | None:
        """The row of the input from which each of the result's comes."""

        def negated(chosen: Tensor) -> Tensor:
            return self.run(torch.where(chosen.to(x.device)[:, None], -x, x), {})

        x = self.input
        return _indices(negated, len(x), self.usual)

    def routes(self, weight: Step, stack: Tensor, told: Told | None) -> list[Route]:
        """There are none if some row mixes several tokens or several experts."""

        def emptied(chosen: Tensor) -> Tensor:
            for values in pytree.inner_tensors(copy := stack.clone()).values():
                if values.shape[:1] == stack.shape[:1]:
                    bits_of(values)[chosen] = 0
            return self.run(self.input, {weight: copy})

        sources, experts = self.sources(), _indices(emptied, len(stack), self.usual)
        if sources is None or experts is None:
            return []
        experts = experts.masked_fill(sources < 0, -1)
        found = [
            route_of(expert, expert, (experts == expert).nonzero()[:, 0], sources)
            for expert in experts[experts >= 0].unique().tolist()
        ]
        if not (found and told):
            return found
        with unwatched():
            if told.indices:
                wrong = misrouted(told, sources, experts, stack).items()
                none = sources[:0]
                return found + [Route(each, each, none, none, words) for each, words in wrong]
            # It has chosen by itself. A token with fewer experts may have an unwritten row.
            uses = torch.cat([each.sources for each in found]).bincount(minlength=len(self.input))
            return found if len(uses[self.input.any(dim=1).cpu()].unique()) == 1 else []


def route_of(matrix: int | None, expert: int | None, rows: Tensor, sources: Tensor) -> Route:
    """Without padding, which no token moves or which repeats one."""
    rows = rows[sources[rows] >= 0]
    firsts = dict(zip(sources[rows].tolist()[::-1], rows.tolist()[::-1], strict=True))
    rows = torch.tensor(sorted(firsts.values()), dtype=torch.int64)
    return Route(matrix, expert, rows, sources[rows])


def extreme_rows(x: Tensor) -> list[Tensor]:
    return [x.amax(dim=1).argmax(), x.amin(dim=1).argmin()]


def is_alike(found: Tensor, real: Tensor) -> bool:
    """But for roundings."""
    found, real = (each.detach().float().nan_to_num(0.0, 0.0, 0.0) for each in (found, real))
    return bool(torch.dist(found, real) <= _ROUNDED * real.norm())


def _indices(changed: Callable[[Tensor], Tensor], count: int, usual: Tensor) -> Tensor | None:
    """For each row of the result, which of so many things moves it, or -1. A call gives one bit."""

    def moved(chosen: Tensor) -> Tensor:
        change = changed(chosen).float() - usual.float()
        return torch.nan_to_num(change.norm(dim=1), 0.0, 0.0).cpu()

    whole = moved(torch.ones(count, dtype=torch.bool))
    found = torch.zeros(len(whole), dtype=torch.int64)
    for bit in range((count - 1).bit_length()):
        shares = moved((torch.arange(count) >> bit) % 2 == 1) / whole
        if ((shares > _CLEAR) & (shares < 1 - _CLEAR)).any():
            return None
        found += (shares > _CLEAR) * 2**bit
    return None if (found[whole > 0] >= count).any() else found.masked_fill(whole == 0, -1)
