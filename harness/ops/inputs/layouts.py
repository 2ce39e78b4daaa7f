"""Shapes and strides other than the usual ones. Each costs a graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_MARGIN = 16  # keeps a sliced view's rows aligned


def _same(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Layout:
    name: str
    view: Callable[[Tensor], Tensor] = _same  # of the input and the output gradient
    # The op's first sizes, from the input's usual rows and columns.
    resize: Callable[[int, int], tuple[int, ...]] | None = None
    strided: bool = False  # so a subject may refuse it with an error


def poisoned(like: Tensor, shape: Sequence[int]) -> Tensor:
    """NaN where the dtype has one. Integers and packed FP4 get their largest magnitude."""
    if not like.is_floating_point():
        return like.new_full(shape, torch.iinfo(like.dtype).max)
    return torch.full(shape, torch.nan).to(like.dtype)


def framed(tensor: Tensor) -> Tensor:
    """A window into a larger tensor, whose other values must never be used."""
    if tensor.dim() < 2:
        return tensor
    *groups, rows, columns = tensor.shape
    frame = poisoned(tensor, (*groups, rows + 2, columns + 2 * _MARGIN))
    return frame[..., 1:-1, _MARGIN:-_MARGIN].copy_(tensor)


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


PLAIN = Layout("plain")
TRANSPOSED = Layout("transposed", view=_transposed, strided=True)
TALL = Layout("tall", resize=lambda rows, columns: (3 * rows, columns, columns))
FOR_MATRICES = (
    TRANSPOSED,
    Layout("sliced", view=framed, strided=True),
    Layout("wide", resize=lambda rows, columns: (columns, 3 * columns, columns)),
    TALL,
)
LAYOUTS = (*FOR_MATRICES, Layout("batched", view=lambda matrix: matrix.unflatten(0, (2, -1))))
