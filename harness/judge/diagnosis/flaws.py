"""The ways in which a quantiser goes wrong. A new one is a `Flaw`, listed here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from quantcheck.harness.judge.diagnosis.altered import Altered
from quantcheck.harness.oracle.operand import Operand, Quantization, block_max, finite_amax
from quantcheck.harness.oracle.prequantized import GivenOperand
from quantcheck.harness.oracle.rounding import round_nearest, single, spacing
from quantcheck.harness.oracle.scales import Scales
from quantcheck.harness.spec.formats import (
    BFLOAT16,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    E8M0,
    FLOAT16,
    FLOAT32,
    Format,
)
from quantcheck.harness.spec.recipes import GIVEN_RULES, MX_RULES, WHOLE, Cast, ScaleRule

_FLOORS = (1e-4, 1e-5, 1e-6, 2.0**-23, 1e-8, 1e-10)
_SCALE_FLOOR = 1e-12
_FP8 = (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)
_POWERS_OF_TWO = (*MX_RULES, ScaleRule.POWER_OF_TWO)


class Past(Protocol):
    """The same copy in the instance's earlier calls, oldest first."""

    def __call__(self, *, training_only: bool) -> Sequence[Operand]: ...


Alter = Callable[[Operand, Past], Operand | None]  # None where it would change nothing


@dataclass(frozen=True)
class Flaw:
    cause: str
    words: str  # follow the copy's name
    alter: Alter
    of_stored: bool = False  # for an operand that came quantised

    def __call__(self, operand: Operand, past: Past) -> Operand | None:
        if isinstance(operand, GivenOperand) != self.of_stored:
            return None
        return None if operand.cast.rule is ScaleRule.NONE else self.alter(operand, past)


def _recast(where: Callable[[Cast], bool] = lambda cast: True, **changes: Any) -> Alter:
    def alter(operand: Operand, past: Past) -> Operand | None:
        cast = replace(operand.cast, **changes)
        return Altered(operand, cast=cast) if where(operand.cast) and cast != operand.cast else None

    return alter


def _unquantised(operand: Operand, past: Past) -> Operand:
    return Altered(operand, cast=operand.cast.unquantised())


def _blocks(block: tuple[int, int]) -> Alter:
    def suits(cast: Cast) -> bool:
        return cast.rule not in GIVEN_RULES and (block != cast.block[::-1])

    return _recast(suits, block=block)


def _other_axis(operand: Operand, past: Past) -> Operand | None:
    return _recast(block=operand.cast.block[::-1])(operand, past)


def _rounded(rounding: Callable[[Tensor, Quantization], Tensor]) -> Alter:
    def alter(operand: Operand, past: Past) -> Operand:
        return Altered(operand, cast=replace(operand.cast, stochastic=False), rounding=rounding)

    return alter


def _then(first: Alter, second: Alter) -> Alter:
    def alter(operand: Operand, past: Past) -> Operand | None:
        changed = first(operand, past)
        return changed and second(changed, past)

    return alter


def _truncate(raw: Tensor, right: Quantization) -> Tensor:
    gap = spacing(right.scaled, right.cast.format)
    return (right.scaled / gap).trunc() * gap


def _ties_toward_zero(raw: Tensor, right: Quantization) -> Tensor:
    gap = spacing(right.scaled, right.cast.format)
    return (right.scaled.abs() / gap - 0.5).ceil().copysign(right.scaled) * gap


def _flush(raw: Tensor, right: Quantization) -> Tensor:
    return torch.where(right.scaled.abs() < 2.0**right.cast.format.min_exponent, 0.0, right.scaled)


def _flush_codes(raw: Tensor, right: Quantization) -> Tensor:
    return torch.where(right.codes.abs() < 2.0**right.cast.format.min_exponent, 0.0, right.codes)


def _overflow(raw: Tensor, right: Quantization) -> Tensor:
    return torch.where(round_nearest(raw, right.cast.format).isinf(), torch.nan, right.scaled)


def _to_nearest(operand: Operand, past: Past) -> Operand | None:
    nearest = _rounded(lambda raw, right: right.codes)
    return nearest(operand, past) if operand.cast.stochastic else None


def _scaled_in(fmt: Format) -> Alter:
    return _rounded(lambda raw, right: round_nearest(right.scaled, fmt))


def _scale_held_in(fmt: Format, *, as_decode: bool) -> Alter:
    def held(scales: Scales) -> Scales:
        kept = round_nearest(scales.decode if as_decode else scales.encode, fmt)
        encode, decode = (single(1 / kept), kept) if as_decode else (kept, single(1 / kept))
        return Scales(encode, decode, decode, scales.exact)

    def alter(operand: Operand, past: Past) -> Operand | None:
        is_float32 = operand.cast.rule.stored_as is FLOAT32
        return Altered(operand, scales=held) if is_float32 else None

    return alter


def _decoded_in(fmt: Format) -> Alter:
    def held(scales: Scales) -> Scales:
        return scales._replace(decode=round_nearest(scales.decode, fmt))

    return lambda operand, past: Altered(operand, scales=held)


def _at_the_limit(rules: Sequence[ScaleRule], **factors: float) -> Alter:
    """With these factors wherever the decode factor is 2^-127 or less."""

    def changed(scales: Scales) -> Scales:
        smallest = scales.decode <= 2.0**E8M0.min_exponent
        parts = {
            name: getattr(scales, name).masked_fill(smallest, x) for name, x in factors.items()
        }
        return scales._replace(**parts)

    return lambda operand, past: (
        Altered(operand, scales=changed) if operand.cast.rule in rules else None
    )


def _requantised(operand: Operand, past: Past) -> Operand | None:
    if operand.rotated or operand.cast.block == operand.cast.block[::-1]:
        return None
    first = next(Operand(operand.unquantised, operand.cast, columnwise=True).legal())
    return Altered(operand, values=first.values.t())


def _measuring(magnitudes: Callable[[Tensor], Tensor]) -> Alter:
    def alter(operand: Operand, past: Past) -> Operand | None:
        if operand.cast.rule in GIVEN_RULES:
            return None
        return Altered(operand, amax_of=magnitudes(operand.unquantised))

    return alter


def _floored(floor: float) -> Alter:
    return _measuring(lambda values: values.abs().clamp(min=floor))


def _scale_floored(operand: Operand, past: Past) -> Operand | None:
    return _floored(_SCALE_FLOOR * operand.cast.target)(operand, past)


def _unguarded(*, by_block: bool, stored: float) -> Alter:
    def alter(operand: Operand, past: Past) -> Operand | None:
        amax = block_max(operand.unquantised.abs(), operand.cast)
        zero = (amax if by_block else amax.max()) == 0

        def divided(scales: Scales) -> Scales:
            encode, decode = (torch.where(zero, torch.nan, part) for part in scales[:2])
            return Scales(encode, decode, torch.where(zero, stored, scales.stored), scales.exact)

        return Altered(operand, scales=divided) if zero.any() else None

    return alter


def _without_nan(operand: Operand, past: Past) -> Operand | None:
    values = operand.unquantised
    if not values.isnan().any():
        return None
    return Altered(operand, values=values.nan_to_num(0.0, torch.inf, -torch.inf))


def _unrotated(operand: Operand, past: Past) -> Operand | None:
    cast = replace(operand.cast, hadamard=False)
    return Altered(operand, cast=cast, values=operand.unrotated) if operand.rotated else None


def _stale(index: int, *, training_only: bool, values: bool) -> Alter:
    def alter(operand: Operand, past: Past) -> Operand | None:
        if not (earlier := past(training_only=training_only)):
            return None
        then = earlier[index].unquantised
        if values:
            return (
                Altered(operand, values=then) if then.shape == operand.unquantised.shape else None
            )
        if operand.cast.block == (WHOLE, WHOLE):
            return Altered(operand, amax_of=then.abs(), earlier_amax=finite_amax(then))
        same_shape = then.shape == operand.unquantised.shape
        return Altered(operand, amax_of=then.abs()) if same_shape else None

    return alter


def _history(kept: slice) -> Alter:
    def alter(operand: Operand, past: Past) -> Operand | None:
        if operand.cast.rule is not ScaleRule.DELAYED:
            return None
        amaxes = [finite_amax(then.unquantised) for then in past(training_only=True)[kept]]
        return Altered(operand, earlier_amax=max(amaxes, default=0.0))

    return alter


def _transposed_scales(operand: Operand, past: Past) -> Operand | None:
    assert isinstance(operand, GivenOperand)
    scales = operand.stored.scales
    if scales is None or scales.numel() == 1:
        return None
    misread = scales.reshape(scales.shape[::-1]).t()
    return GivenOperand(operand.stored._replace(scales=misread), operand.cast)


def _swapped_nibbles(operand: Operand, past: Past) -> Operand | None:
    assert isinstance(operand, GivenOperand)
    if operand.cast.format.packed == 1:
        return None
    data = operand.stored.data
    return GivenOperand(operand.stored._replace(data=data << 4 | data >> 4), operand.cast)


def _all() -> Iterator[Flaw]:
    yield Flaw("unquantised", "is not quantised", _unquantised)
    for fmt in _FP8:
        in_fp8 = _recast(lambda cast: cast.format in _FP8, format=fmt, limit=None)
        yield Flaw("format", f"is in {fmt.name}", in_fp8)
    yield Flaw("format", "has its nibbles swapped", _swapped_nibbles, of_stored=True)

    yield Flaw("granularity", "has one scale for the whole tensor", _blocks((WHOLE, WHOLE)))
    yield Flaw("granularity", "has one scale along the whole sum", _blocks((1, WHOLE)))
    for size in (16, 32, 64, 128):
        for block in ((1, size), (size, size)):
            yield Flaw("granularity", f"has blocks of {block[0]}×{size}", _blocks(block))
    yield Flaw("scale_axis", "is scaled along the other axis", _other_axis)
    yield Flaw("scale_axis", "has its scales read transposed", _transposed_scales, of_stored=True)

    for words, rule, replaces in (
        ("is scaled by maximum / amax, not a power of two", ScaleRule.AMAX, _POWERS_OF_TWO),
        ("is scaled by its current amax", ScaleRule.AMAX, GIVEN_RULES),
        ("has a scale rounded to a power of two", ScaleRule.POWER_OF_TWO, (ScaleRule.AMAX,)),
        ("has its E8M0 scales rounded up", ScaleRule.MX_CEIL, MX_RULES),
        ("has its E8M0 scales by the OCP floor rule", ScaleRule.MX_FLOOR, MX_RULES),
        ("has its E8M0 scales from a rounded amax", ScaleRule.MX_EVEN, MX_RULES),
        ("has block scales of at least 2^-6", ScaleRule.NVFP4_TORCHAO, (ScaleRule.NVFP4,)),
    ):
        yield Flaw("scale_rule", words, _recast(_has_rule(replaces), rule=rule))
    coarse = _recast(
        lambda cast: cast.rule in MX_RULES and cast.format.mantissa_bits > 1,
        rule=ScaleRule.MX_EVEN,
        amax_bits=1,
    )
    yield Flaw("scale_rule", "has its E8M0 scales from an amax rounded to one bit", coarse)
    for fmt in (BFLOAT16, FLOAT16):
        for as_decode in (False, True):
            held = _scale_held_in(fmt, as_decode=as_decode)
            yield Flaw("scale_precision", f"has its scale held in {fmt.name}", held)
        yield Flaw("scale_precision", f"is decoded by a scale in {fmt.name}", _decoded_in(fmt))
    # Not in float16, whose scales underflow and so mimic every floor.
    narrow = _recast(lambda cast: cast.rule.stored_as is not E8M0, scale_dtype=BFLOAT16)
    yield Flaw("scale_precision", "is scaled in bfloat16 arithmetic", narrow)
    yield Flaw(
        "scale_rule", "is scaled to half of its format's maximum", _measuring(lambda v: 2 * v.abs())
    )
    to_448 = _recast(lambda cast: cast.format is E5M2, limit=E4M3.max)
    yield Flaw("scale_rule", "is scaled to 448, which is E4M3's maximum", to_448)

    for words, factors in (
        ("applied as 1", {"encode": 1.0}),
        ("applied as 2^-126", {"encode": 2.0**126}),
        ("decoded as 0", {"decode": 0.0}),
    ):
        yield Flaw(
            "scale_range",
            f"has its smallest E8M0 scale {words}",
            _at_the_limit(MX_RULES, **factors),
        )
    unlimited = _at_the_limit(
        (ScaleRule.AMAX, ScaleRule.DELAYED), encode=torch.inf, decode=0.0, stored=0.0
    )
    yield Flaw("scale_range", "has a scale that overflows float32", unlimited)

    yield Flaw("truncation", "is truncated, and not rounded to nearest", _rounded(_truncate))
    yield Flaw("rounding", "rounds ties away from zero", _recast(ties_away=True, stochastic=False))
    yield Flaw("rounding", "rounds ties toward zero", _rounded(_ties_toward_zero))
    both = _then(_recast(_has_rule(MX_RULES), rule=ScaleRule.MX_CEIL), _rounded(_ties_toward_zero))
    yield Flaw("rounding", "has its E8M0 scales rounded up, and rounds ties toward zero", both)
    for flush in (_flush, _flush_codes):
        yield Flaw("rounding", "has its subnormals flushed to zero", _rounded(flush))
    yield Flaw("rounding", "is made from the row-wise copy, so it is rounded twice", _requantised)
    yield Flaw("rounding", "is rounded to bfloat16 after scaling", _scaled_in(BFLOAT16))
    yield Flaw("rounding", "is rounded to nearest, and not stochastically", _to_nearest)
    yield Flaw("saturation", "overflows to NaN, and is not clamped", _rounded(_overflow))

    yield Flaw("amax", "has an amax that ignores negative values", _measuring(torch.relu))
    for floor in _FLOORS:
        yield Flaw("amax", f"has a floor of about {floor:.0e} on its amax", _floored(floor))
    yield Flaw("amax", f"has a floor of {_SCALE_FLOOR} on its scale, not its amax", _scale_floored)
    for by_block, stored in ((False, torch.nan), (True, torch.nan), (True, 0.0)):
        unguarded = _unguarded(by_block=by_block, stored=stored)
        yield Flaw("amax", "is divided by an amax of zero", unguarded)
    yield Flaw("nan", "has its NaNs turned into zeros", _without_nan)
    yield Flaw("hadamard", "is not Hadamard-rotated", _unrotated)

    for when, index, training_only in (
        ("the first call", 0, False),
        ("the call before", -1, False),
        ("the step before", -1, True),
    ):
        for cause, what, values in (
            ("stale_scale", "scale", False),
            ("stale_values", "values", True),
        ):
            stale = _stale(index, training_only=training_only, values=values)
            yield Flaw(cause, f"has the {what} of {when}", stale)
    yield Flaw("stale_scale", "has a scale that is never updated", _history(slice(0)))
    yield Flaw("stale_scale", "has a scale that is updated a step late", _history(slice(-1)))


def _has_rule(rules: Sequence[ScaleRule]) -> Callable[[Cast], bool]:
    return lambda cast: cast.rule in rules


FLAWS = tuple(_all())
