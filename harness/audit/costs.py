"""What quantising costs in one GEMM, on the layer's real tensors."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import TENSOR, Pair
from quantcheck.harness.audit.products import Probed, Product, Side, unwatched
from quantcheck.harness.oracle.operand import Operand, block_amax
from quantcheck.harness.oracle.rounding import spacing
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.results.records import Audited
from quantcheck.harness.spec.recipes import Cast, ScaleRule

# A static scale does not fit data of which it loses two bits more than a fresh one would.
STALE = 4.0
_TOKENS, _TELLING_TOKENS = 512, 16


def with_costs(audited: Audited, real: Product, pair: Pair | None) -> Audited:
    with unwatched():
        if not isinstance(real.b, Probed):
            audited = replace(audited, error=_own_error(real))
        if pair is None:
            return audited
        operands = real.operands(pair)
        audited = with_losses(audited, operands)
        if not operands[0].cast.static_scale:
            return audited
        return replace(audited, staleness=_staleness(operands[0]))


def with_losses(audited: Audited, operands: Iterable[Operand]) -> Audited:
    lost = [lost_shares(each) for each in operands if each.cast.rule is not ScaleRule.NONE]
    shares = [(0.0, 0.0), *lost]
    saturated, underflowed = (max(each) for each in zip(*shares, strict=True))
    return replace(audited, saturated=saturated, underflowed=underflowed)


def lost_shares(operand: Operand) -> tuple[float, float]:
    """Of its values: those that are clipped by more than a rounding, and those that become zero."""
    form, values = next(operand.distinct()), operand.unquantised
    beyond = (values / form.decode - form.scaled).abs() > spacing(form.scaled, form.cast.format) / 2
    vanished = (form.codes == 0) & (values != 0)
    return float(beyond.double().mean()), float(vanished.double().mean())


def staleness_problem(real: Side, cast: Cast) -> tuple[float, str, bool] | None:
    """How many times too far the scale is from suiting the data, how, and if it is too wide."""
    if not cast.static_scale or cast.rule is ScaleRule.DELAYED:  # which catches up by itself
        return None
    with unwatched():
        operand = real.operand(cast)
        if not operand.cast.static_scale:
            return None
        rule = cast.rule if cast.rule.two_level else ScaleRule.AMAX
        block = cast.block if cast.rule.two_level else TENSOR
        fresh = real.operand(replace(cast, rule=rule, block=block, static_scale=None))
        ratio, times = _staleness(operand), _error(operand) / (_error(fresh) or 1.0)
    # A few tokens may well be quiet ones.
    if max(ratio, times) < STALE or (ratio < 1 and len(real.matrix) < _TELLING_TOKENS):
        return None
    words = (
        f"the real amax is {ratio:.3g} times what the scale is for, "
        f"and its error is {times:.3g} times that with a fresh scale"
    )
    return max(ratio, times), words, ratio < 1


def _staleness(operand: Operand) -> float:
    cast = operand.cast
    assert cast.static_scale
    if cast.zero_point:
        return float(block_amax(operand.unquantised, cast)) / (cast.static_scale * cast.target)
    reach = cast.static_scale * cast.max * (cast.rule.stored_as.max if cast.rule.two_level else 1)
    return float(operand.unquantised.abs().max()) / reach


def _error(operand: Operand) -> float:
    """Each token counts alike, since a few often hold nearly all of the norm."""
    values = operand.unquantised
    shares = (next(operand.distinct()).values - values).norm(dim=1) / values.norm(dim=1)
    return float(shares.nan_to_num(0.0).mean())


def _own_error(real: Product) -> float | None:
    a = real.a.matrix[real.a.rows] if real.is_cut else real.a.matrix[:_TOKENS]
    got = real.result.detach()[: len(a)]
    bias = None if real.bias is None else real.bias.to(a)
    return relative_error(got, torch.nn.functional.linear(a, real.b.matrix.to(a), bias))


def relative_error(got: Tensor, exact: Tensor) -> float | None:
    size = norm(exact.float())
    return norm(got.float() - exact.float()) / size if size and got.isfinite().all() else None
