"""How each GPU's matrix instructions add up their products.

No vendor documents this. The figures are from MMA-Sim (arXiv 2511.10909), and from Khattak and
Mikaitis, Accurate Models of NVIDIA Tensor Cores. The arithmetic is in `tensor_cores.cpp`.
"""

from dataclasses import dataclass, replace
from enum import IntEnum


class Scheme(IntEnum):
    """What one step does with its products and the running sum."""

    # Aligns them all to the largest, truncates each toward zero, and truncates their sum.
    TRUNCATING = 0
    # The same, after adding each 16 products exactly. Only their scales take part in aligning.
    TRUNCATING_GROUPS = 1
    # Adds the truncated products first. It rounds down to add the running sum, then to nearest.
    FLOORING = 2
    # The same, with the even and the odd products aligned apart.
    FLOORING_HALVES = 3
    # Nothing is published, so a float32 sum stands in.
    UNPUBLISHED = 4


@dataclass(frozen=True)
class Accumulator:
    """What the limits assume: `step` products at a time, each truncated to `fraction_bits`."""

    fraction_bits: int
    step: int
    promoted_every: int | None = None  # products, after which its sum is added to a float32 one

    @property
    def is_short(self) -> bool:
        """Narrower than float32, so that its own error in a long sum is large."""
        return self.fraction_bits < FLOAT32_SUM.fraction_bits


# Covers any IEEE float32 sum, and every tensor core that keeps at least as many bits.
FLOAT32_SUM = Accumulator(fraction_bits=23, step=1)


@dataclass(frozen=True)
class Instruction:
    scheme: Scheme
    step: int  # products at a time
    aligned_bits: int  # the fraction bits that a term keeps, below the largest term
    sum_bits: int = 23  # those that the running sum keeps, below its own first bit
    lowest_exponent: int = -133  # to which terms are aligned

    @property
    def is_short(self) -> bool:
        """Its sum is narrower than float32, so a careful kernel moves it there at intervals."""
        return self.sum_bits < FLOAT32_SUM.fraction_bits

    @property
    def accumulator(self) -> Accumulator:
        return Accumulator(self.sum_bits, self.step) if self.is_short else FLOAT32_SUM

    @property
    def for_tf32(self) -> "Instruction":
        """Of a 16-bit one. A step reads the same number of bytes."""
        return replace(self, step=max(self.step // 2, 1))


AMPERE_16_BIT = Instruction(Scheme.TRUNCATING, 8, 24, lowest_exponent=-132)
ADA_FP8 = Instruction(Scheme.TRUNCATING, 16, 13, sum_bits=13, lowest_exponent=-132)
HOPPER_16_BIT = Instruction(Scheme.TRUNCATING, 16, 25)
HOPPER_FP8 = Instruction(Scheme.TRUNCATING, 32, 13, sum_bits=13)
BLACKWELL_FP8 = Instruction(Scheme.TRUNCATING, 32, 25)
BLACKWELL_FP4 = Instruction(Scheme.TRUNCATING_GROUPS, 64, 35, lowest_exponent=-139)
CDNA3_16_BIT = Instruction(Scheme.FLOORING, 8, 24, sum_bits=31)
CDNA3_FP8 = Instruction(Scheme.FLOORING_HALVES, 16, 24, sum_bits=31)
UNPUBLISHED = Instruction(Scheme.UNPUBLISHED, 1, 23)
