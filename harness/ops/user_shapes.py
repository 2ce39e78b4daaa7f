"""The call in which an op has a user's own sizes."""

import math
from dataclasses import replace

from quantcheck.harness.ops.base import Op, Setting
from quantcheck.harness.ops.dimensions import TOKENS, Dimension, RealSize, exactly
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.shapes import Shape

# The product of the sizes that the oracle sees, which bounds its time and its memory.
_MOST_JUDGED, _MOST_IN_A_MATRIX = 2**34, 2**25


def dimensions_of(op: Op, shape: Shape) -> list[Dimension]:
    """Those to which the shape gives sizes, in its order."""
    known = {each.name.replace(" ", "_"): each for each in op.sizable}
    if not known:
        raise Unsupported(f"{op.name} takes no shape")
    unnamed = [each for each in op.sizable if each.usual]
    if (shape.names and not set(shape.names) <= set(known)) or not (shape.names or unnamed):
        raise Unsupported(f"the dimensions of {op.name} are named {', '.join(known)}")
    return [known[name] for name in shape.names] or unnamed[: len(shape.sizes)]


def call_at(op: Op, setting: Setting, shape: Shape) -> RealSize:
    """Raises `Unsupported` with the reason, if there can be none."""
    if setting.variant.keeps_its_sizes or setting.variant.past_int32:
        raise Unsupported(f"the variant {setting.variant.name} has sizes of its own")
    dimensions = dimensions_of(op, shape)
    call = replace(exactly(setting.recipe, dimensions, shape.sizes), shape=shape)
    return within_reach(op, setting, call)


def within_reach(op: Op, setting: Setting, call: RealSize) -> RealSize:
    """As the oracle can judge it. Raises `Unsupported` with the reason, if it cannot."""
    for dimension in call.dimensions:
        unit = op.unit_of(setting, dimension)
        if dimension.size % unit:
            raise Unsupported(f"{op.name} needs a multiple of {unit} {dimension.name} here")
    call = op.judgeable(setting, call)
    judged = sorted(each.judged for each in call.dimensions)
    is_too_large = not op.model and math.prod(judged) > _MOST_JUDGED  # no tensor has all a model's
    if is_too_large or math.prod(judged[-2:]) > _MOST_IN_A_MATRIX:
        whole = [each.name for each in call.dimensions if not each.block] or [TOKENS.name]
        raise Unsupported(f"too large for the oracle, which needs all the {' and '.join(whole)}")
    return call
