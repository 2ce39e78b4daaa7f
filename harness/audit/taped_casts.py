"""Where a tensor was quantised, if a tape shows that."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from quantcheck.harness.audit.tape import Kind, Step, opened

_NEUTRAL = (Kind.SHAPE, Kind.LAYOUT, Kind.CAST)
_PLAIN = (*_NEUTRAL, Kind.TRANSPOSE, Kind.CLAMP, Kind.SCALE, Kind.SHIFT)


class TapedCast(NamedTuple):
    start: Step  # the unquantised tensor
    steps: Sequence[Step]  # from there to the quantised one, and as large as that

    @property
    def static_scales(self) -> set[Step]:
        """Those that it has been divided by, and not multiplied by again."""
        scalings = [each for each in self.steps if each.kind is Kind.SCALE]
        if len(scalings) != 1 or any(each.reach for each in scalings[0].parents[1:]):
            return set()
        if any(s.kind is Kind.QUANTISE and s.order < scalings[0].order for s in self.steps):
            return set()  # a kernel has divided by it
        return {root for each in scalings[0].parents[1:] for root in each.behind() if root.name}

    @property
    def has_a_zero_point(self) -> bool:
        """Which has not been subtracted again."""
        shifts = (each for each in self.steps if each.kind is Kind.SHIFT)
        return sum(any(side.size < each.size for side in each.parents) for each in shifts) % 2 == 1


def cast_of(quantised: Step) -> TapedCast | None:
    """It starts where a dynamic scale was measured, or else before its one static scale."""
    found: TapedCast | None = None
    passed: list[Step] = []
    is_rounded = is_scaled = is_measured = False
    for start, between in quantised.stretches():
        steps = list(opened(between))
        passed[:0] = large = [each for each in steps if 2 * each.size >= quantised.size]
        if not start.dtype.is_floating_point or start.dtype.itemsize == 1:
            continue  # codes, which are being packed or decoded
        if any(
            each.kind is Kind.GEMM for each in itertools.dropwhile(lambda s: not _rounds(s), steps)
        ):
            break  # that cast was an earlier product's
        rounds, measures = any(map(_rounds, large)), any(each.measures for each in steps)
        widens = bool(found and between == [found.start] and _only_widens(found.start))
        if is_measured or (is_scaled and rounds):
            goes_on = widens
        else:
            goes_on = rounds or (measures and is_rounded) or all(map(_is_plain, between))
        if not goes_on:
            break
        is_rounded |= rounds
        scales = is_rounded and not is_scaled and any(each.kind is Kind.SCALE for each in large)
        if rounds or scales or measures or widens:
            found = TapedCast(start, list(passed))
        is_scaled, is_measured = is_scaled or scales, is_measured or measures
    return found


def _rounds(step: Step) -> bool:
    if step.kind in (Kind.CAST, Kind.SHAPE):  # a view of its bits, which are then rounded
        is_narrow = step.dtype.itemsize == 1 or not step.dtype.is_floating_point
        return is_narrow and step.parents[0].dtype.is_floating_point
    return step.kind in (Kind.ROUND, Kind.QUANTISE) and "dequant" not in step.name


def _only_widens(step: Step) -> bool:
    return step.kind in _NEUTRAL and step.dtype.itemsize >= step.parents[0].dtype.itemsize


def _is_plain(step: Step) -> bool:
    """It moves values, or changes all of a row's alike."""
    sides = sorted(step.parents, key=lambda each: each.reach)[:-1]
    is_alike = all(each.shape[-1:] in ((), (1,)) for each in sides)
    return step.index is not None or (step.kind in _PLAIN and is_alike)
