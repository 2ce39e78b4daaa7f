"""The verdict on attention, from a float64 softmax and the roundings that a kernel may make."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.oracle.limits import Limits
from quantcheck.harness.oracle.rounding import round_nearest, spacing
from quantcheck.harness.oracle.verdict import Result, Verdict, average, norm, shape_problem
from quantcheck.harness.spec.formats import BFLOAT16, E4M3, FLOAT32, Format
from quantcheck.harness.spec.recipes import Cast

_FLOAT32_ERROR = 2.0**-FLOAT32.mantissa_bits
_TANH_ERROR = 2.0**-11  # relative, of PTX's tanh.approx.f32
# A weight may take its value's scale, and be rounded as a subnormal before it meets the code.
_UNDERFLOW = 2.0 ** (BFLOAT16.min_exponent - BFLOAT16.mantissa_bits) / 2 * E4M3.max


@dataclass(frozen=True)
class Segment:
    """One sequence, decoded. Each matrix is [heads, rows, size], with a key head for each head."""

    query: Tensor
    keys: Tensor
    values: Tensor


class Encoding(NamedTuple):
    cast: Cast
    decode: Tensor | float  # for all values, or for each of [tokens, heads * size]


@dataclass(frozen=True)
class AttentionExpectation:
    segments: Sequence[Segment]
    causal: bool
    dtype: Format  # of the queries, and of the softmax's weights where they meet the values
    output: Encoding | None = None  # the quantisation that follows
    rows: int | None = None  # only so many tokens are returned
    padding: int = 0  # so many more are returned, which may hold anything
    window: int | None = None  # a query sees only so many keys, the last of which is its own
    sinks: Tensor | None = None  # for each head, one more score, which has no value
    soft_cap: float | None = None
    weights: Format | None = None  # of the softmax's weights, if that is narrower than `dtype`

    @property
    def shape(self) -> torch.Size:
        heads, _, size = self.segments[0].query.shape
        tokens = self.rows or sum(part.query.shape[1] for part in self.segments)
        return torch.Size((tokens + self.padding, heads, size))

    def magnitudes(self) -> tuple[Tensor, Tensor]:
        """The least and the most that each value's may be, once it is rounded."""
        forms = [
            (exact.abs(), self._once_rounded(exact, worst)) for exact, _, worst in self._forms()
        ]
        least = torch.stack([size - error for size, error in forms]).amin(dim=0).clamp(min=0)
        return least, torch.stack([size + error for size, error in forms]).amax(dim=0)

    def judge(self, draws: Sequence[Result]) -> Verdict:
        (draw,) = draws
        if problem := shape_problem(draw, self.shape):
            return Verdict(None, None, problem)
        assert isinstance(draw, Tensor)
        got = draw.double().flatten(1)
        got, failures = got[: len(got) - self.padding], []
        for exact, typical, worst in self._forms():
            limits = self._limits(exact, typical, worst)
            grid = self.output.cast.format if self.output else self.dtype
            verdict = limits.judge(got, norm(spacing(limits.legal, grid)) / math.sqrt(12))
            if not verdict.problem:
                return verdict
            failures.append((norm(got - limits.legal), verdict))
        return min(failures, key=lambda failure: failure[0])[1]

    def legal(self, near: Sequence[Result] = ()) -> Tensor:
        legal = self._written(next(self._forms())[0]).view(-1, *self.shape[1:])
        rest = average(near) if near else torch.zeros(self.shape)
        return torch.cat([legal, rest[len(legal) :]]) if self.padding else legal

    def _limits(self, exact: Tensor, typical: Tensor, worst: Tensor) -> Limits:
        def bracket(error: Tensor) -> tuple[Tensor, Tensor]:
            return self._written(exact - error), self._written(exact + error)

        if self.output is not None:
            # Unfused, the result is rounded before it is cast. A code can move only where an
            # error reaches a tie, and one that does moves a whole step, so none is typical.
            typical = worst = self._once_rounded(exact, worst)
        return Limits(
            self._written(exact), self.dtype, typical=bracket(typical), worst=bracket(worst)
        )

    def _once_rounded(self, exact: Tensor, error: Tensor) -> Tensor:
        return error + spacing(exact.abs() + error, self.dtype) / 2

    def _written(self, values: Tensor) -> Tensor:
        if self.output is None:
            return round_nearest(values, self.dtype)
        cast, decode = self.output
        return round_nearest((values / decode).clamp(-cast.max, cast.max), cast.format)

    def _forms(self) -> Iterator[tuple[Tensor, ...]]:
        """The cache may be decoded to the queries' dtype, and the queries scaled in it."""
        scale = self.segments[0].query.shape[2] ** -0.5
        for early_scale in (1.0, scale, scale * math.log2(math.e)):
            for cache in (FLOAT32, self.dtype):
                parts = [
                    self._attend(
                        round_nearest(part.query * early_scale, self.dtype) * scale / early_scale,
                        round_nearest(part.keys, cache),
                        round_nearest(part.values, cache),
                    )
                    for part in self.segments
                ]
                yield tuple(
                    torch.cat(pieces, dim=1).transpose(0, 1).flatten(1)[: self.rows]
                    for pieces in zip(*parts, strict=True)
                )

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The exact result, a bound on its root mean square error, and one on any error."""
        (_, rows, size), length = query.shape, keys.shape[1]
        visible = torch.ones(rows, length, dtype=torch.bool)
        if self.causal:
            visible = visible.tril(length - rows)
        if self.window:
            visible = visible.triu(length - rows - self.window + 1)
        # A weight is off by the error of its score: a float32 sum, scaled, less the largest.
        scores = query @ keys.mT
        errors = _FLOAT32_ERROR * ((size + 8) * (query.abs() @ keys.abs().mT) + 4)
        if self.soft_cap:
            scores = self.soft_cap * (scores / self.soft_cap).tanh()
            errors += _TANH_ERROR * scores.abs() + 4 * _FLOAT32_ERROR * self.soft_cap
        scores = scores.masked_fill(~visible, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks[:, None, None].expand(-1, rows, 1)], dim=-1)
        weights = scores.softmax(dim=-1).nan_to_num(0.0)
        # It is then rounded, and perhaps summed in that form. A subnormal loses more. In FP8 that
        # is of use only before the division by the sum, while the largest weight is still 1.
        fmt = self.weights or self.dtype
        one = weights.amax(dim=-1, keepdim=True) if self.weights else 1.0
        weights = weights[..., :length]
        exact, drift = weights @ values, weights * errors
        rounding = (weights * 2.0**-fmt.mantissa_bits / 2).maximum(
            visible * one * 2.0 ** (fmt.min_exponent - fmt.mantissa_bits) / 2
        )
        summing = _FLOAT32_ERROR * (length + 8) * (weights @ values.abs())

        def at_worst(error: Tensor) -> Tensor:
            return error @ values.abs() + error.sum(dim=-1, keepdim=True) * exact.abs()

        # Roundings are independent, but equal weights all move the result the same way.
        squares = rounding**2 / 3
        random = (squares @ values**2).sqrt() + rounding.sum(dim=-1, keepdim=True) * exact.abs()
        others = at_worst(drift) + summing + _UNDERFLOW * visible.sum(dim=-1, keepdim=True)
        return exact, random + others, at_worst(rounding) + others
