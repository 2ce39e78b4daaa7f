"""The verdict on a forward GEMM by the weight that the layer shows, and then on that weight.

It serves a layer with no unquantised weight to go by, and one that no pair of casts fits.
"""

import functools
from dataclasses import replace

import torch

from quantcheck.harness.audit import causes
from quantcheck.harness.audit.calls import Calls
from quantcheck.harness.audit.casts import (
    COLUMN,
    FORWARD,
    KINDS,
    ROW,
    SOUGHT,
    Pair,
    built_in,
    is_among,
    kind_of,
    variants,
)
from quantcheck.harness.audit.departures import Departure, Rows, departure, likest_row
from quantcheck.harness.audit.factors import Factors
from quantcheck.harness.audit.gemms import (
    Found,
    identified,
    not_as_wanted,
    unexplained,
    with_convention,
)
from quantcheck.harness.audit.grids import Grid, grid_of
from quantcheck.harness.audit.layers import is_master, matrices_of
from quantcheck.harness.audit.products import Probed, Side, unwatched
from quantcheck.harness.audit.quirks import is_rare
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.search import Fit
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.results.records import Diagnosis
from quantcheck.harness.spec.recipes import RECIPES, UNQUANTISED, Cast

READ_OUT = "read out"  # the key of its search
_RUN = 128  # rows: one of the tallest blocks
_NO_ORIGINAL = "its weight was read out of it, so nothing says whether that is the right one"
_OFFSET = "an offset that is no whole number of steps for weight"
_ROUNDS_MORE = "more roundings on the way"
_NO_GRID = "its weight lies on no grid that quantcheck knows"


def by_read_out(calls: Calls, result: Judged, failure: Verdict | None = None) -> Found:
    """`failure` is the verdict by the unquantised weight, which stands unless this clears it."""
    context, evidence, allowed = calls.context, calls.by_read_out, calls.allowed
    search, anything = context.searches[READ_OUT], (calls.catalogue[0], [UNQUANTISED])
    first = fit = search.fit(evidence, (allowed[0], [UNQUANTISED]) if allowed else anything)
    if fit.verdict.problem and allowed:
        fit = search.fit(evidence, anything)
    if fit.verdict.problem:
        diagnosis = causes.of_the_result(evidence.failing(first.pair), first.pair)
        diagnosis = diagnosis or context.flaws(evidence, first.pair)
        return Found(replace(unexplained(result, failure or first.verdict), diagnosis=diagnosis))
    with unwatched():
        rows, grid, cast = _weight(calls, fit.pair.a)
        if cast is None:
            found = None if calls.reference is None else _departure(calls, rows, None)
            diagnosis = found and Diagnosis(cause=found.cause, detail=found.words)
            result = unexplained(result, failure or Verdict(None, None, _NO_GRID))
            return Found(replace(result, diagnosis=diagnosis))
        pair = Pair(fit.pair.a, cast)
        result = identified(result, fit._replace(pair=pair))
        result = _with_its_weight(calls, result, rows, grid, pair, failure)
    is_sure = grid is not None or not result.has_failed or result.if_calibrated
    if (
        allowed
        and is_sure
        and (first.verdict.problem or not is_among(cast, allowed[1], rows.values.shape[1]))
    ):
        expected = Pair(first.pair.a, allowed[1][0])
        words = f"expected {result.expected}, saw {result.audited.recipe}"
        result = not_as_wanted(
            result, Fit(expected, expected, failure or Verdict(None, None, words)), pair
        )
    return Found(result, evidence, pair)


def _weight(calls: Calls, input_cast: Cast) -> tuple[Rows, Grid | None, Cast | None]:
    """Some of its rows, their grid, and its cast as far as that can be told."""
    context, weight = calls.context, calls.by_read_out.products[0].b
    assert isinstance(weight, Probed)
    rows, error, amax = weight.run(_RUN, input_cast, calls.reference)
    named = (r.weight for r in RECIPES.values() if built_in(Pair(input_cast, r.weight), FORWARD))
    likely = [*(calls.allowed[1] if calls.allowed else ()), *named, *context.grids]
    has_codes = not all(map(is_master, matrices_of(calls.visit.owner).values()))
    counts = {each.numel() for each in calls.scales}
    lines = zip((ROW, COLUMN), weight.matrix.shape, strict=True)
    held = [block for block, count in lines if count in counts]
    grid = grid_of(rows.values, error, amax, calls.arithmetic.output, likely, held)
    if grid and (grid.is_telling or (has_codes and calls.reference is None)):
        context.grids[grid.cast] += 1
        return rows, grid, grid.cast
    if calls.reference is None:
        return rows, None, None if has_codes else UNQUANTISED
    # Other scales may have taken it off every grid that its largest values would give.
    usual = [cast for cast, _ in context.grids.most_common(1)]
    usual += [each.b for each in context.searches[FORWARD].usual if each.b != UNQUANTISED]
    return rows, None, next(iter(usual + (calls.allowed[1] if calls.allowed else [])), None)


def _with_its_weight(
    calls: Calls, result: Judged, rows: Rows, grid: Grid | None, pair: Pair, failure: Verdict | None
) -> Judged:
    cast = pair.b
    if grid and grid.has_offset:
        result = with_convention(result, _OFFSET)
    if calls.reference is None:
        return replace(result, notes=[*result.notes, _NO_ORIGINAL])
    if grid and grid.has_offset and grid.is_nearest_to(rows.original, rows.values):
        return result
    if (found := _departure(calls, rows, cast)) is None:
        return with_convention(result, _ROUNDS_MORE) if kind_of(cast) in SOUGHT else result
    if found.columns is not None:
        _learn_its_factors(calls, pair, found.columns)
    # A layer that takes its scales from its master weight as it runs has had no calibration.
    has_a_past = calls.has_original or any(
        len(each) == len(calls.reference) for each in calls.scales
    )
    is_known = grid is not None or cast in calls.context.grids
    may_be_calibrated = found.may_be_calibrated and has_a_past and is_known
    return replace(
        result,
        audited=replace(result.audited, distance=found.distance),
        verdict=failure or Verdict(None, None, found.words),
        diagnosis=Diagnosis(cause=found.cause, operands=["weight"], detail=found.words),
        if_calibrated=result.verdict if may_be_calibrated else None,
        shrinkage=found.shrinkage,
        moved=found.moved,
    )


def _learn_its_factors(calls: Calls, pair: Pair, columns: torch.Tensor) -> None:
    weight, original = calls.by_read_out.products[0].b, calls.context.original
    assert isinstance(weight, Probed)
    assert original and calls.reference is not None  # noqa: PT018
    parts = zip(weight.whole(pair.a).split(_RUN), calls.reference.split(_RUN), strict=True)
    runs = ((ours.cpu().double(), theirs.cpu().double() * columns) for ours, theirs in parts)
    original.factors.learn(calls.visit.name, runs, pair.b)


def _departure(calls: Calls, rows: Rows, cast: Cast | None) -> Departure | None:
    reference, original = calls.reference, calls.context.original
    assert reference is not None
    side = Side(reference, rows=torch.arange(len(rows.values)) + rows.start)
    casts = list(variants(KINDS.get(kind_of(cast), cast), calls.arithmetic.output) if cast else ())
    if calls.allowed and calls.wanted and calls.wanted.is_declared:
        casts = calls.allowed[1]
    forms = (side.operand(each) for each in casts if not (each.static_scale or is_rare(each)))
    rows = rows._replace(is_exact=not calls.visit.reachable)
    factors = original.factors.beside(calls.visit.name) if original else Factors()
    return departure(rows, forms, functools.partial(likest_row, reference), factors)
