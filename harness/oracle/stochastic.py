"""Judging stochastic rounding, which has no nearest result, by the mean and variance of draws.

Both statistics are sums of squares of independent roundings, so their limits come from the tail
bounds for such sums (Laurent and Massart, 2000), with a term for rare large jumps.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from quantcheck.harness.oracle.verdict import Verdict, norm, ratio

_TAIL = 16.0  # a correct subject exceeds a limit with a probability near e^-16
_SHARING = 4  # values that Blackwell's `cvt.rs` rounds with one word of random bits


def judge_draws(
    draws: Tensor,
    *,
    mean: Tensor,
    variance: Tensor,
    jump: Tensor,
    mixing: Tensor | None,
    slack: float,
    unit: float,
    offset: float = 0.0,
    directions: Mapping[str, Tensor] = MappingProxyType({}),
    offset_along: Callable[[Tensor], float] = lambda direction: 0.0,
) -> Verdict:
    """Judge draws of `rounded @ mixing.T`, or of `rounded` itself.

    `variance` and `jump` describe each rounded value. `slack` bounds the norm of all that is not
    stochastic rounding: the accumulator, and the rounding of the output. `offset` bounds a legal
    shift that all draws share. A fault can hide in the noise of a single draw, so that is also
    judged along the mean and along each of `directions`, where the noise averages out.
    `offset_along` then bounds the shift's inner product with a direction.
    """
    count = len(draws)
    total, margins = _variance_of(variance, jump, mixing, count)
    if count == 1:
        error = draws[0] - mean
        for what, direction in {"its size": mean, **directions}.items():
            direction = direction.nan_to_num(0.0, 0.0, 0.0)
            weights = direction if mixing is None else direction @ mixing
            limit = _drift_limit(variance, jump, weights) + slack * norm(direction)
            limit += offset_along(direction)
            drift = float((error * direction).nan_to_num(0.0, 0.0, 0.0).sum())
            if abs(drift) > limit:
                moved, limit = (each / norm(direction) ** 2 for each in (drift, limit))
                problem = f"expected it to move by at most {limit:.1%} of {what}, saw {moved:+.1%}"
                return Verdict(abs(moved), limit, f"under stochastic rounding, {problem}")
        return _judge_distance(norm(error), total, margins(1), (slack, slack + offset), unit)
    bias_limit = math.sqrt((total + margins(1)[1]) / count) + offset
    verdict = _judge_moments(draws, mean, bias_limit, total, margins(count - 1), slack, unit)
    if verdict.problem or mixing is not None:
        return verdict
    return next(_shared_numbers(draws, mean, variance, jump, slack, unit), verdict)


def _variance_of(
    variance: Tensor, jump: Tensor, mixing: Tensor | None, count: int
) -> tuple[float, Callable[[int], tuple[float, float]]]:
    """Of a whole draw, and how far below and above it an estimate with so much freedom may be."""
    if mixing is None:
        reach, overlap = torch.ones_like(variance[0]), variance**2
    else:
        gram = mixing.t() @ mixing
        reach, overlap = gram.diagonal(), ((variance @ gram**2) * variance).sum(dim=1)
    fourth = float((variance * jump**2 * reach**2).sum())
    largest_overlap, largest_jump = float(overlap.max()), float((jump**2 * reach).max())

    def margins(freedom: int) -> tuple[float, float]:
        deviation = math.sqrt(float(overlap.sum()) / freedom + fourth / (2 * count))
        below = 2 * math.sqrt(_TAIL) * deviation
        return below, below + _TAIL * (
            2 * math.sqrt(largest_overlap) / freedom + largest_jump / count
        )

    return float((variance * reach).sum()), margins


def _shared_numbers(
    draws: Tensor, mean: Tensor, variance: Tensor, jump: Tensor, slack: float, unit: float
) -> Iterator[Verdict]:
    """Values that share a random number are each right, but their errors no longer cancel."""
    count = len(draws)
    for line, axis in (("column", -2), ("row", -1)):
        total, margins = _variance_of(variance.sum(axis)[None], jump.amax(axis)[None], None, count)
        highest = math.sqrt(_SHARING * (total + margins(count - 1)[1]))
        highest += slack * math.sqrt(mean.shape[axis] * count / (count - 1))
        for signs in (1.0, mean.sign()):  # it may round values, or their magnitudes
            sums = (draws * signs).sum(axis)
            if (scatter := norm(sums - sums.mean(dim=0)) / math.sqrt(count - 1)) > highest:
                value, limit = ratio(scatter, unit), ratio(highest, unit)
                problem = (
                    f"the sums of each {line} scatter by {value:.3g} in {count} calls, as if its "
                    f"values shared random numbers; the limit is {limit:.3g}"
                )
                yield Verdict(value, limit, problem)


def compare_draws(
    draws: Tensor, legal: Tensor, *, slack: float, offset: float, unit: float
) -> Verdict:
    """The same, against the oracle's own draws, for a chain: its moments have no closed form."""
    count, ours = len(draws), len(legal)
    mean = legal.mean(dim=0)
    centred = (legal - mean).flatten(1).nan_to_num(0.0, 0.0, 0.0)
    gram = centred @ centred.t()
    total = float(gram.trace()) / (ours - 1)
    # The product of two independent draws has the variance that the tail bounds ask for.
    products = (gram + total / ours)[~torch.eye(ours, dtype=torch.bool)]
    deviation = math.sqrt(max(float((products**2).mean()), float(gram.diagonal().var()) / 2))

    def margin(share: float) -> float:
        return deviation * (2 * math.sqrt(_TAIL * share) + 2 * _TAIL * share)

    bias_limit = math.sqrt((total + margin(1)) * (1 / count + 1 / ours)) + offset
    spread = margin(1 / max(count - 1, 1) + 1 / (ours - 1))
    unit = math.hypot(unit, math.sqrt(total))
    if count == 1:
        gain, slacks = 1 + 1 / ours, (slack, slack + offset)  # our mean has noise of its own
        margins = spread * gain, spread * gain
        return _judge_distance(norm(draws[0] - mean), total * gain, margins, slacks, unit)
    return _judge_moments(draws, mean, bias_limit, total, (spread, spread), slack, unit)


def _judge_distance(
    distance: float,
    variance: float,
    margins: tuple[float, float],
    slacks: tuple[float, float],
    unit: float,
) -> Verdict:
    """Of one draw from the mean. Too near is wrong too: rounding to nearest halves the variance.

    A shift that is fixed before the draw cannot cancel its noise, so only the upper slack has one.
    """
    lowest = math.sqrt(max(variance - margins[0], 0.0)) - slacks[0]
    highest = math.sqrt(variance + margins[1]) + slacks[1]
    value, limit = ratio(distance, unit), ratio(lowest if distance < lowest else highest, unit)
    problem = (
        f"it is {value:.3g} from the expectation of stochastic rounding, which gives "
        f"{ratio(max(lowest, 0.0), unit):.3g} to {ratio(highest, unit):.3g}"
    )
    return Verdict(value, limit, None if lowest <= distance <= highest else problem)


def _drift_limit(variance: Tensor, jump: Tensor, weights: Tensor) -> float:
    """Bernstein's bound on a sum of independent roundings, each times its weight."""
    deviation = math.sqrt(float((variance * weights**2).sum()))
    return math.sqrt(2 * _TAIL) * deviation + 2 / 3 * _TAIL * float((jump * weights).abs().max())


def _judge_moments(
    draws: Tensor,
    mean: Tensor,
    bias_limit: float,
    variance: float,
    margins: tuple[float, float],
    slack: float,
    unit: float,
) -> Verdict:
    count, average = len(draws), draws.mean(dim=0)
    bias = norm(average - mean)
    value, limit = ratio(bias, unit), ratio(bias_limit + slack, unit)
    if bias > bias_limit + slack:
        problem = (
            f"the mean of {count} calls is {value:.3g} from the expectation of stochastic "
            f"rounding; the limit is {limit:.3g}"
        )
        return Verdict(value, limit, problem)

    scatter = norm(draws - average) / math.sqrt(count - 1)
    noise = slack * math.sqrt(count / (count - 1))
    lowest = math.sqrt(max(variance - margins[0], 0.0)) - noise
    highest = math.sqrt(variance + margins[1]) + noise
    if not lowest <= scatter <= highest:
        problem = (
            f"{count} calls scatter by {ratio(scatter, unit):.3g}, where fresh stochastic rounding "
            f"gives {ratio(max(lowest, 0.0), unit):.3g} to {ratio(highest, unit):.3g}"
        )
        return Verdict(
            ratio(scatter, unit), ratio(min(max(scatter, lowest), highest), unit), problem
        )
    return Verdict(value, limit)
