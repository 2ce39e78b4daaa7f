"""The verdict on a layer's forward GEMM."""

from dataclasses import replace

import torch

from quantcheck.harness.audit import causes, costs
from quantcheck.harness.audit.calls import REAL, Calls
from quantcheck.harness.audit.casts import FORWARD, TENSOR, Casts
from quantcheck.harness.audit.departures import SURE_CAUSES
from quantcheck.harness.audit.gemms import Found, identified, not_as_wanted, unexplained
from quantcheck.harness.audit.grids import lies_on_a_grid
from quantcheck.harness.audit.products import Side, unwatched
from quantcheck.harness.audit.read_out import READ_OUT, by_read_out
from quantcheck.harness.audit.results import Judged
from quantcheck.harness.audit.search import Fit
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.results.records import UNKNOWN, Audited, Diagnosis
from quantcheck.harness.spec.recipes import GIVEN_RULES, UNQUANTISED, ScaleRule

_OWN_SCALE = "own scale"  # the key of the search for weights that have a static one
_GAIN = "gain"  # and for results from which a gain has been taken
_SEARCHED = 3  # layers in which a flaw is sought, before more of their like are taken as calibrated


def judge_forward(calls: Calls) -> Found:
    visit, expected = calls.visit, calls.wanted.name if calls.wanted else None
    audited = Audited(recipe=UNKNOWN, flops=2 * visit.output.numel() * visit.input.shape[1])
    result = Judged(visit.name, FORWARD, audited, notes=calls.notes, expected=expected)
    if not calls.can_be_judged:
        return Found(replace(result, has_run=calls.has_real))
    if diagnosis := _lost_weight(calls):
        verdict = Verdict(None, None, diagnosis.detail)
        return Found(replace(result, verdict=verdict, diagnosis=diagnosis))
    found = by_read_out(calls, result) if calls.reference is None else _by_reference(calls, result)
    if _holds_its_weight_decoded(calls, found):
        calls.forget_its_master()
        found = by_read_out(calls, result) if calls.has_probes else found
    result = replace(found.result, path=found.pair and calls.path.path_of(found.pair))
    if calls.has_real:
        result = _with_costs(calls, result, found)
    return found._replace(result=result)


def _lost_weight(calls: Calls) -> Diagnosis | None:
    """The oracle would expect NaN of one that is not finite, and zeros lie on every grid."""
    is_read_out = calls.reference is None
    weight = calls.by_read_out.products[0].b.matrix if calls.reference is None else calls.reference
    with unwatched():
        if not all(each.isfinite() for each in weight.aminmax()):
            return Diagnosis(cause="nan", detail="its weight is not finite")
        if is_read_out and torch.equal(*weight.aminmax(dim=1)):  # it holds the bias too
            return Diagnosis(cause="unwritten", detail="its product is zero")
    return None


def _holds_its_weight_decoded(calls: Calls, found: Found) -> bool:
    """What looked like a master weight, in a layer that does not quantise it."""
    if (
        calls.has_original
        or calls.reference is None
        or not found.pair
        or found.pair.b != UNQUANTISED
    ):
        return False
    is_wanted_plain = calls.allowed and calls.allowed[1] == [UNQUANTISED]
    return not is_wanted_plain and lies_on_a_grid(calls.reference)


def _with_costs(calls: Calls, result: Judged, found: Found) -> Judged:
    evidence = calls.by_read_out if calls.reference is None else calls.by_reference
    real = next(each for each in evidence.products if each.label == REAL)
    result = replace(result, audited=costs.with_costs(result.audited, real, found.pair))
    is_right = not result.has_failed or result.if_calibrated
    if not (found.pair and is_right):
        return result
    role, stale = "input", costs.staleness_problem(real.a, found.pair.a)
    if not stale and (cast := calls.visit.output_cast):
        role, stale = "output", costs.staleness_problem(Side(calls.visit.output), cast)
    if not stale:
        return result
    times, words, is_too_wide = stale
    words = f"its {role}'s static scale is stale: {words}"
    return replace(
        result,
        verdict=Verdict(times, costs.STALE, f"[{REAL}] {words}"),
        diagnosis=Diagnosis(cause="stale_scale", operands=[role], detail=words),
        if_calibrated=None,
        if_louder=result if is_too_wide else None,
    )


def _by_reference(calls: Calls, result: Judged) -> Found:
    """What has explained the layers before is tried first, since a whole search takes seconds."""
    evidence, searches = calls.by_reference, calls.context.searches
    search, casts, read_out = searches[FORWARD], _casts(calls), None
    if fit := search.as_before(evidence, casts):
        return _fitted(calls, result, fit)
    if searches[_OWN_SCALE].count and (found := _with_its_own_scale(calls, result, None)):
        return found
    if searches[READ_OUT].count and calls.has_probes:
        read_out = by_read_out(calls, result)
        is_usual = searches[READ_OUT].count > search.count + _SEARCHED
        if not read_out.result.has_failed or (read_out.result.if_calibrated and is_usual):
            return read_out
    nearest = search.among(evidence, casts)
    if not nearest.verdict.problem:
        return _fitted(calls, result, nearest)
    if calls.allowed and not (other := search.fit(evidence, calls.catalogue)).verdict.problem:
        found = _fitted(calls, result, other)
        return found._replace(result=not_as_wanted(found.result, nearest, other.pair))
    return _with_its_own_scale(calls, result, nearest) or _diagnosed(calls, result, nearest)


def _diagnosed(calls: Calls, result: Judged, nearest: Fit) -> Found:
    evidence, context = calls.by_reference, calls.context
    usual = [
        pair for pair in context.searches[FORWARD].usual if pair.quantizes and not calls.allowed
    ]
    bases = [*map(evidence.fit, usual[:1]), nearest]
    for base in bases:
        if diagnosis := causes.of_the_result(evidence.failing(base.pair), base.pair):
            if diagnosis.cause == "gain" and base.template not in usual:
                base = _behind_its_gain(calls, base)
            return Found(replace(identified(result, base), diagnosis=diagnosis))
    found = Found(unexplained(result, bases[0].verdict))
    if calls.has_probes:
        found = by_read_out(calls, result, bases[0].verdict)
        cause = found.result.diagnosis and found.result.diagnosis.cause
        if not found.result.has_failed or (cause in SURE_CAUSES and not found.result.if_calibrated):
            return found
    if diagnosis := context.flaws(evidence, bases[0].pair):
        return Found(replace(identified(result, bases[0]), diagnosis=diagnosis))
    return found


def _behind_its_gain(calls: Calls, base: Fit) -> Fit:
    """Beside a gain, one fine cast is as near as another, or as none."""
    first = calls.by_reference.products[0]
    gain, has_bias = causes.gain_of(first, base.pair)
    bias = 0.0 if has_bias or first.bias is None else first.bias.float().to(first.result.device)
    products = [
        replace(each, result=(each.result.float() - bias) / gain + bias)
        for each in calls.by_reference.products
    ]
    evidence = replace(calls.by_reference, products=products, multiply=None)
    return base._replace(pair=calls.context.searches[_GAIN].fit(evidence, calls.catalogue).pair)


def _casts(calls: Calls) -> Casts:
    if not calls.allowed or not calls.wanted:
        return calls.catalogue
    inputs, weights = calls.allowed
    if calls.wanted.is_declared or calls.is_delayed:
        return inputs, weights
    return inputs, [cast for cast in weights if cast.rule not in GIVEN_RULES] or weights


def _fitted(calls: Calls, result: Judged, fit: Fit) -> Found:
    fit = fit._replace(pair=fit.pair.delayed()) if calls.is_delayed else fit
    return Found(identified(result, fit), calls.by_reference, fit.pair)


def _with_its_own_scale(calls: Calls, result: Judged, nearest: Fit | None) -> Found | None:
    """One scale for the weight that is not from its amax: a calibrated one, or another layer's."""
    context, evidence = calls.context, calls.by_reference
    static = [c for c in context.catalogue(calls.arithmetic.output) if c.rule is ScaleRule.STATIC]
    search, casts = context.searches[_OWN_SCALE], ((calls.allowed or calls.catalogue)[0], static)
    fit = search.fit(evidence, casts) if nearest else search.as_before(evidence, casts)
    if fit is None or fit.verdict.problem:
        return None
    found, words = _fitted(calls, result, fit), "its weight's one scale is not from its amax"
    is_allowed = not calls.allowed or any(cast.block == TENSOR for cast in calls.allowed[1])
    result = replace(
        found.result,
        verdict=nearest.verdict if nearest else Verdict(None, None, words),
        diagnosis=Diagnosis(cause="scales", operands=["weight"], detail=words),
        if_calibrated=fit.verdict if is_allowed else None,
    )
    return found._replace(result=result)
