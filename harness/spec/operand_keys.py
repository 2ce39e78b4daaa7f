"""An operand's keys in `declare_recipe`: from those to a cast, and back."""

import math
import numbers
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.formats import (
    BFLOAT16,
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    FLOAT16,
    FLOAT32,
    INT4,
    INT8,
    Format,
)
from quantcheck.harness.spec.recipes import (
    GIVEN_RULES,
    UNQUANTISED,
    WHOLE,
    AmaxOver,
    Cast,
    ScaleRule,
)

FORMATS = MappingProxyType({f.name: f for f in (E4M3, E5M2, E3M2, E2M3, E2M1, INT8, INT4)})
LONGEST_BLOCK = 512  # a cell's sizes are a few blocks each, and its oracle works in float64
_SMALLEST = 2.0 ** (FLOAT32.min_exponent - FLOAT32.mantissa_bits)
_RULES = MappingProxyType({rule.value: rule for rule in ScaleRule if rule is not ScaleRule.NONE})
_BLOCKS = MappingProxyType({"tensor": (WHOLE, WHOLE), "row": (1, WHOLE)})
_DTYPES = MappingProxyType(
    {fmt.name: {"scale_dtype": fmt} for fmt in (FLOAT32, BFLOAT16, FLOAT16)}
    | {"input": {"scale_dtype": BFLOAT16, "scales_like_input": True}}
)
_TIES = MappingProxyType({"even": False, "away": True})
_NANS = MappingProxyType({"propagate": True, "unspecified": False})
_FITTED = (ScaleRule.AMAX, ScaleRule.POWER_OF_TWO, ScaleRule.DELAYED, ScaleRule.MX_CEIL)


class _Key(NamedTuple):
    fields: Callable[[str, Any], Mapping[str, Any]]  # of a cast, from the key and its value
    value: Callable[[Cast], object]
    suits: Callable[[Cast], bool] = lambda cast: True
    needs: str = ""  # what `suits` asks


def cast_from(data: object, role: str) -> Cast:
    if data in ("unquantised", "unquantized"):
        return UNQUANTISED
    if not isinstance(data, Mapping):
        raise UsageError(f'expected "unquantised" or a mapping, saw {data!r}')
    fields: dict[str, Any] = {}
    for key, value in data.items():
        if key not in _KEYS:
            raise unknown("key", key, _KEYS)
        fields |= _KEYS[key].fields(key, value)
    for key, choices in (("format", FORMATS), ("scale", _RULES)):
        if key not in data:
            raise UsageError(f"it needs a `{key}`. Choose from: {', '.join(choices)}.")
    if fields.get("zero_point"):
        fields.setdefault("range", whole_range(fields["format"]))
    cast = Cast(**fields)
    for key in keys_of(cast):
        if not _KEYS[key].suits(cast):
            raise UsageError(f"`{key}` {_KEYS[key].needs}")
    if cast.rule.two_level and (cast.format is not E2M1 or cast.block not in ((1, 16), (16, 16))):
        raise UsageError(f"a {cast.rule.value} scale is for e2m1, in blocks of (1, 16) or (16, 16)")
    if cast.rule is ScaleRule.STATIC and cast.static_scale is None:
        raise UsageError("a static scale needs its `decode` factor")
    if cast.stochastic and role != "grad_output":
        raise UsageError("only grad_output can be `stochastic`")
    return cast


def keys_of(cast: Cast) -> dict[str, object] | Literal["unquantised"]:
    """Without those that have their default."""
    if cast.rule is ScaleRule.NONE:
        return "unquantised"
    plain = Cast(FLOAT32, ScaleRule.NONE)
    values = ((name, key.value(cast), key.value(plain)) for name, key in _KEYS.items())
    return {name: value for name, value, default in values if value != default}


def _choice(key: str, value: object, choices: Mapping[str, Any]) -> Any:
    name = str(value).lower().removeprefix("torch.")
    if name not in choices:
        raise unknown(key, value, choices)
    return choices[name]


def _number(field: str, *, or_zero: bool = False) -> Callable[[str, Any], dict[str, Any]]:
    def fields(key: str, value: Any) -> dict[str, Any]:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        if not is_number or not (_SMALLEST <= value <= FLOAT32.max or (or_zero and value == 0)):
            raise UsageError(f"`{key}` must be a positive number within float32, not {value!r}")
        return {field: float(value)}

    return fields


def _switch(key: str, value: object) -> dict[str, bool]:
    if not isinstance(value, int | None) or value not in (True, False, None):
        raise UsageError(f"`{key}` must be True or False, not {value!r}")
    return {key: bool(value)}


def _block(key: str, value: object) -> dict[str, tuple[int, int]]:
    match value:
        case str() if value in _BLOCKS:
            return {key: _BLOCKS[value]}
        case [int(across), int(along)] if across in (1, along) and along.bit_count() == 1:
            if 1 < along <= LONGEST_BLOCK:
                return {key: (across, along)}
    raise UsageError(
        f'`block` must be "tensor", "row", (1, N) or (N, N), where N is a power of two from 2 to '
        f"{LONGEST_BLOCK}, not {value!r}"
    )


def _range(key: str, value: object) -> dict[str, tuple[int, int]]:
    match value:
        case [int(lowest), int(highest)] if lowest < 0 < highest:
            return {key: (lowest, highest)}
    raise UsageError(
        f"`range` must be the lowest and the highest signed code, as in (-128, 127), not {value!r}"
    )


def _amax_bits(key: str, value: object) -> dict[str, object]:
    if type(value) is not int or not 1 <= value <= BFLOAT16.mantissa_bits:
        raise UsageError(f"`amax_bits` must be a whole number from 1 to 7, not {value!r}")
    return {key: value}


def whole_range(fmt: Format) -> tuple[int, int]:
    return -(1 << fmt.bits - 1), (1 << fmt.bits - 1) - 1


def _holds_its_range(cast: Cast) -> bool:
    lowest, highest = whole_range(cast.format)
    return cast.format.is_integer and lowest <= cast.min and cast.max <= highest


def _is_measured(cast: Cast) -> bool:
    return cast.rule is not ScaleRule.STATIC


def _can_be_floored(cast: Cast) -> bool:
    is_a_scale = cast.rule.stored_as is FLOAT32 or cast.scale_floor <= cast.rule.stored_as.max
    is_exact = cast.rule.stored_as.mantissa_bits or math.frexp(cast.scale_floor)[0] == 0.5
    return _is_measured(cast) and is_a_scale and bool(is_exact)


_KEYS = MappingProxyType(
    {
        "format": _Key(lambda k, v: {k: _choice(k, v, FORMATS)}, lambda cast: cast.format.name),
        "scale": _Key(lambda k, v: {"rule": _choice(k, v, _RULES)}, lambda cast: cast.rule.value),
        "block": _Key(
            _block,
            lambda cast: next((n for n, b in _BLOCKS.items() if b == cast.block), cast.block),
            lambda cast: cast.rule not in GIVEN_RULES,
            "is not for a static or a delayed scale, which is for the whole tensor",
        ),
        "decode": _Key(
            _number("static_scale"),
            lambda cast: cast.static_scale,
            lambda cast: cast.rule is ScaleRule.STATIC or cast.rule.two_level,
            "is only for a static scale, or for NVFP4's scale of the whole tensor",
        ),
        "stochastic": _Key(_switch, lambda cast: cast.stochastic),
        "zero_point": _Key(
            _switch,
            lambda cast: cast.zero_point,
            lambda cast: cast.format.is_integer and cast.rule is ScaleRule.AMAX,
            "needs an integer format and the scale amax",
        ),
        "range": _Key(
            _range,
            lambda cast: cast.range,
            _holds_its_range,
            "needs an integer format that has those codes",
        ),
        "amax_to": _Key(
            _number("amax_to"),
            lambda cast: cast.amax_to,
            lambda cast: cast.rule in _FITTED and not cast.zero_point,
            f"needs no zero point, and one of the scales {', '.join(r.value for r in _FITTED)}",
        ),
        "amax_bits": _Key(
            _amax_bits,
            lambda cast: cast.amax_bits,
            lambda cast: cast.rule is ScaleRule.MX_EVEN,
            "is only for the scale mx_even",
        ),
        "ties": _Key(
            lambda k, v: {"ties_away": _choice(k, v, _TIES)},
            lambda cast: next(n for n, away in _TIES.items() if away == cast.ties_away),
        ),
        "amax_floor": _Key(
            _number("amax_floor", or_zero=True),
            lambda cast: cast.amax_floor,
            _is_measured,
            "is not for a static scale",
        ),
        "amax_over": _Key(
            lambda k, v: {k: _choice(k, v, {each.value: each for each in AmaxOver})},
            lambda cast: cast.amax_over and cast.amax_over.value,
            _is_measured,
            "is not for a static scale",
        ),
        "scale_floor": _Key(
            _number("scale_floor", or_zero=True),
            lambda cast: cast.scale_floor,
            _can_be_floored,
            "must be a power of two for MX and at most 448 for NVFP4. A static scale has none",
        ),
        "scale_dtype": _Key(
            lambda k, v: _choice(k, v, _DTYPES),
            lambda cast: "input" if cast.scales_like_input else cast.scale_dtype.name,
        ),
        "nan": _Key(
            lambda k, v: {"propagates_nan": _choice(k, v, _NANS)},
            lambda cast: next(n for n, does in _NANS.items() if does == cast.propagates_nan),
        ),
    }
)
