"""Each scale rule, in float32 arithmetic, with the freedoms that it leaves an implementation."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from types import MappingProxyType
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor

from quantcheck.harness.oracle.rounding import binade, round_nearest, saturate, single, spacing
from quantcheck.harness.spec.formats import BFLOAT16, E4M3, E8M0, FLOAT32
from quantcheck.harness.spec.recipes import WHOLE, Cast, ScaleRule

AMAX_FLOOR = 1e-12  # torchao's

# What a NaN or an infinity does to a scale that it shares with other values.
Nonfinite = Literal["ignored", "unit_scale", "flushes", "poisons"]
# What stands in for a float32 encode factor that overflows: the largest float32, the largest
# bfloat16, or nothing. A decode factor is then a subnormal, from a division or a product with a
# reciprocal, or it is held in float64, or it is kept normal as a flush to zero needs.
Overflow = Literal["largest", "largest_bfloat16", "quotient", "product", "wide", "normal"]
# What is rounded to a declared `scale_dtype` of 16 bits: the scale and each quotient, the scale
# alone, only the scale that is stored, or nothing. A compiler keeps what it fuses in float32.
# Or the library holds the encode factor, and rounds that and each product.
# Or only the quotients are, since Inductor does round what it then casts to FP8.
# Or it multiplies by the scale's reciprocal, and rounds that too, as torchao's integers do.
Narrowed = Literal["all", "scale", "stored", "nothing", "encode", "quotients", "reciprocal"]
SMALLEST_NORMAL = 2.0**FLOAT32.min_exponent
_TINY = 2.0**-200  # stands in for a scale that has underflowed, so that zeros stay zeros


@dataclass(frozen=True)
class Freedoms:
    """One legal way to quantise. The defaults are the recipe as written."""

    # A scale that is not a power of two is off by this many units in its last place, as a
    # reciprocal or a GPU's approximate division leaves it. That decides exact ties.
    scale_ulps: int = 0
    block_scale_ulps: int = 0  # the same, for NVFP4's first level
    divide: bool = False  # by the decode factor, rather than multiply by its reciprocal
    amax_floor: float = 0.0
    overflow: Overflow = "largest"
    narrowed: Narrowed = "all"
    shifts_first: bool = False  # a zero point is added before the rounding, so that sum rounds too
    wide_point: bool = False  # the zero point's own sum is in float32, whatever the scale's dtype
    round_rotation: bool = True  # the Hadamard transform's result, to the input's dtype
    rotation_error: int = 0  # the sign of the error of its float32 sum, before that rounding
    nonfinite: Nonfinite = "ignored"  # to its block's scale
    tensor_nonfinite: Nonfinite = "ignored"  # and to the tensor's, where there are two levels

    def __or__(self, other: "Freedoms") -> "Freedoms":
        """With each departure from the recipe as written that `other` makes."""
        taken = {f.name: v for f in fields(self) if (v := getattr(other, f.name)) != f.default}
        return replace(self, **taken)


class Scales(NamedTuple):
    """One entry for each block."""

    encode: Tensor
    decode: Tensor
    stored: Tensor
    exact: Tensor  # made of powers of two alone, so that no order of operations rounds


class Context(NamedTuple):
    cast: Cast
    freedoms: Freedoms
    tensor_amax: Tensor
    earlier_amax: float  # the largest of earlier steps, for delayed scaling


def roundings(rule: ScaleRule) -> list[Freedoms]:
    """The ways in which its float32 operations may round."""
    if rule.power_of_two:
        return [Freedoms()]
    # Where each block rounds its own way, the extremes bracket every other error.
    ulps = (0, 4, -4) if rule.two_level else (0, 1, -1, 2, -2, 4, -4)
    return [
        Freedoms(scale_ulps=scale, block_scale_ulps=block, divide=divide)
        for block in (ulps if rule.two_level else (0,))
        for scale, divide in itertools.product(ulps, (False, True))
        if not (rule.two_level and scale and divide)
    ]


def orders(cast: Cast) -> list[Freedoms]:
    """The ways to work in a scale's dtype and to add a zero point. One holds for all blocks."""
    narrowed: Sequence[Narrowed] = get_args(Narrowed)
    if cast.scale_dtype is FLOAT32 or cast.rule.stored_as is E8M0:
        narrowed = ["all"]
    elif cast.rule.two_level:  # both levels, or only each block's amax / 6
        narrowed = ["all", "scale", "nothing"]
    elif cast.rule is not ScaleRule.AMAX or cast.zero_point:
        narrowed = [each for each in narrowed if each != "encode"]
    if cast.format.is_integer:
        narrowed = [each for each in narrowed if each != "quotients"]
    else:
        narrowed = [each for each in narrowed if each != "reciprocal"]
    found = [Freedoms(narrowed=each) for each in narrowed]
    if not cast.zero_point:
        return found
    found += [Freedoms(wide_point=True)] * (cast.scale_dtype is not FLOAT32)
    return found + [replace(each, shifts_first=True) for each in found]


def nudge(values: Tensor, ulps: int, exact: Tensor | None = None) -> Tensor:
    if ulps == 0:
        return values
    nudged = values + ulps * spacing(values, FLOAT32)
    return nudged if exact is None else torch.where(exact, values, nudged)


def _is_power_of_two(values: Tensor) -> Tensor:
    return values == binade(values)


def _single_or_wide(values: Tensor, encode: Tensor) -> Tensor:
    """Where `encode` is beyond float32, an implementation has come by `values` another way."""
    return torch.where(encode > FLOAT32.max, values, single(values))


def _from_encode(encode: Tensor) -> Scales:
    decode = _single_or_wide(1 / encode, encode)
    return Scales(encode, decode, decode, _is_power_of_two(encode))


def _fit(amax: Tensor, target: float, overflow: Overflow) -> Tensor:
    """The encode factor that takes `amax` to `target`."""
    scale = single(target / amax)
    match overflow:
        case "normal":
            scale = scale.clamp(max=1 / SMALLEST_NORMAL)
        case "largest" | "largest_bfloat16":
            scale = scale.nan_to_num(
                torch.nan, (FLOAT32 if overflow == "largest" else BFLOAT16).max
            )
        case _:
            decode = (
                amax * single(amax.new_tensor(1 / target))
                if overflow == "product"
                else amax / target
            )
            scale = torch.where(
                scale.isinf(), 1 / (decode if overflow == "wide" else single(decode)), scale
            )
    return torch.where(amax == 0, 1.0, scale)


def _unit(amax: Tensor, context: Context) -> Scales:
    return _from_encode(torch.ones_like(amax))


def _fit_to_target(amax: Tensor, context: Context) -> Tensor:
    cast = context.cast
    floored = amax.clamp(min=cast.scale_floor * cast.target)
    return _fit(floored, cast.target, context.freedoms.overflow)


def narrow(values: Tensor, cast: Cast) -> Tensor:
    return round_nearest(saturate(values, cast.scale_dtype), cast.scale_dtype)


def _narrow_quotient(number: float, amax: Tensor, context: Context) -> Tensor:
    """torch divides a number by a tensor by way of the tensor's reciprocal."""
    return narrow(narrow(1 / narrow(amax, context.cast), context.cast) * number, context.cast)


def _in_scale_dtype(scales: Scales, context: Context) -> Scales:
    narrowed = context.freedoms.narrowed
    if context.cast.scale_dtype is FLOAT32 or narrowed in ("nothing", "quotients"):
        return scales
    if narrowed == "encode":
        encode = _narrow_quotient(context.cast.target, context.cast.target * scales.decode, context)
        return _from_encode(encode.clamp(min=_TINY))
    decode = narrow(nudge(scales.decode, context.freedoms.scale_ulps), context.cast)
    if narrowed == "stored":
        return scales._replace(decode=decode, stored=decode)
    encode = (1 / decode).clamp(max=1 / _TINY)
    encode = narrow(encode, context.cast) if narrowed == "reciprocal" else encode
    return Scales(encode, decode, decode, _is_power_of_two(decode))


def _amax(amax: Tensor, context: Context) -> Scales:
    scales = _from_encode(_fit_to_target(amax, context))
    if context.cast.scale_dtype is not FLOAT32:
        # By way of the encode factor, a quotient would miss its tie between two 16-bit values.
        quotient = single(amax / context.cast.target)
        decode = torch.where(quotient.isclose(scales.decode, 2**-21, 0), quotient, scales.decode)
        scales = scales._replace(decode=decode)
    return _in_scale_dtype(scales, context)


def _power_of_two(amax: Tensor, context: Context) -> Scales:
    return _in_scale_dtype(_from_encode(binade(_fit_to_target(amax, context))), context)


def _delayed(amax: Tensor, context: Context) -> Scales:
    floor = max(context.freedoms.amax_floor, context.cast.amax_floor)
    earlier = context.earlier_amax and max(context.earlier_amax, floor)
    return _amax(torch.full_like(amax, earlier), context)


def _static(amax: Tensor, context: Context) -> Scales:
    assert context.cast.static_scale is not None
    decode = single(torch.full_like(amax, context.cast.static_scale))
    scales = Scales(single(1 / decode), decode, decode, _is_power_of_two(decode))
    return _in_scale_dtype(scales, context)


def _e8m0(power: Tensor, context: Context) -> Scales:
    smallest = SMALLEST_NORMAL if context.freedoms.overflow == "normal" else 2.0**E8M0.min_exponent
    decode = power.clamp(max(smallest, context.cast.scale_floor), E8M0.max)
    return Scales(1 / decode, decode, decode, _is_power_of_two(decode))


def _mx_ceil(amax: Tensor, context: Context) -> Scales:
    ratio = single(amax * single(amax.new_tensor(1 / context.cast.target)))
    below = binade(ratio)
    return _e8m0(torch.where(below == ratio, below, 2 * below), context)


def _mx_floor(amax: Tensor, context: Context) -> Scales:
    return _e8m0(binade(amax) * 2.0**-context.cast.format.max_exponent, context)


def _mx_even(amax: Tensor, context: Context) -> Scales:
    """Half of the last place is added to amax's bits, so a tie goes up."""
    bits = context.cast.amax_bits or context.cast.format.mantissa_bits
    return _mx_floor(amax + binade(amax) * 2.0 ** -(bits + 1), context)


def _block_scale(ideal: Tensor, context: Context) -> Tensor:
    ideal = ideal.clamp(min=context.cast.scale_floor)
    return round_nearest(saturate(nudge(ideal, context.freedoms.block_scale_ulps), E4M3), E4M3)


def _nvfp4(amax: Tensor, context: Context) -> Scales:
    top = context.cast.format.max
    tensor_encode = _fit(context.tensor_amax, E4M3.max * top, context.freedoms.overflow)
    if context.cast.scale_dtype is not FLOAT32 and context.freedoms.narrowed != "nothing":
        amax = narrow(amax / top, context.cast) * top
        if context.freedoms.narrowed == "all" and context.tensor_amax > 0:
            tensor_encode = _narrow_quotient(E4M3.max * top, context.tensor_amax, context)
    if context.cast.static_scale:
        tensor_encode = single(1 / single(amax.new_tensor(context.cast.static_scale)))
    elif context.freedoms.tensor_nonfinite == "unit_scale":
        tensor_encode = torch.ones_like(tensor_encode)
    per_element = _single_or_wide(tensor_encode * single(amax.new_tensor(1 / top)), tensor_encode)
    block = _block_scale(single(amax * per_element), context)
    decode = single(block * _from_encode(tensor_encode).decode)
    exact = _is_power_of_two(tensor_encode) & _is_power_of_two(block)
    return Scales(single(1 / decode).clamp(max=FLOAT32.max), decode, block, exact)


def _nvfp4_torchao(amax: Tensor, context: Context) -> Scales:
    top = context.cast.format.max
    tensor_decode = single(context.tensor_amax / (E4M3.max * top))
    # Zeros must still decode to zeros, and the smallest values to themselves.
    guarded = _from_encode(_fit(context.tensor_amax, E4M3.max * top, context.freedoms.overflow))
    tensor_decode = torch.where(tensor_decode < SMALLEST_NORMAL, guarded.decode, tensor_decode)
    if context.cast.static_scale:
        tensor_decode = single(amax.new_tensor(context.cast.static_scale))
    ideal = single(single(amax / top) / tensor_decode).clamp(min=2.0**E4M3.min_exponent)
    block = _block_scale(ideal, context)
    encode = single(_single_or_wide(1 / tensor_decode, 1 / tensor_decode) / block)
    encode = encode.clamp(max=FLOAT32.max)
    exact = _is_power_of_two(tensor_decode) & _is_power_of_two(block)
    return Scales(encode, single(block * tensor_decode), block, exact)


SCALES: Mapping[ScaleRule, Callable[[Tensor, Context], Scales]] = MappingProxyType(
    {
        ScaleRule.NONE: _unit,
        ScaleRule.AMAX: _amax,
        ScaleRule.POWER_OF_TWO: _power_of_two,
        ScaleRule.DELAYED: _delayed,
        ScaleRule.STATIC: _static,
        ScaleRule.MX_CEIL: _mx_ceil,
        ScaleRule.MX_FLOOR: _mx_floor,
        ScaleRule.MX_EVEN: _mx_even,
        ScaleRule.NVFP4: _nvfp4,
        ScaleRule.NVFP4_TORCHAO: _nvfp4_torchao,
    }
)


def at_the_bottom(cast: Cast, amax: Tensor) -> list[Freedoms]:
    """What a library may do about small scales, where it matters for blocks of these amaxes."""
    rule, found = cast.rule, [Freedoms()]
    if cast.rule in (ScaleRule.NONE, ScaleRule.STATIC):
        return found
    if amax.min() < AMAX_FLOOR and not cast.floor:
        found.append(Freedoms(amax_floor=AMAX_FLOOR))
    scaled = amax.max() / E4M3.max if rule.two_level else amax
    if ((scaled > 0) & (scaled < cast.target * SMALLEST_NORMAL)).any():
        ways: list[Overflow] = ["normal"]
        if rule.stored_as is not E8M0:
            ways += ["quotient"] if rule.power_of_two else ["quotient", "product", "wide"]
        if cast.rule is ScaleRule.AMAX and cast.block[1] != WHOLE:
            ways.append("largest_bfloat16")  # TransformerEngine's blocks: the input's dtype
        found += [Freedoms(overflow=way) for way in ways]
    return found


def beside_nonfinite(cast: Cast, *, infinite: bool) -> list[Freedoms]:
    """What a library may do with the scales of a matrix that holds a NaN, or an infinity."""
    two_level = cast.rule.two_level
    on_block: list[Nonfinite] = ["ignored", "poisons"]
    on_tensor: list[Nonfinite] = ["ignored", "unit_scale", "poisons"] if two_level else ["ignored"]
    on_block += [] if two_level else ["unit_scale"]
    on_block += ["flushes"] if infinite else []
    return [
        Freedoms(nonfinite=block, tensor_nonfinite=tensor)
        for block, tensor in itertools.product(on_block, on_tensor)
    ]


def rounds_by_block(cast: Cast) -> bool:
    """Whether each block's scale has last bits of its own, which decide its ties."""
    return not cast.rule.power_of_two and cast.block != (WHOLE, WHOLE)
