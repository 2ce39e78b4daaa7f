"""The ways in which a kernel's scales may belong to its codes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCKS = (128, 32, 64, 256, 16)
_TILE_ROWS, _TILE_COLUMNS, _WARP = 128, 4, 32  # of swizzled scales


class Scaling(NamedTuple):
    held: Tensor
    places: Tensor  # in that, with a column for each block and one row, or one for each token
    encodes: bool  # it holds the reciprocals of the decode factors
    is_static: bool

    def factors(self, rows: Tensor | slice = slice(None)) -> Tensor:
        places = self.places[rows] if len(self.places) > 1 else self.places
        found = as_floats(self.held).flatten().float()[places]
        return 1 / found if self.encodes else found


def as_floats(scales: Tensor) -> Tensor:
    return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales.detach()


def scalings(
    tokens: int, width: int, results: Sequence[Tensor], numbers: Sequence[Tensor]
) -> Iterator[Scaling]:
    """By its other results, or by the single numbers that it was given."""
    for encodes in (False, True):
        for each in numbers:
            yield Scaling(each, torch.zeros(1, 1, dtype=torch.int64), encodes, is_static=True)
        for each in (each for each in results if as_floats(each).is_floating_point()):
            for places in _places(each.numel(), tokens, width):
                yield Scaling(each, places, encodes, is_static=False)


def _places(size: int, tokens: int, width: int) -> Iterator[Tensor]:
    """The tokens may be padded."""
    places = torch.arange(size)
    if size == 1:
        yield places.view(1, 1)
    for blocks in dict.fromkeys((1, *(width // each for each in _BLOCKS if not width % each))):
        if not size % blocks and tokens <= size // blocks < tokens + _TILE_ROWS:
            yield places.view(-1, blocks)[:tokens]
            yield places.view(blocks, -1).t()[:tokens]
        down, across = -(-tokens // _TILE_ROWS), -(-blocks // _TILE_COLUMNS)
        if size == down * across * _TILE_ROWS * _TILE_COLUMNS:
            tiles = places.view(down, across, _WARP, -1, _TILE_COLUMNS).permute(0, 3, 2, 1, 4)
            yield tiles.reshape(down * _TILE_ROWS, -1)[:tokens, :blocks]
