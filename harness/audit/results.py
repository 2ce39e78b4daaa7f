"""What an audit has found in one GEMM of one layer, and the row that is stored for it."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from quantcheck.harness.audit.casts import FORWARD, PLAIN
from quantcheck.harness.audit.departures import UNRELATED
from quantcheck.harness.audit.factors import Moved, Unexplained, without_indices
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.results.records import (
    UNKNOWN,
    Audited,
    CheckRecord,
    Diagnosis,
    Evidence,
    Outcome,
    Row,
)
from quantcheck.harness.spec.axes import NO_FALLBACK, STATIC, Cell

CALIBRATED = "its weight is not the original's nearest rounding, and is taken to be calibrated"
_STRAY = "nobody wrote its gradient, and autograd's would fail in training mode"


@dataclass(frozen=True)
class Judged:
    layer: str
    gemm: str
    audited: Audited = field(default_factory=lambda: Audited(recipe=UNKNOWN))
    verdict: Verdict | None = None  # None where it was not judged
    diagnosis: Diagnosis | None = None
    notes: Sequence[str] = ()  # of what was not checked
    expected: str | None = None
    path: str | None = None
    # What holds in place of its problem, if the model turns out to be calibrated.
    if_calibrated: Verdict | None = None
    shrinkage: float = 0.0  # of such a weight. Above 1, a choice of codes does not explain it
    moved: Moved = Moved()  # noqa: RUF009  (a tuple)
    if_louder: "Judged | None" = None  # and in its own place, if another call fills its scale
    mode: str | None = None  # where that is not the audit's
    is_incidental: bool = False  # a gradient that nobody wrote, and that is missing or wrong
    has_run: bool = False  # so that it fails if it has no verdict

    @property
    def has_failed(self) -> bool:
        return bool(self.verdict and self.verdict.problem)

    def joined(self, later: "Judged") -> "Judged":
        """With the result of another call. The graver one stands, and so does the greater cost."""
        for quiet, other in ((self, later), (later, self)):
            is_louder = (other.audited.staleness or 0) > (quiet.audited.staleness or 0)
            if quiet.if_louder and not other.if_louder and is_louder:
                return other.joined(quiet.if_louder)

        def gravity(each: Judged) -> tuple[bool, bool, bool, float]:
            share = each.verdict.share if each.verdict else 0.0
            is_sure = each.has_failed and not each.if_calibrated
            return is_sure, each.has_failed, each.verdict is not None, share

        graver = max(self, later, key=gravity)
        first = self if self.verdict and not graver.has_failed else graver
        costs = {
            name: max(
                filter(None, (getattr(each.audited, name) for each in (self, later))),
                default=getattr(first.audited, name),
            )
            for name in ("error", "saturated", "underflowed", "staleness")
        }
        audited = replace(first.audited, flops=self.audited.flops + later.audited.flops, **costs)
        notes = [*first.notes]
        if later.verdict and self.verdict and later.audited.recipe != self.audited.recipe:
            other = self if first is later else later
            notes.append(f"in another call it computes {other.audited.recipe}")
        notes = list(dict.fromkeys(notes))
        has_run = self.has_run or later.has_run
        return replace(first, audited=audited, verdict=graver.verdict, notes=notes, has_run=has_run)

    def row(self, subject: str, mode: str, evidence: Evidence) -> Row:
        recipe, variant = self.expected or self.audited.recipe, self.layer.replace("/", ".")
        cell = Cell(
            subject, self.gemm, recipe, self.mode or mode, STATIC.name, NO_FALLBACK, variant
        )
        notes = "; ".join(self.notes)
        verdict, diagnosis = self.verdict, self.diagnosis
        if verdict is None and self.has_run:
            verdict = Verdict(None, None, f"it ran and could not be judged: {notes}")
            diagnosis = Diagnosis(cause="unjudged", detail=notes)
        if verdict is None:
            audited = replace(self.audited, expected=self.expected)
            return Row(cell=cell, outcome=Outcome.SKIPPED, reason=notes, audit=audited)
        outcome = Outcome.FAILED if verdict.problem else Outcome.PASSED
        check = CheckRecord(
            name="numerics",
            outcome=outcome,
            evidence=evidence,
            value=verdict.value,
            limit=verdict.limit,
            detail=verdict.problem or notes,
            diagnosis=(diagnosis or Diagnosis(detail=UNKNOWN)) if verdict.problem else None,
        )
        return Row(
            cell=cell,
            outcome=outcome,
            reason=verdict.problem or notes,
            evidence=evidence,
            path=self.path,
            checks=(check,),
            audit=replace(self.audited, expected=self.expected),
        )


def is_mismatched(results: Sequence[Judged]) -> bool:
    """Several layers were held against the original, and none has anything to do with it."""
    causes = [r.diagnosis and r.diagnosis.cause for r in results if r.gemm == FORWARD and r.verdict]
    return len(causes) > 1 and set(causes) == {UNRELATED}


def with_calibration_settled(results: Iterable[Judged]) -> list[Judged]:
    """A calibrating method changes every layer, and a fault only some."""
    results = list(results)
    quantised = [
        r for r in results if r.gemm == FORWARD and r.verdict and r.audited.recipe != PLAIN
    ]
    alike, givers = defaultdict[str, list[Judged]](list), {each.moved.giver for each in results}
    for each in quantised:
        alike[without_indices(each.layer)].append(each)
    is_calibrated_whole = len(quantised) > 1 and _mostly_calibrated(quantised)
    usual = statistics.median([r.shrinkage for r in quantised if r.if_calibrated] or [0.0])

    def is_calibrated(each: Judged) -> bool:
        peers = alike[without_indices(each.layer)] or [each]
        # The factors in the norms show a method, which may have left some kinds of layer alone.
        if not (is_calibrated_whole or (each.moved.fits_if_fitted and _mostly_calibrated(peers))):
            return False
        if each.moved.fits and each.shrinkage <= 1 + max(usual, 0.0):
            return True
        # Fitted factors stand if a layer makes up for them, or if the other blocks have such too.
        lines, theirs = (
            each.moved.unexplained,
            statistics.median_high(peer.moved.unexplained for peer in peers),
        )
        is_usual = theirs >= max(lines, Unexplained.ROWS)
        is_slight = not each.moved.has_known_columns and lines is Unexplained.NONE
        return each.moved.fits_if_fitted and (each.layer in givers or is_usual or is_slight)

    return [
        replace(each, verdict=each.if_calibrated, diagnosis=None, notes=[*each.notes, CALIBRATED])
        if each.if_calibrated and is_calibrated(each)
        else each
        for each in results
    ]


def _mostly_calibrated(results: Sequence[Judged]) -> bool:
    return 2 * sum(each.if_calibrated is not None for each in results) > len(results)


def without_stray_gradients(results: Sequence[Judged]) -> list[Judged]:
    """For a model in evaluation mode. Autograd runs through code that was written for inference
    too, and such code is in most of the quantised layers.
    """
    stray = [each for each in results if each.is_incidental and not each.expected]
    layers, wrong = {r.layer for r in stray}, {id(r) for r in stray if r.has_failed}
    quantised = {r.layer for r in results if r.gemm == FORWARD and r.audited.recipe != PLAIN}
    if 2 * len(layers) <= len(quantised | layers):
        return list(results)
    return [replace(r, verdict=None, notes=[_STRAY]) if id(r) in wrong else r for r in results]
