"""How far a hardware sum of products can lie from the exact one.

A tensor core aligns the products of one step and the running sum to the largest of them, and
truncates each toward zero. Every term therefore loses less than one quantum: 2^-fraction_bits
of that largest magnitude. Promotion to float32 is assumed only where it was asked for.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.spec.instructions import Accumulator

# Both scales and their product, or each dequantised operand and their product, in float32.
SCALING_ERROR = 8 * 2.0**-24


class AccumulationError(NamedTuple):
    worst: Tensor  # holds for every element, in any order of summation
    typical: Tensor  # bounds the root mean square over many elements


def accumulation_error(
    a: Tensor,
    b: Tensor,
    accumulator: Accumulator,
    smallest_normals: tuple[Tensor, Tensor],
    repeats: Tensor | None = None,
) -> AccumulationError:
    """For `a @ b.T`, given what each operand's smallest normal code decodes to.

    A column may stand for several equal ones, and is then multiplied by its `repeats`.
    """
    a, b = a.nan_to_num(0.0, 0.0, 0.0), b.nan_to_num(0.0, 0.0, 0.0)
    if (interval := accumulator.promoted_every) and a.shape[1] > interval:
        pieces = zip(*(t.split(interval, dim=1) for t in (a, b, *smallest_normals)), strict=True)
        errors = [accumulation_error(x, y, accumulator, (p, q)) for x, y, p, q in pieces]
        # Each piece's scaling error also covers its addition to the float32 sum.
        worst, typical = (torch.stack(each).sum(dim=0) for each in zip(*errors, strict=True))
        if repeats is None:
            return AccumulationError(worst, typical)
        # A piece may hold a run of columns twice, which doubles its quantum.
        additions = repeats.sum() / interval * 2.0**-24 * (a.abs() @ b.abs().t())
        return AccumulationError(2 * worst + additions, 2 * typical + additions)
    total = (a @ b.t()).abs()
    magnitudes = a.abs() @ b.abs().t()
    squares = a**2 @ (b**2).t()
    # A subnormal is aligned as if it were the smallest normal value.
    aligned_a, aligned_b = (
        torch.where(operand == 0, 0.0, operand.abs().maximum(smallest))
        for operand, smallest in zip((a, b), smallest_normals, strict=True)
    )
    if repeats is not None:
        aligned_a /= repeats
    # A 4-norm bounds it.
    largest_product = (
        (aligned_a.square_().square_() @ aligned_b.square_().square_().t()).sqrt().sqrt()
    )
    signs_a, signs_b = a.sign().float(), b.sign().float()  # counts are exact in float32
    length = a.shape[1]
    if repeats is not None:  # equal terms lose equal shares, which add up as one
        signs_a, length = signs_a * repeats.float(), int(repeats.sum())
    terms = (signs_a.abs() @ signs_b.abs().t()).double()
    independent = terms if repeats is None else (signs_a.square() @ signs_b.abs().t()).double()
    imbalance = (signs_a @ signs_b.t()).abs_().double()
    steps = terms.clamp(max=math.ceil(length / accumulator.step))
    precision = 2.0**-accumulator.fraction_bits

    # No partial sum exceeds the sum of the terms of one sign, and errors of opposite signs
    # cancel. Each step also truncates the running sum, before and after adding to it.
    quantum = precision * torch.maximum((magnitudes + total) / 2, largest_product)
    worst = quantum * ((terms + imbalance) / 2 + 2 * steps)

    # A partial sum is a drift toward the total plus a random walk tied down at both ends. Each
    # term loses a uniform share of a quantum, so an excess of one sign adds up.
    quantum = precision * torch.maximum((total**2 / 3 + squares / 6).sqrt(), largest_product)
    typical = quantum * ((imbalance**2 / 4 + independent / 12).sqrt() + steps / 2)

    scaling = SCALING_ERROR * magnitudes
    return AccumulationError(worst + scaling, torch.minimum(typical, worst) + scaling)
