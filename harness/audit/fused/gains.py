"""Holding one of a chain's results to another, where codes may have flipped between them."""

from torch import Tensor

from quantcheck.harness.audit.calibration import ROUNDED
from quantcheck.harness.audit.products import unwatched
from quantcheck.harness.oracle.verdict import Verdict, norm
from quantcheck.harness.results.records import Diagnosis

_APART = 3.0  # times their error. Two results whose roundings are unrelated are √2 apart


def by_its_gain(got: Tensor, legal: Tensor) -> Verdict | None:
    """In four bits, the codes that may flip move a result further than a gain of 2% does.

    But they move only some rows, and shrink those by no more than the square of their error.
    """
    sizes = legal.square().sum(dim=1)
    gain = float(((got * legal).sum(dim=1) / sizes).nanmedian())
    left = float(((got - gain * legal).square().sum(dim=1) / sizes).nanmedian())
    if abs(gain - 1) > (limit := 2 * ROUNDED + left):
        return Verdict(abs(gain - 1), limit, f"expected a gain of 1 in most rows, saw {gain:.3g}")
    return None


def unlike_its_repeat(real: Tensor, repeat: Tensor, unquantised: Tensor) -> Diagnosis | None:
    """Only new calls can be judged, so the real output must be what one of those gives.

    It may have other roundings, as where a cached weight has kept an earlier scale.
    """
    words = "its real output is not what a new call gives for the same input"
    with unwatched():
        kept = repeat.isfinite().all(dim=1) & unquantised.isfinite().all(dim=1)
        real, repeat, unquantised = (e.detach()[kept].float() for e in (real, repeat, unquantised))
        if real.equal(repeat):
            return None
        if not real.isfinite().all():
            return Diagnosis(cause="nan", detail=f"{words}, and is not finite")
        if verdict := by_its_gain(real, repeat):
            return Diagnosis(cause="gain", detail=f"{words}: {verdict.problem}")
        for axis, lines in enumerate(("features", "tokens")):
            errors, sizes = (each.norm(dim=axis) for each in (repeat - unquantised, repeat))
            usual = errors.maximum(sizes * (errors / sizes).nanmedian()).clamp(min=errors.median())
            far = (real - repeat).norm(dim=axis) > _APART * usual + 2 * ROUNDED * sizes
            if far.any() and real.shape[axis] >= 16:  # fewer errors may all be small by chance
                return Diagnosis(cause="changed", detail=f"{words}, in {int(far.sum())} {lines}")
        if _APART * norm(real - unquantised) < norm(repeat - unquantised):
            return Diagnosis(cause="unquantised", detail=f"{words}, but the unquantised result")
    return None
