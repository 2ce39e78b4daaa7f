"""The casts that an audit can recognise, and the names of the recipes that they make.

A *kind* of cast is a format, a block and a scale rule. Libraries compute one kind with
*conventions* of their own, such as a scale in bfloat16.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from quantcheck.harness.audit.quirks import Quirky, quirky, with_a_constant
from quantcheck.harness.spec.formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    FLOAT32,
    INT4,
    INT8,
    Format,
)
from quantcheck.harness.spec.operand_keys import keys_of, whole_range
from quantcheck.harness.spec.recipes import (
    GIVEN_RULES,
    MX_RULES,
    RECIPES,
    UNQUANTISED,
    WHOLE,
    Cast,
    Recipe,
    ScaleRule,
)

FORWARD, GRAD_INPUT, GRAD_WEIGHT = "forward", "grad_input", "grad_weight"
ROLES = MappingProxyType(
    {
        FORWARD: ("input", "weight"),
        GRAD_INPUT: ("grad_output", "weight"),
        GRAD_WEIGHT: ("grad_output", "input"),
    }
)
PLAIN = "unquantised"
OWN_SCALE = math.inf  # in the place of a static scale: whichever the layer holds
TENSOR, ROW, COLUMN = (WHOLE, WHOLE), (1, WHOLE), (WHOLE, 1)
_OF_THE_KIND = ("format", "scale", "block", "zero_point", "stochastic", "decode")
_FNUZ = {E4M3: E4M3_FNUZ, E5M2: E5M2_FNUZ}
_FP8_BLOCKS = (TENSOR, ROW, (1, 128), (128, 128), (1, 64), (64, 64))
_GROUPS = (TENSOR, ROW, *((1, size) for size in (128, 256, 64, 32, 16)))


Casts = tuple[list[Cast], list[Cast]]  # what each of a GEMM's operands may be


class Pair(NamedTuple):
    """The casts of a GEMM's two operands, in the order of `ROLES`."""

    a: Cast
    b: Cast

    @property
    def kinds(self) -> tuple[str, str]:
        return kind_of(self.a), kind_of(self.b)

    @property
    def quantizes(self) -> bool:
        return self.kinds != (PLAIN, PLAIN)

    def with_side(self, side: int, cast: Cast) -> "Pair":
        return Pair(self.a, cast) if side else Pair(cast, self.b)

    def delayed(self) -> "Pair":
        """Within one call, a delayed scale is a static one."""
        given = (replace(c, rule=ScaleRule.DELAYED) if c.rule in GIVEN_RULES else c for c in self)
        return Pair(*given)


@functools.lru_cache(maxsize=2**12)
def kind_of(cast: Cast) -> str:
    if cast.rule is ScaleRule.NONE:
        return PLAIN
    name = cast.format.name.removesuffix("fnuz")
    if cast.rule in GIVEN_RULES:
        return f"{name}-static" + "-zero_point" * cast.zero_point
    across, along = cast.block
    blocks = {(1, along): str(along), TENSOR: "tensor", ROW: "row", COLUMN: "column"}
    rule = ScaleRule.NVFP4 if cast.rule.two_level else cast.rule
    if cast.amax_bits == 1 and cast.format is E4M3:  # the same scales, but for one tie
        rule = ScaleRule.MX_CEIL
    words = [name, blocks.get(cast.block, f"{across}x{along}")]
    words += [rule.value] * (rule is not ScaleRule.AMAX)
    return "-".join(
        words + [key for key in ("zero_point", "stochastic", "hadamard") if getattr(cast, key)]
    )


def is_among(cast: Cast, others: Sequence[Cast], length: int) -> bool:
    """By its kind. Along a sum of that length, a block that is no shorter is a whole row."""

    def kind(each: Cast) -> str:
        is_a_row = each.block[0] == 1 and each.block[1] >= length
        return kind_of(replace(each, block=ROW) if is_a_row else each)

    return kind(cast) in map(kind, others)


def conventions_of(casts: Mapping[str, Cast]) -> str:
    """By the keys of `declare_recipe`, for operands by their roles."""
    found: dict[str, list[str]] = {}
    for role, cast in casts.items():
        if isinstance(keys := keys_of(cast), dict):
            usual = ("range",) * (cast.zero_point and cast.range == whole_range(cast.format))
            words = [f"{k}={v!r}" for k, v in keys.items() if k not in (*_OF_THE_KIND, *usual)]
            words += ["fnuz"] * cast.format.is_fnuz
            words += cast.words if isinstance(cast, Quirky) else ()
            found.setdefault(", ".join(words), []).append(role)
    return "; ".join(
        f"{words} for {' and '.join(roles)}" for words, roles in found.items() if words
    )


def pair_of(recipe: Recipe, gemm: str) -> Pair:
    casts = (recipe.casts[role] for role in ROLES[gemm])
    return Pair(*(replace(c, hadamard=c.hadamard and gemm == GRAD_WEIGHT) for c in casts))


@functools.lru_cache(maxsize=2**12)
def built_in(pair: Pair, gemm: str) -> list[Recipe]:
    """Those whose GEMM has these kinds of cast."""
    recipes = (each for each in RECIPES.values() if gemm == FORWARD or each.trainable)
    return [each for each in recipes if _is_like(pair, pair_of(each, gemm))]


def _is_like(pair: Pair, other: Pair) -> bool:
    """A static scale for a weight is the same as one from its amax, until the weight changes."""
    if other.a.rule in GIVEN_RULES and pair.b.rule is ScaleRule.AMAX:
        other = other._replace(b=Cast(other.b.format, ScaleRule.AMAX))
    is_delayed = [each.a.rule is ScaleRule.DELAYED for each in (pair, other)]
    is_torchao = [each.a.rule is ScaleRule.NVFP4_TORCHAO for each in (pair, other)]
    return pair.kinds == other.kinds and len({*is_delayed}) == len({*is_torchao}) == 1


def name_of(pair: Pair, gemm: str = FORWARD, forward: str = "") -> str:
    """A gradient's GEMM takes a built-in name only from its layer's forward one."""
    if not pair.quantizes:
        return PLAIN
    names = [each.name for each in built_in(pair, gemm) if gemm == FORWARD or each.name == forward]
    return names[0] if names else "+".join(pair.kinds)


def _kinds() -> Iterator[Cast]:
    """The commoner first, since some give the same values."""
    yield UNQUANTISED
    for fmt in (E4M3, E5M2):
        yield from (Cast(fmt, ScaleRule.AMAX, block) for block in _FP8_BLOCKS)
        yield from (Cast(fmt, ScaleRule.POWER_OF_TWO, block) for block in _FP8_BLOCKS[:4])
        yield Cast(fmt, ScaleRule.STATIC, static_scale=OWN_SCALE)
    for fmt, rule in itertools.product((E4M3, E2M1, E5M2, E2M3, E3M2), MX_RULES):
        yield Cast(fmt, rule, (1, 32))
    yield Cast(E4M3, ScaleRule.MX_CEIL, (32, 32))
    yield from (Cast(E2M1, ScaleRule.NVFP4, (rows, 16)) for rows in (1, 16))
    for fmt in (INT8, INT4):
        yield Cast(fmt, ScaleRule.STATIC, static_scale=OWN_SCALE)
        yield Cast(
            fmt, ScaleRule.STATIC, static_scale=OWN_SCALE, zero_point=True, range=whole_range(fmt)
        )
        for block in _GROUPS:
            yield Cast(fmt, ScaleRule.AMAX, block)
            yield Cast(fmt, ScaleRule.AMAX, block, zero_point=True, range=whole_range(fmt))


def _rare_kinds() -> Iterator[Cast]:
    yield from (Cast(fmt, ScaleRule.AMAX, COLUMN) for fmt in (E4M3, E5M2, INT8, INT4))
    for bits, block in itertools.product((2, 3, 5, 6), _GROUPS):
        sizes = {"mantissa_bits": bits - 2, "min_exponent": bits - 2, "max": 2.0 ** (bits - 1) - 1}
        fmt = replace(INT8, name=f"int{bits}", bits=bits, **sizes)  # type: ignore[arg-type]
        yield Cast(fmt, ScaleRule.AMAX, block)
        yield Cast(fmt, ScaleRule.AMAX, block, zero_point=True, range=whole_range(fmt))


SOUGHT = MappingProxyType({kind_of(cast): cast for cast in _kinds()})
# The others are recognised only in a weight that is read out, or where a recipe names them.
KINDS = MappingProxyType({**SOUGHT, **{kind_of(cast): cast for cast in _rare_kinds()}})


@functools.cache
def variants(cast: Cast, dtype: Format, *, fnuz: bool = False) -> tuple[Cast, ...]:
    """Its kind in each known convention, beside activations of that dtype. The plain one first."""
    if cast.rule is ScaleRule.NONE:
        return (UNQUANTISED,)
    found = [replace(cast, static_scale=OWN_SCALE) if cast.rule in GIVEN_RULES else cast]
    if cast.rule.two_level:
        rules = dict.fromkeys((cast.rule, ScaleRule.NVFP4, ScaleRule.NVFP4_TORCHAO))
        found = [replace(cast, rule=r, static_scale=s) for s in (None, OWN_SCALE) for r in rules]
    elif cast.rule is ScaleRule.MX_CEIL and cast.format is E4M3:
        found.append(replace(cast, rule=ScaleRule.MX_EVEN, amax_bits=1))
    elif cast.format.is_integer and not cast.zero_point:
        found.append(whole := replace(found[0], range=whole_range(cast.format)))
        if cast.rule is ScaleRule.AMAX:
            found.append(replace(whole, amax_to=cast.format.max + 0.5))
    elif cast.zero_point and cast.format is INT8 and cast.block == TENSOR:
        found.append(replace(cast, range=(-64, 63)))  # `quantize_dynamic` leaves a bit unused
    if cast.format.is_integer and cast.rule is ScaleRule.AMAX:
        found.append(
            replace(cast if cast.zero_point else found[-1], scale_floor=2.0**-FLOAT32.mantissa_bits)
        )
    if fnuz and cast.format in _FNUZ:
        limits = (None, 224.0) if cast.format is E4M3 else (None,)
        found += [replace(c, format=_FNUZ[c.format], limit=n) for c in found for n in limits]
    if dtype is not FLOAT32 and not cast.rule.power_of_two:
        found += [replace(each, scale_dtype=dtype, scales_like_input=True) for each in found]
    if cast.rule is ScaleRule.AMAX:
        usual = [each for each in found if not each.scale_floor]
        found += map(with_a_constant, usual)
        lopsided = (c for c in usual if c.range and not (c.zero_point or c.amax_to))
        found += [quirky(each, fills_its_range=True) for each in lopsided]
    if cast.zero_point and dtype is not FLOAT32:
        usual = [each for each in found if not (isinstance(each, Quirky) or each.scale_floor)]
        narrow = [
            quirky(c, narrow_point=True)
            for c in usual
            if c.scales_like_input and not c.static_scale
        ]
        found += narrow + [quirky(c, subtracts_late=True) for c in narrow or usual]
    return tuple(found)


def with_scales(cast: Cast, numbers: Sequence[float]) -> list[Cast]:
    """With each decode factor, and each zero point, that the layer's numbers may stand for."""
    if cast.static_scale != OWN_SCALE:
        return [cast]
    top = cast.target * (cast.rule.stored_as.max if cast.rule.two_level else 1)
    scales = [each for each in numbers if isinstance(each, float)]
    factors = dict.fromkeys(f for scale in (*scales, 1.0) for f in (scale, 1 / scale, scale / top))
    usable = (each for each in factors if 2.0**FLOAT32.min_exponent < each < FLOAT32.max)
    found = [replace(cast, static_scale=factor) for factor in usable]
    if not cast.zero_point:
        return found
    # A library's codes may be unsigned, and it may add the point that another subtracts.
    held = (each for each in numbers if isinstance(each, int))
    points = dict.fromkeys(p for each in held for p in (each, each + int(cast.min), -each))
    inside = [each for each in points if cast.min <= each <= cast.max] or [0]
    return [quirky(each, point=point) for each in found for point in inside]


def transposed(cast: Cast) -> Cast:
    """For a backward GEMM that takes the forward one's copy, whose blocks lie across its sum."""
    return replace(cast, block=cast.block[::-1])
