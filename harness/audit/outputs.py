"""A cast of a layer's output for the next layer, by a hook as in `torch.ao`, or by `forward`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import SOUGHT, variants, with_scales
from quantcheck.harness.audit.grids import telling_grid
from quantcheck.harness.audit.products import FORMATS, Side, half_a_step, unwatched
from quantcheck.harness.audit.quirks import is_rare, operand_of
from quantcheck.harness.audit.tape import Tape
from quantcheck.harness.audit.taped_casts import cast_of
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.recipes import GIVEN_RULES, Cast, ScaleRule

_FEW = 2**10  # values, by which the nearest casts are chosen
_NEAREST = 4


def before_its_cast(tape: Tape, output: Tensor) -> Tensor | None:
    cast = cast_of(step := tape.step_of(output))
    if not cast or cast.start.size != step.size:
        return None
    before = cast.start.alive()
    return before if before is None or before.shape == output.shape else before.reshape_as(output)


def cast_between(before: Tensor, after: Tensor, numbers: Sequence[float]) -> Cast | None:
    """The one of which each value is a legal result. A static one has the layer's `numbers`."""
    if before.shape != after.shape or after.dtype not in FORMATS or torch.equal(before, after):
        return None
    dtype = FORMATS[after.dtype]
    kinds = (each for each in SOUGHT.values() if each.rule is not ScaleRule.NONE)
    templates = [each for kind in kinds for each in variants(kind, dtype) if not is_rare(each)]
    with unwatched():
        side = Side(before)
        values, got = side.sample, after.detach()[side.rows].cpu().double()
        few = values.flatten().argsort()[torch.linspace(0, values.numel() - 1, _FEW).long()]

        def misfit(cast: Cast) -> float:
            form = next(operand_of(values.flatten()[few][None], cast).legal())
            return norm(form.values - got.flatten()[few])

        def fits(cast: Cast) -> bool:
            forms = torch.stack([each.values for each in side.operand(cast).distinct()])
            # A measured scale has two roundings of its own.
            doubt = 2 * half_a_step(dtype) + 2 * half_a_step(FLOAT32) * (not cast.static_scale)
            return bool(((forms - got).abs() <= doubt * got.abs()).any(0).all())

        static = (each for each in templates if each.rule is ScaleRule.STATIC)
        casts = (cast for each in static for cast in with_scales(each, numbers))
        if found := next(filter(fits, sorted(casts, key=misfit)[:_NEAREST]), None):
            return found
        if (grid := telling_grid(after)) is None:
            return None
        measured = (c for c in templates if c.rule not in GIVEN_RULES and c.block[0] <= 1)
        alike = (cast for cast in measured if cast.format is grid.cast.format)
        return next(filter(fits, sorted(alike, key=lambda c: c.block != grid.cast.block)), None)
