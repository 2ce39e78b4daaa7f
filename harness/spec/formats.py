"""Number formats."""

import math
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Format:
    name: str
    torch_name: str
    bits: int
    mantissa_bits: int
    min_exponent: int  # of the smallest normal value
    max: float
    has_infinity: bool = False
    has_nan: bool = True
    has_negative_zero: bool = True
    is_fnuz: bool = False  # AMD's kind, with NaN in the place of negative zero
    is_narrow: bool = True  # quantisers round to it, and its codes are read as bytes
    is_integer: bool = False  # in two's complement. Its grid is a float's with one binade
    packed: int = 1  # the values in one element of its dtype, the first in the lowest bits

    @property
    def max_exponent(self) -> int:
        return math.frexp(self.max)[1] - 1

    @property
    def has_wide_range(self) -> bool:
        return self.max_exponent > 100

    def __reduce__(self) -> tuple[object, ...]:
        """Formats are compared by identity, which pickling must keep."""
        return _declared, (vars(self),)


def _declared(fields: dict[str, Any]) -> Format:
    made = Format(**fields)
    return next((each for each in globals().values() if each == made), made)


E2M1 = Format(
    name="e2m1",
    torch_name="float4_e2m1fn_x2",
    bits=4,
    mantissa_bits=1,
    min_exponent=0,
    max=6.0,
    has_nan=False,
    packed=2,
)
# torch has no dtype for FP6, so each code takes the low bits of a byte.
E2M3 = Format(
    name="e2m3", torch_name="uint8", bits=6, mantissa_bits=3, min_exponent=0, max=7.5, has_nan=False
)
E3M2 = replace(E2M3, name="e3m2", mantissa_bits=2, min_exponent=-2, max=28.0)
INT8 = Format(
    name="int8",
    torch_name="int8",
    bits=8,
    mantissa_bits=6,
    min_exponent=6,
    max=127.0,
    has_nan=False,
    has_negative_zero=False,
    is_integer=True,
)
# Every kernel packs it in its own way, so each code takes a byte.
INT4 = replace(INT8, name="int4", bits=4, mantissa_bits=2, min_exponent=2, max=7.0)
E4M3 = Format(
    name="e4m3", torch_name="float8_e4m3fn", bits=8, mantissa_bits=3, min_exponent=-6, max=448.0
)
E5M2 = Format(
    name="e5m2",
    torch_name="float8_e5m2",
    bits=8,
    mantissa_bits=2,
    min_exponent=-14,
    max=57344.0,
    has_infinity=True,
)
E4M3_FNUZ = Format(
    name="e4m3fnuz",
    torch_name="float8_e4m3fnuz",
    bits=8,
    mantissa_bits=3,
    min_exponent=-7,
    max=240.0,
    has_negative_zero=False,
    is_fnuz=True,
)
E5M2_FNUZ = Format(
    name="e5m2fnuz",
    torch_name="float8_e5m2fnuz",
    bits=8,
    mantissa_bits=2,
    min_exponent=-15,
    max=57344.0,
    has_negative_zero=False,
    is_fnuz=True,
)
BFLOAT16 = Format(
    name="bfloat16",
    torch_name="bfloat16",
    bits=16,
    mantissa_bits=7,
    min_exponent=-126,
    max=(2 - 2.0**-7) * 2.0**127,
    has_infinity=True,
    is_narrow=False,
)
FLOAT16 = Format(
    name="float16",
    torch_name="float16",
    bits=16,
    mantissa_bits=10,
    min_exponent=-14,
    max=65504.0,
    has_infinity=True,
    is_narrow=False,
)
FLOAT32 = Format(
    name="float32",
    torch_name="float32",
    bits=32,
    mantissa_bits=23,
    min_exponent=-126,
    max=(2 - 2.0**-23) * 2.0**127,
    has_infinity=True,
    is_narrow=False,
)
# Scales only: no sign, no zero and no subnormals.
E8M0 = Format(
    name="e8m0",
    torch_name="float8_e8m0fnu",
    bits=8,
    mantissa_bits=0,
    min_exponent=-127,
    max=2.0**127,
    has_negative_zero=False,
)
