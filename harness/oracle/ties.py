"""Finding how each block of a GEMM's operands broke its ties, from the product."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDS = 2


def fit_ties(
    product: Tensor, first: Sequence[Tensor], second: Sequence[Tensor], widths: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """The operands that come nearest to `product`, with each block from one of the given forms.

    `widths` are the blocks' along the sum. A block of the first moves only its own row of the
    product, and one of the second only its own column, so all rows are settled at once.
    """
    a, b = first[0].clone(), second[0].clone()
    residual = (product - a @ b.t()).nan_to_num(0.0, 0.0, 0.0)
    # Within a block, float32 rounds some products back onto their ties and others not.
    for of_a, of_b in (*[widths] * _ROUNDS, (1, 1)):
        _settle(a, first, b, residual, of_a)
        _settle(b, second, a, residual.t(), of_b)
    return a, b


def _settle(
    operand: Tensor, forms: Sequence[Tensor], other: Tensor, residual: Tensor, width: int
) -> None:
    other = other.nan_to_num(0.0, 0.0, 0.0)
    for form in forms:
        # A scale's last bits alone move nothing that matters.
        change = (form - operand).nan_to_num(0.0, 0.0, 0.0)
        moved = change.abs() > 2.0**-16 * operand.abs()
        for block in torch.unique(moved.any(dim=0).nonzero() // width).tolist():
            span = slice(block * width, (block + 1) * width)
            rows = moved[:, span].any(dim=1).nonzero()[:, 0]
            left = residual[rows] - change[rows, span] @ other[:, span].t()
            better = left.norm(dim=1) < residual[rows].norm(dim=1)
            operand[rows[better], span] = form[rows[better], span]
            residual[rows[better]] = left[better]
