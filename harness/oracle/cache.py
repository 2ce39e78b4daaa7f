"""The verdict on a paged cache: new rows are quantised into their slots, and no others change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantcheck.harness.oracle.cast import CastExpectation
from quantcheck.harness.oracle.prequantized import GivenOperand
from quantcheck.harness.oracle.verdict import Result, Verdict
from quantcheck.harness.spec.recipes import Cast, ScaleRule
from quantcheck.harness.spec.subject import Quantized, Scaled


def rows_at(cache: Scaled, slots: Tensor, cast: Cast) -> Scaled:
    """A row for each head of each of these slots, from tensors of [pages, slots, heads, ...]."""
    held = [_bytes(t)[slots].view(t.dtype).view(-1, t.shape[-1]) for t in _held(cache)]
    given = [torch.tensor([[cast.static_scale]])] if cast.static_scale else []
    return Scaled(*held, *given)


def values_at(cache: Scaled, slots: Tensor, cast: Cast) -> Tensor:
    """[slots, heads, size]."""
    values = GivenOperand(rows_at(cache, slots, cast), cast).unquantised
    return torch.unflatten(values, 0, (len(slots), -1))


@dataclass(frozen=True)
class CacheExpectation:
    """Its values, in messages and for a diagnosis, are the new rows alone."""

    before: Scaled
    slots: Tensor
    cast: Cast  # by which it is laid out
    rows: CastExpectation

    def judge(self, draws: Sequence[Result]) -> Verdict:
        for draw in draws:
            assert isinstance(draw, Scaled)
            pairs = zip(_held(self.before), _held(draw), strict=True)
            changed = torch.stack([(_bytes(a) != _bytes(b)).any(dim=1) for a, b in pairs]).any(0)
            if len(others := changed.index_fill(0, self.slots, False).nonzero()):
                page, offset = divmod(int(others[0]), draw.data.shape[1])
                problem = (
                    f"expected only the given slots to change, saw {len(others)} other(s) written, "
                    f"such as slot {offset} of page {page}"
                )
                return Verdict(None, None, problem)
        verdict = self.rows.judge(list(map(self._written, draws)))
        placed = verdict.problem and f"in a row for each new token and head, {verdict.problem}"
        return replace(verdict, problem=placed)

    def legal(self, near: Sequence[Result] = ()) -> Tensor:
        return self.rows.legal(list(map(self._written, near)))

    def decoded(self, draw: Result) -> Result:
        assert isinstance(draw, Scaled)
        return values_at(draw, self.slots, self.cast).flatten(0, 1)

    def _written(self, draw: Result) -> Result:
        assert isinstance(draw, Scaled)
        data, scales, _ = rows_at(draw, self.slots, self.cast)
        return data if self.cast.rule is ScaleRule.NONE else Quantized(data, scales)  # type: ignore[arg-type]


def _held(cache: Scaled) -> list[Tensor]:
    return [tensor for tensor in cache if tensor is not None]


def _bytes(tensor: Tensor) -> Tensor:
    """A row for each slot."""
    return tensor.view(torch.uint8).flatten(0, 1).flatten(1)
