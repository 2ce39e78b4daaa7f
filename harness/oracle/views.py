"""Views of a quantised tensor, which must commute with dequantising it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.oracle.cast import CastExpectation
from quantcheck.harness.oracle.verdict import Result, Verdict, shape_problem

View = Callable[[Any], Any]


def views(block: int) -> dict[str, View]:
    """Of a matrix that is at least two such blocks each way. Slices begin at the second."""
    return {
        "transposed": lambda q: q.t(),
        "reshaped": lambda q: q.reshape(-1, block, q.shape[-1]),
        "transposed_and_reshaped": lambda q: q.t().reshape(-1, q.shape[0]),
        "later_rows": lambda q: q[block:],
        "later_columns": lambda q: q[:, block:],
        "transposed_later_rows": lambda q: q.t()[block:],
    }


@dataclass(frozen=True)
class ViewExpectation:
    """A result of None says that the library refuses the view."""

    whole: CastExpectation
    view: View

    def judge(self, draws: Sequence[Result]) -> Verdict:
        if all(draw is None for draw in draws):
            return Verdict(None, None)
        legal = self.whole.legal()
        places = self.view(torch.arange(legal.numel()).view(legal.shape))
        matrices = []
        for draw in draws:
            if problem := shape_problem(draw, places.shape):
                return Verdict(None, None, problem)
            assert isinstance(draw, Tensor)
            matrices.append(
                legal.clone(memory_format=torch.contiguous_format).put_(places, draw.double())
            )
        shown = torch.zeros(legal.shape, dtype=torch.bool).put_(
            places, torch.ones_like(places).bool()
        )
        verdict = replace(self.whole, judged=shown).judge(matrices)
        where = verdict.problem and f"{verdict.problem}, counting as before the view"
        return replace(verdict, problem=where)
