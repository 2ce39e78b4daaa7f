"""A hook that quantises a layer's output for the next layer, as `torch.ao` has one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import SOUGHT, variants, with_scales
from quantcheck.harness.audit.products import FORMATS, Side, half_a_step, unwatched
from quantcheck.harness.audit.quirks import is_rare, operand_of
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.recipes import Cast, ScaleRule

_FEW = 2**10  # values, by which the nearest casts are chosen
_NEAREST = 4


def cast_between(before: Tensor, after: Tensor, numbers: Sequence[float]) -> Cast | None:
    """The static one, by the layer's own `numbers`, of which each value is a legal result."""
    if before.shape != after.shape or after.dtype not in FORMATS or torch.equal(before, after):
        return None
    dtype = FORMATS[after.dtype]
    kinds = (each for each in SOUGHT.values() if each.rule is ScaleRule.STATIC)
    templates = (each for kind in kinds for each in variants(kind, dtype) if not is_rare(each))
    with unwatched():
        side = Side(before)
        values, got = side.sample, after.detach()[side.rows].cpu().double()
        few = values.flatten().argsort()[torch.linspace(0, values.numel() - 1, _FEW).long()]

        def misfit(cast: Cast) -> float:
            form = next(operand_of(values.flatten()[few][None], cast).legal())
            return norm(form.values - got.flatten()[few])

        def fits(cast: Cast) -> bool:
            forms = torch.stack([each.values for each in side.operand(cast).distinct()])
            return bool(((forms - got).abs() <= 2 * half_a_step(dtype) * got.abs()).any(0).all())

        casts = (cast for each in templates for cast in with_scales(each, numbers))
        return next(filter(fits, sorted(casts, key=misfit)[:_NEAREST]), None)
