"""The verdict on one call of a layer, by the view of it that fits."""

from dataclasses import replace
from typing import NamedTuple

import torch

from quantcheck.harness.audit.calls import Calls
from quantcheck.harness.audit.forward import judge_forward
from quantcheck.harness.audit.gemms import Context, Found, with_convention
from quantcheck.harness.audit.layers import Visit
from quantcheck.harness.audit.probes import TOKENS
from quantcheck.harness.audit.products import Side, half_a_step, unwatched
from quantcheck.harness.audit.views import View, decoding, views_of
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.formats import FLOAT16

_DECODED = "decoded weight"  # the key of that view


class Viewed(NamedTuple):
    calls: Calls
    found: Found
    key: str

    @property
    def gravity(self) -> int:
        """A stale scale fails, but its layer has been understood."""
        result = self.found.result
        if not result.has_failed or (result.diagnosis and result.diagnosis.cause == "stale_scale"):
            return 0
        return 1 if result.if_calibrated else 2


def judge_call(context: Context, visit: Visit, *, is_first: bool) -> tuple[Found, Viewed]:
    """Its forward GEMM, and what its gradients go by."""
    resized = _with_another_result(visit)
    if resized is None:
        # Probes have nothing more to show in a later call, unless its weight must be read out.
        if not is_first and not (viewed := _best(context, visit, probing=False)).gravity:
            return viewed.found, viewed
        viewed = _best(context, visit, probing=True)
        return viewed.found, viewed
    own = _best(context, replace(visit, tokens=len(visit.input)), probing=True).found
    other = _best(context, resized, probing=True)
    ours, theirs = own.result, other.found.result
    if theirs.has_failed and not (ours.has_failed and not ours.if_calibrated):
        assert theirs.verdict
        verdict = replace(theirs.verdict, problem=f"with {TOKENS} tokens, {theirs.verdict.problem}")
        ours = replace(theirs, audited=ours.audited, verdict=verdict)
    if theirs.audited.recipe != ours.audited.recipe:
        ours = replace(
            ours, notes=[*ours.notes, f"with {TOKENS} tokens it computes {theirs.audited.recipe}"]
        )
    return own._replace(result=ours), other


def _with_another_result(visit: Visit) -> Visit | None:
    """Its own tokens in the number of a probe's, if it then gives other results for them.

    They include the extremes, so that a scale for the whole tensor stays the same.
    """
    x, y = visit.input, visit.output.detach()
    if visit.tokens or len(x) in (0, TOKENS) or not x.isfinite().all():
        return None
    with unwatched():
        rows = Side(x).rows.to(x.device)
        rows = rows[torch.arange(TOKENS, device=x.device) % len(rows)]
    try:
        again = visit.call(x[rows]).detach()
    except Exception:  # it may take only the shapes of its model
        return None
    with unwatched():
        if again.shape != y[rows].shape:
            return None
        # Less than the finest cast changes, and more than another order of the sum does.
        differs = norm(again.float() - y[rows].float()) > half_a_step(FLOAT16) * norm(again.float())
    return replace(visit, input=x[rows], output=again, is_the_modules=False) if differs else None


def _best(context: Context, visit: Visit, *, probing: bool) -> Viewed:
    """A view that has fitted earlier layers comes first, and tells of a failure."""
    views = sorted(views_of(context, visit), key=lambda view: -context.views[view.key])
    if context.views[views[0].key] and views[0].key:
        views = [views[0], *(each for each in views[1:] if not each.visit.reachable)]
    tried: list[Viewed] = []
    for view in views:
        tried.append(_viewed(context, view, probing=probing))
        # A weight may look calibrated only because another view is the right one.
        is_likely = context.views[view.key] or view.visit.reachable
        if not tried[-1].gravity or (tried[-1].gravity == 1 and is_likely):
            break
    best = min(tried, key=lambda each: each.gravity)
    context.views[best.key] += best.gravity < 2
    return best


def _viewed(context: Context, view: View, *, probing: bool) -> Viewed:
    def judged(each: View) -> Viewed:
        found = judge_forward(calls := Calls(context, each.visit, probing=probing))
        return Viewed(
            calls, found._replace(result=with_convention(found.result, each.words)), each.key
        )

    if context.views[_DECODED] and (decoded := decoding(view)):
        return judged(decoded)
    first = judged(view)
    if first.gravity < 2 or first.found.pair or not (decoded := decoding(view)):
        return first
    second = judged(decoded)
    context.views[_DECODED] += second.gravity < 2
    return second if second.gravity < 2 else first
