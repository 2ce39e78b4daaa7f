"""Where in a tensor the error lies, and what its shape there says of the cause."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.judge.diagnosis.witnesses import Witness
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.results.records import Diagnosis

_MOST_ROWS, _MOST_COLUMNS = 6, 32
_ROUNDING = 2.0**-6  # two units in bfloat16's last place, relative to the value
_FEWEST_VALUES = 16  # for a fit with a free number to mean anything


class _Fit(NamedTuple):
    cause: str
    words: str
    gain: float = 1.0


def error_map(witness: Witness) -> tuple[str, list[str]]:
    """A legend, and a character for each tile."""
    got, legal = _matrices(witness)
    sizes = zip(got.shape, (_MOST_ROWS, _MOST_COLUMNS), strict=True)
    height, width = (2 ** math.ceil(math.log2(max(size / most, 1))) for size, most in sizes)

    def by_tile(values: Tensor) -> Tensor:
        padded = F.pad(values, (0, -values.shape[1] % width, 0, -len(values) % height))
        return padded.reshape(-1, height, padded.shape[1] // width, width).mean(dim=(1, 3))

    error = by_tile(relative_error(got, legal))
    shades = (9 * error / error.max()).nan_to_num(0.0).round().int().tolist()
    nonfinite = by_tile((got.isfinite() != legal.isfinite()).double()).tolist()
    lines = [
        "".join("N" if nan else str(shade or ".") for shade, nan in zip(*line, strict=True))
        for line in zip(shades, nonfinite, strict=True)
    ]
    legend = (
        f"Error in {witness.tensor} {list(got.shape)} on [{witness.label}], by tiles of "
        f"{height}×{width} (. none, 9 most, N not finite){witness.draws[0].places}:"
    )
    return legend, lines


def shape_of_error(wrong: Sequence[Witness], right: Sequence[Witness]) -> Diagnosis | None:
    """Zeros, a gain, an offset or a lost NaN. The first witnesses must agree."""
    first, *others = (_fit(*_matrices(witness)) for witness in wrong[:2])
    if first is None or any(other is None or other.cause != first.cause for other in others):
        return None
    is_rare = not others or all(each.draws[0].inputs.family.is_extreme for each in wrong[:2])
    if right and is_rare and first.cause in ("gain", "bias"):
        return None  # what shows on one set of inputs, or at the range's ends alone, is no constant
    varies = any(
        other and not math.isclose(other.gain, first.gain, rel_tol=0.005) for other in others
    )
    return Diagnosis(
        cause=first.cause,
        detail=first.words + wrong[0].draws[0].places + ", and another on other inputs" * varies,
    )


def _fit(got: Tensor, legal: Tensor) -> _Fit | None:
    if legal.isnan().any() and got.isfinite().all():
        return _Fit("nan", "a NaN among its inputs does not reach the result")
    if not (got.isfinite() & legal.isfinite()).all() or torch.equal(got, legal):
        return None
    relative = relative_error(got, legal)
    rows, columns = (_span(relative.mean(dim=dim)) for dim in (1, 0))
    places = [
        f"{name} {span.start} to {span.stop - 1}"
        if span.stop > span.start + 1
        else f"{name[:-1]} {span.start}"
        for name, span, size in (("rows", rows, len(got)), ("columns", columns, got.shape[1]))
        if span.stop - span.start < size
    ]
    where = f" in {', '.join(places)}" if places else ""
    got, legal = got[rows, columns], legal[rows, columns]
    if got.numel() < _FEWEST_VALUES or not legal.any():
        return None
    if not got.any():
        return _Fit("unwritten", f"the result is zero{where}", 0.0)
    allowed = min(norm(got - legal) / 4, _ROUNDING * norm(got))
    forms = [(got, legal)]
    if len(got) >= _FEWEST_VALUES:  # a bias is the same all down a column
        forms.append((got - got.mean(dim=0), legal - legal.mean(dim=0)))
        if norm(forms[1][0] - forms[1][1]) <= allowed and norm(forms[1][1]) > allowed:
            return _Fit("bias", f"each column is off by a constant{where}, as by a wrong bias")
    for seen, expected in forms:
        gain = float((seen * expected).sum() / (expected**2).sum())
        if norm(seen - gain * expected) <= allowed:
            return _Fit("gain", f"the result has a constant gain of {gain:.4g}{where}", gain)
    return None


def _span(errors: Tensor) -> slice:
    wrong = (errors >= errors.max() / 4).nonzero()
    return slice(int(wrong[0]), int(wrong[-1]) + 1)


def relative_error(got: Tensor, legal: Tensor) -> Tensor:
    return ((got - legal).abs() / (got.abs() + legal.abs())).nan_to_num(0.0)


def _matrices(witness: Witness) -> tuple[Tensor, Tensor]:
    got, legal = (torch.atleast_2d(t).flatten(0, -2) for t in (witness.got, witness.nearest))
    return got, legal


def misfit_of(got: Tensor, legal: Tensor) -> float:
    """The mean relative error. Unlike a norm, it sees the small values too."""
    relative = relative_error(got, legal)
    return float(torch.where(got.isfinite() == legal.isfinite(), relative, 1.0).mean())
