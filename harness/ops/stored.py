"""Operands that a subject is given already quantised, as a sample's flat arguments hold them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing
from quantcheck.harness.ops.dimensions import zero
from quantcheck.harness.ops.inputs.families import Fill
from quantcheck.harness.ops.signature import Arg
from quantcheck.harness.oracle.prequantized import store
from quantcheck.harness.spec.recipes import WHOLE, Cast, ScaleRule
from quantcheck.harness.spec.subject import Scaled, Shifted, Stored


def stored_args(name: str, axes: str, cast: Cast, *, zeroed: bool = False) -> dict[str, Arg]:
    """Scales have their codes' axes, with fewer entries. The fillers of its sum may be `zeroed`."""
    # Beside a zero point, a code of zero is no zero. `for_fillers` sees to one for the whole sum.
    holder = "scales" if cast.zero_point and cast.block[1] != WHOLE else "data"
    return {
        f"{name}.{field}": Arg(
            "..." if field == "tensor_scale" else axes,
            fillers={axes.split()[-1]: zero} if zeroed and field == holder else {},
        )
        for field in _fields_of(cast)
    }


def for_fillers(stored: Stored, cast: Cast) -> Stored:
    if isinstance(stored, Shifted) and cast.block[1] == WHOLE:
        return stored._replace(zero_points=zero(stored.zero_points))
    return stored


def next_stored(tensors: Iterator[Tensor], cast: Cast) -> Stored:
    return (Shifted if cast.zero_point else Scaled)(*(next(tensors) for _ in _fields_of(cast)))


def draw_operand(drawing: Drawing, role: str, fill: Fill, shape: tuple[int, int]) -> Stored:
    cast = drawing.setting.recipe.casts[role]
    return store(fill(drawing.canvas(shape, cast)).float(), cast)


def draw_unlike(
    drawing: Drawing, role: str, fill: Fill, shapes: Sequence[tuple[int, int]]
) -> list[Stored]:
    """Neighbours differ by no power of two, so that another group's scale shows."""
    gains = (fill.gain * 2.0 ** (0.7 * (group % 3 - 1)) for group in range(len(shapes)))
    return [
        draw_operand(drawing, role, replace(fill, gain=gain), shape)
        for gain, shape in zip(gains, shapes, strict=True)
    ]


def stacked(parts: Sequence[Stored]) -> Stored:
    fields = (field for field in zip(*parts, strict=True) if field[0] is not None)
    return type(parts[0])(*map(stack, fields))


def one_of(stored: Stored, group: int) -> Stored:
    return type(stored)(*(tensor[group] for tensor in stored if tensor is not None))


def cat(tensors: Sequence[Tensor], axis: int) -> Tensor:
    if tensors[0].itemsize > 1:
        return torch.cat(list(tensors), axis)
    return torch.cat([t.view(torch.uint8) for t in tensors], axis).view(tensors[0].dtype)


def stack(tensors: Sequence[Tensor]) -> Tensor:
    return cat([tensor[None] for tensor in tensors], 0)


def _fields_of(cast: Cast) -> tuple[str, ...]:
    count = 1 + (cast.rule is not ScaleRule.NONE) + cast.rule.two_level
    return Shifted._fields if cast.zero_point else Scaled._fields[:count]
