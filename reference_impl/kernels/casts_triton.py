"""The casts between float32 and the narrow formats, inside a kernel."""

from typing import Any

import triton
import triton.language as tl

from quantcheck.reference_impl import formats

# Adding this to a small magnitude, and taking it away, rounds to a whole number, ties to even.
_ROUNDER = tl.constexpr(1.5 * 2**23)
FLOAT32_MAX = tl.constexpr(formats.FLOAT32_MAX)


@triton.jit
def to_fp8(
    values: tl.tensor, DTYPE: tl.constexpr, MAX: tl.constexpr, ROUND_FIRST: tl.constexpr
) -> tl.tensor:
    """Round to nearest even. Overflow and infinity saturate, and NaN stays NaN."""
    values = tl.clamp(values, -MAX, MAX, propagate_nan=tl.PropagateNan.ALL)
    if ROUND_FIRST:
        exponent = (values.to(tl.int32, bitcast=True) >> 23) & 0xFF
        last_place = tl.maximum(exponent, 128 - DTYPE.exponent_bias) - DTYPE.fp_mantissa_width
        rounder = from_e8m0(last_place) * _ROUNDER
        values = values + rounder - rounder
    return values.to(DTYPE)


@triton.jit
def to_int8(values: tl.tensor, MAX: tl.constexpr) -> tl.tensor:
    """Round to nearest even. Overflow saturates, and NaN gives 0."""
    values = tl.clamp(tl.where(values == values, values, 0.0), -MAX, MAX)
    return (values + _ROUNDER - _ROUNDER).to(tl.int8)


@triton.jit
def to_e2m1(values: tl.tensor, chances: tl.tensor) -> tl.tensor:
    """Two codes to a byte. With uniform `chances`, rounding is stochastic. NaN saturates."""
    magnitude = tl.minimum(tl.abs(values), 6.0)
    # The grid is 0, 0.5, 1, 1.5 | 2, 3 | 4, 6: three stretches, each evenly spaced.
    steps = tl.where(
        magnitude < 2, 2 * magnitude, tl.where(magnitude < 4, magnitude, magnitude / 2)
    )
    if chances is not None:
        below = tl.floor(steps)
        steps = below + (chances < steps - below).to(tl.float32)
    index = (steps + _ROUNDER).to(tl.int32, bitcast=True) & 7
    index += tl.where(magnitude < 2, 0, tl.where(magnitude < 4, 2, 4))
    codes = index | ((values.to(tl.int32, bitcast=True) >> 28) & 8)
    low, high = tl.split(tl.reshape(codes, (values.shape[0], values.shape[1] // 2, 2)))
    return (low | (high << 4)).to(tl.uint8)


@triton.jit
def nvfp4_block_scales(amax: tl.tensor, tensor_encode: tl.tensor, ROUND_FIRST: tl.constexpr) -> Any:
    """Each block's encode factor, and the E4M3 scale that is stored for it."""
    stored = to_fp8(amax * (tensor_encode * (1 / 6)), tl.float8e4nv, 448.0, ROUND_FIRST)
    decode = stored.to(tl.float32) * divide(1.0, tensor_encode)
    return tl.minimum(divide(1.0, decode), FLOAT32_MAX), stored


@triton.jit
def divide(NUMERATOR: tl.constexpr, denominator: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not on a GPU."""
    return tl.div_rn(tl.full(denominator.shape, NUMERATOR, tl.float32), denominator)


@triton.jit
def from_e2m1(codes: tl.tensor) -> tl.tensor:
    """Of the low nibble, whose bits, placed in a float16, give its value over 2^14."""
    wide = codes.to(tl.uint16)
    bits = ((wide & 7) << 9) | ((wide & 8) << 12)
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def from_e8m0(biased: tl.tensor) -> tl.tensor:
    # With the top mantissa bit set, byte 0 is the subnormal 2^-127 and byte 255 is NaN.
    bits = biased.to(tl.int32) << 23
    bits = tl.where((biased == 0) | (biased == 255), bits | (1 << 22), bits)
    return bits.to(tl.float32, bitcast=True)
