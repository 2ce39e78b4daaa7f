"""The verdict on one stored weight: each of its scales and codes, against the original's."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import TENSOR, variants
from quantcheck.harness.audit.checkpoint.weights import Decoded, Stored
from quantcheck.harness.audit.departures import Departure, Rows, departure, likest_row
from quantcheck.harness.audit.factors import Factors
from quantcheck.harness.audit.products import FORMATS, Side, half_a_step
from quantcheck.harness.oracle.operand import block_amax
from quantcheck.harness.oracle.rounding import spacing
from quantcheck.harness.oracle.scales import SCALES, Context, Freedoms
from quantcheck.harness.oracle.verdict import Verdict, first_index
from quantcheck.harness.spec.formats import BFLOAT16, E4M3, FLOAT32, Format
from quantcheck.harness.spec.recipes import MX_RULES, Cast, ScaleRule

_CHUNK = 2**18  # values at a time
_RUN = 128  # rows, of which the tallest block has so many
_FLOOR = 1e-4  # the highest that a library is known to put on amax: DeepSeek's


@dataclass
class Tally:
    """Over the runs of a weight's rows."""

    rules: list[Cast]  # those that explain every scale so far
    share: float = 0.0  # of its limit, for the code that is furthest off
    problem: str | None = None
    worst: tuple[float, int] = (0.0, 0)  # the relative error of a row, and that row
    sums: Tensor = field(default_factory=lambda: torch.zeros(4, dtype=torch.float64))

    @property
    def verdict(self) -> Verdict:
        return Verdict(self.share, 1.0, self.problem)


def runs_of(weight: Stored) -> Iterator[tuple[int, Decoded]]:
    rows, columns = weight.shape
    height = max(weight.cast.block[0], 1)
    step = max(_CHUNK // columns // height, 1) * height
    return ((start, weight.rows(start, min(start + step, rows))) for start in range(0, rows, step))


def damage(weight: Stored) -> str | None:
    """What is wrong whatever the original was."""
    for start, part in runs_of(weight):
        for wrong, words in (
            (
                ~part.factors.isfinite() | (part.factors < 0),
                "a scale that is negative or not finite",
            ),
            (
                (part.factors == 0) & (part.codes != 0) & (not weight.cast.rule.two_level),
                "a scale of zero",
            ),
            (~part.codes.isfinite(), "a code that is not finite"),
        ):
            if wrong.any():
                row, column = first_index(wrong)
                return f"it has {words}, at {[start + row, column]}"
    return None


def tallied(weight: Stored, original: Tensor, *, shares_its_scale: bool) -> Tally:
    """A library may work in bfloat16, which rounds a scale and a quotient.

    Layers that are served as one may share a scale for the whole tensor, which is the largest.
    """
    low, high = (float(each) for each in original.aminmax())
    tally, rounding = Tally(_rules(weight)), 2 * half_a_step(BFLOAT16)
    amax = max(high, 0) - min(low, 0) if weight.cast.zero_point else max(high, -low)
    if weight.cast.rule.two_level:
        times = weight.tensor_scale * E4M3.max * weight.cast.max / (amax or 1)
        if amax and (times < 1 - rounding or (times > 1 + rounding and not shares_its_scale)):
            tally.problem = f"its scale for the whole tensor is {times:.4g} times the right one"
    for start, part in runs_of(weight):
        values = original[start : start + len(part.codes)].double()
        _scales(tally, weight, part, values, amax, start, shares_its_scale)
        _codes(tally, weight.cast, part, values, start)
    return tally


def _rules(weight: Stored) -> list[Cast]:
    cast = weight.cast
    if cast.rule in MX_RULES:
        return [v for rule in MX_RULES for v in variants(replace(cast, rule=rule), FLOAT32)]
    if cast.rule.two_level:
        return [replace(cast, static_scale=weight.tensor_scale)]
    if cast.zero_point:
        return [cast]
    other = (
        replace(cast, amax_to=cast.max + 0.5)
        if cast.format.is_integer
        else replace(cast, rule=ScaleRule.POWER_OF_TWO)
    )
    return [replace(cast, range=None), other]


def _scales(
    tally: Tally,
    weight: Stored,
    part: Decoded,
    values: Tensor,
    whole: float,
    start: int,
    is_shared: bool,
) -> None:
    amax = block_amax(values, weight.cast)
    amax = torch.full_like(amax, whole) if weight.cast.block == TENSOR else amax
    kept, problem = [], None
    for cast in tally.rules:
        expected = SCALES[cast.rule](amax, Context(cast, Freedoms(), amax.max(), 0.0)).stored
        allowed, is_floored = expected * 2 * half_a_step(BFLOAT16), amax < _FLOOR
        if cast.rule.two_level:  # half of a step, since the right one is not rounded here
            expected = (amax / cast.max / weight.tensor_scale).clamp(max=E4M3.max)
            allowed = spacing(expected, E4M3) / 2 + expected * 2 * half_a_step(BFLOAT16)
            is_floored = part.scales <= 2.0**E4M3.min_exponent
        may_be_larger = is_floored | (is_shared and cast.block == TENSOR)
        wrong = (part.scales - expected).abs() > allowed
        wrong &= (amax > 0) & ~(may_be_larger & (part.scales > expected))
        if not wrong.any():
            kept.append(cast)
        elif problem is None:
            index = first_index(wrong)
            place = [start // max(cast.block[0], 1) + index[0], index[1]]
            problem = (
                f"at {place} expected the scale {expected[index]:.5g}, saw {part.scales[index]:.5g}"
            )
    tally.rules, tally.problem = kept or tally.rules, tally.problem or (None if kept else problem)


def _codes(tally: Tally, cast: Cast, part: Decoded, values: Tensor, start: int) -> None:
    exact = (values / part.factors).nan_to_num(0.0, 0.0, 0.0)
    lowest = cast.min - part.zero_points
    scaled = exact.clamp(min=lowest, max=cast.max - part.zero_points)
    half = 0.5 if cast.format.is_integer else spacing(scaled, cast.format) / 2
    allowed = half + (scaled.abs() + part.zero_points.abs()) * 2 * half_a_step(BFLOAT16)
    shares = (part.codes - (exact if cast.zero_point else scaled)).abs() / (
        allowed + half * cast.zero_point * (exact != scaled)
    )
    shares = shares.masked_fill_(part.factors == 0, 0.0)
    tally.share = max(tally.share, float(shares.max()))
    if (wrong := shares > 1).any() and not tally.problem:
        row, column = first_index(wrong)
        tally.problem = (
            f"at {[start + row, column]} expected the code nearest to {scaled[row, column]:.4g}, "
            f"saw {part.codes[row, column]:g}"
        )
    errors = (part.values - values).norm(dim=1)
    relative = (errors / values.norm(dim=1)).nan_to_num(0.0, 0.0)
    tally.worst = max(tally.worst, (float(relative.max()), start + int(relative.argmax())))
    clipped, vanished = (exact - scaled).abs() > half, (part.codes == 0) & (values != 0)
    tally.sums += torch.stack(
        [errors.square().sum(), values.square().sum(), clipped.sum(), vanished.sum()]
    )


def explained(weight: Stored, original: Tensor, tally: Tally, factors: Factors) -> Departure | None:
    """By the run of rows that holds the one furthest off."""
    start = tally.worst[1] - tally.worst[1] % _RUN
    stop = min(start + _RUN, len(original))
    side = Side(original, rows=torch.arange(start, stop))
    rows = Rows(start, weight.rows(start, stop).values, side.sample)
    forms = map(side.operand, _conventions(tally.rules, FORMATS.get(original.dtype, FLOAT32)))
    return departure(rows, forms, functools.partial(likest_row, original), factors)


def _conventions(rules: Sequence[Cast], dtype: Format) -> Iterator[Cast]:
    plain = [replace(cast, static_scale=None) for cast in rules]
    for cast in plain:
        yield cast
        if not cast.rule.power_of_two:
            yield replace(cast, scale_dtype=BFLOAT16 if dtype is FLOAT32 else dtype)
