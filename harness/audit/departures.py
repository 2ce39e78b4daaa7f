"""How a quantised weight differs from its original, where it is not that one's nearest rounding."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.calibration import NEAR, Errors, gains_of_rows, may_be_passed_on
from quantcheck.harness.audit.factors import Factors, Moved
from quantcheck.harness.oracle.operand import Operand, Quantization, block_max
from quantcheck.harness.oracle.rounding import spacing
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.recipes import Cast

UNRELATED = "unrelated"
# For these, no other cause is sought.
SURE_CAUSES = (UNRELATED, "permuted", "gain", "scales", "truncation")
_SAME_GAIN = 2.0**-7  # one step of a scale in bfloat16
_NEARLY_HALF, _NEARLY_ALL = 0.499, 0.95
_LOST = 0.5  # a row that keeps only this share of the original's has been calibrated to nothing


class Departure(NamedTuple):
    cause: str
    words: str
    distance: float | None = None  # in units of the error of rounding to nearest
    may_be_calibrated: bool = False
    shrinkage: float = 0.0  # above 1, more than a choice of codes explains
    moved: Moved = Moved()
    columns: Tensor | None = None  # the known factors that a method has moved into them


class Rows(NamedTuple):
    """A run of a weight's rows, in float64."""

    start: int
    values: Tensor
    original: Tensor
    doubt: float = 0.0  # the norm of what `values` may be off by
    is_exact: bool = True  # `original`, which factors that were rounded since have not changed
    giver: str = ""  # the layer whose factors `original` has been given
    is_fitted: bool = False  # or it has factors that were fitted to `values`


def departure(
    rows: Rows,
    forms: Iterable[Operand],
    likest: Callable[[Tensor], tuple[int, float]],
    factors: Factors,
) -> Departure | None:
    """None where it is a nearest rounding, as far as its doubt lets one tell.

    `forms` quantise the original's rows in each convention. `likest` finds a row in all of it.
    """
    if count := int((~rows.values.isfinite()).sum()):
        return Departure("nan", f"{count} of its weight's values are not finite")
    if not factors:
        return _departure(rows, forms, likest)
    casts = [each.cast for each in itertools.islice(forms, 1)]

    def beside(original: Tensor, giver: str = "", *, is_fitted: bool = False) -> Departure | None:
        changed = Rows(rows.start, rows.values, original, rows.doubt, False, giver, is_fitted)
        return _departure(changed, [Operand(original, each) for each in casts], likest)

    moved, columns, fitted = factors.fit(rows.values, rows.original, next(iter(casts), None))
    if (found := beside(rows.original * columns, moved.giver)) is None:
        return None
    other = beside(fitted, is_fitted=True)
    fits = found.may_be_calibrated
    moved = moved._replace(fits=fits, fits_if_fitted=other is None or other.may_be_calibrated)
    if moved.fits_if_fitted and not fits:
        distance = other.distance if other else 1.0
        found = found._replace(distance=distance, may_be_calibrated=True, shrinkage=0.0)
    return found._replace(moved=moved, columns=columns if moved.has_known_columns else None)


def _departure(
    rows: Rows,
    forms: Iterable[Operand],
    likest: Callable[[Tensor], tuple[int, float]],
) -> Departure | None:
    start, values, original, doubt, is_exact, *_ = rows
    telling = original.any(dim=1) & values.any(dim=1)
    kept = gains_of_rows(values, original)
    # GPTQ can drown a row in the errors that it passes on, but the original's is still in it.
    telling &= (kept - 1).abs() > _LOST
    alike = torch.cosine_similarity(values, original, dim=1, eps=0).where(telling, 1.0)
    if alike.min() < _LOST:
        row, (other, likeness) = int(alike.argmin()), likest(values[alike.argmin()])
        if likeness > 1 - _LOST / 2:
            words = f"its weight's rows are permuted: row {start + row} is the original's {other}"
            return Departure("permuted", words)
        return Departure(UNRELATED, f"its weight's row {start + row} is none of the original's")
    noise, cast, nearest = None, None, None
    for operand in forms:
        for form in operand.distinct():
            noise, cast = noise or norm(form.values - original), cast or operand.cast
            nearest = form.values if nearest is None else nearest
            if is_exact and (found := _with_other_scales(rows, operand, form, noise)):
                return found._replace(distance=norm(values - original) / noise)
            gain = float((rows.values * form.values).sum() / form.values.square().sum())
            if abs(gain - 1) <= _SAME_GAIN and norm(rows.values - gain * form.values) < doubt:
                return None
    distance = norm(values - original) / noise if noise else None
    is_near = False
    if (
        distance is not None
        and nearest is not None
        and (kept > _LOST * gains_of_rows(nearest, original)).all()
    ):
        errors = values - original, nearest - original
        is_near = distance <= NEAR or may_be_passed_on(*errors, original)
    far = f", and {distance:.3g} times as far from it as the nearest" if distance else ""
    if noise and (way := _one_way(values - original, original, doubt)):
        return Departure("truncation", f"its weight is rounded {way}, and not to nearest", distance)
    words = f"its weight is not the nearest rounding of the original{far}"
    found = Departure("not_nearest", words, distance, is_near)
    if cast and (clipping := _clipping(values, original, cast)):
        found = Departure("scales", clipping + far, distance, is_near)
    if cast and nearest is not None:
        return _with_its_gains(found, Errors(values, original, nearest, cast), rows)
    return found


def _with_its_gains(found: Departure, errors: Errors, rows: Rows) -> Departure:
    giver, is_fitted = rows.giver, rows.is_fitted  # a fit leaves no gain in a row, or in the whole
    if words := (not is_fitted and errors.of_rows()) or errors.of_blocks():
        return Departure("scales", words, found.distance)
    if is_fitted:
        return found
    gain = errors.gain(layers=1 + bool(giver))
    if not gain.lowest <= gain.value <= gain.highest:
        is_shrunk = found.may_be_calibrated and gain.if_fitted <= gain.value < 1
        whose = f"its weight, or that of {giver}," if giver else "its weight"
        found = Departure(
            "gain", f"{whose} has a gain of {gain.value:.3g}", found.distance, is_shrunk
        )
    return found._replace(shrinkage=gain.shrinkage)


def likest_row(matrix: Tensor, row: Tensor) -> tuple[int, float]:
    parts = matrix.split(max(2**20 // matrix.shape[1], 1))
    alike = torch.cat([torch.cosine_similarity(p.cpu().float(), row[None].float()) for p in parts])
    return int(alike.argmax()), float(alike.max())


def _with_other_scales(
    rows: Rows, operand: Operand, form: Quantization, noise: float
) -> Departure | None:
    """The right codes, decoded by other scales. A method that chooses scales has other codes."""
    height, width = operand.block
    gaps = 1.0 if form.cast.format.is_integer else spacing(form.scaled, form.cast.format)
    is_no_tie = (form.scaled - form.codes).abs() < gaps * _NEARLY_HALF
    values, nearest = rows.values * is_no_tie, form.values * is_no_tie

    def by_block(terms: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(
            terms, (0, -terms.shape[1] % width, 0, -len(terms) % height)
        )
        return padded.reshape(-1, height, padded.shape[1] // width, width).sum(dim=(1, 3))

    gains = (by_block(values * nearest) / by_block(nearest**2)).nan_to_num(1.0)
    wrong = (gains - 1).abs() > _SAME_GAIN
    inside = operand.spread(wrong)
    left = norm((values - operand.spread(gains) * nearest) * inside)
    if not wrong.any() or left > (noise / 8 + rows.doubt) * float(inside.double().mean()) ** 0.5:
        return None
    low, high = (float(each) for each in gains.aminmax())
    # A block's own scale may have broken a tie the other way.
    is_usual = (gains - (usual := gains.median())).abs() < _SAME_GAIN * usual
    if is_usual.double().mean() > _NEARLY_ALL and gains.numel() > 1 and abs(usual - 1) > _SAME_GAIN:
        return Departure("gain", f"its weight has a constant gain of {usual:.4g}")
    times = f"{low:.3g} to {high:.3g}" if gains.numel() > 1 else f"{low:.4g}"
    words = f"its weight has the right codes with other scales, which are {times} times the right"
    return Departure("scales", f"{words} ones")


def _one_way(error: Tensor, original: Tensor, doubt: float) -> str | None:
    """No method moves nearly all values in one direction."""
    moved = error.abs() > doubt / error.numel() ** 0.5
    ways = {"down": -error, "up": error, "toward zero": -error * original}
    for way, along in ways.items():
        if moved.double().mean() > 1 / 4 and (along > 0)[moved].double().mean() > _NEARLY_ALL:
            return way
    return None


def _clipping(values: Tensor, original: Tensor, cast: Cast) -> str | None:
    kept = (block_max(values.abs(), cast) / block_max(original.abs(), cast)).nan_to_num(1.0)
    clipped = kept < 1 - 2.0**-cast.format.mantissa_bits - _SAME_GAIN
    if not clipped.any():
        return None
    return (
        f"its weight's scales are not from its own values: {clipped.double().mean():.0%} of its "
        f"blocks are clipped, one to {kept.min():.2g} of its amax"
    )
