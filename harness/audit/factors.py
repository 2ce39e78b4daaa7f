"""The factors that AWQ and SmoothQuant move between a model's tensors, before they quantise it.

Each leaves a norm's weight, or a layer's row, and enters a column of the layers that follow.
"""

import re
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.calibration import ROUNDED, unclipped
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.recipes import Cast

_HEADS = (16, 32, 64, 96, 128, 256)  # features of one head, which several queries may share
_INDEX = re.compile(r"(?<![^.\[])\d+(?=[.\]])")
_BEYOND_NOISE = 2.0
_SMALLEST = 2.0**-40


class Unexplained(IntEnum):
    """The lines of a weight with factors beyond its noise, of which nothing is known."""

    NONE = 0
    ROWS = 1
    COLUMNS = 2  # and perhaps the rows too


class Moved(NamedTuple):
    """What is known of one weight's factors."""

    has_known_columns: bool = False  # or else fitted factors explain the weight better
    giver: str = ""  # the layer out of whose rows those were moved
    unexplained: Unexplained = Unexplained.NONE
    # Whether the weight looks calibrated with the known factors alone, and with fitted ones too.
    fits: bool = True
    fits_if_fitted: bool = False


class Fit(NamedTuple):
    moved: Moved
    columns: Tensor  # the likest known factors
    fitted: Tensor  # the original, with factors that were fitted to the weight


class Factors:
    """It keeps the layers' factors for one block at a time."""

    def __init__(self, of_norms: Iterable[Tensor] = ()) -> None:
        self._of_norms, self._of_layers = list(of_norms), dict[str, Tensor]()
        self._by_place = dict[tuple[str, ...], dict[str, Tensor]]()

    def beside(self, layer: str) -> "Factors":
        """Those that may have moved into it."""
        near, layers = Factors(self._of_norms), self._by_place.get(indices_in(layer), {})
        near._of_layers = {name: each for name, each in layers.items() if name != layer}
        return near

    def __len__(self) -> int:
        return len(self._of_norms)

    def fit(self, values: Tensor, original: Tensor, cast: Cast | None) -> Fit:
        """For a run of rows."""
        rows, columns = _fitted(values, original)
        inside = unclipped(values, original * rows * columns, cast) if cast else values.any(dim=0)
        kept, source = values * inside, original * inside
        rows, columns = _fitted(kept, source)
        noise = norm(kept - source * rows * columns) ** 2 + (ROUNDED * norm(kept)) ** 2 / 3
        giver, known = self._likest(columns, (source * columns).square().sum(dim=0))
        scaled = source * known
        gains = (kept * scaled).sum() / scaled.square().sum(), _by_least_squares(kept, scaled)
        plain, by_rows = (norm(kept - scaled * each) ** 2 / (noise or 1.0) for each in gains)
        lines = Unexplained.ROWS if plain > _BEYOND_NOISE * by_rows else Unexplained.NONE
        lines = Unexplained.COLUMNS if by_rows > _BEYOND_NOISE else lines
        stands = by_rows <= 1 + 4 * sum(values.shape) / values.numel()  # as chance would have it
        scaled = original * (known if stands else columns)
        return Fit(Moved(stands, giver, lines), known, scaled * _of_rows(values, scaled, cast))

    def learn(self, layer: str, runs: Iterable[tuple[Tensor, Tensor]], cast: Cast | None) -> None:
        """From all rows of a weight, and of the original with its columns' factors."""
        place = indices_in(layer)
        if next(iter(self._by_place), place)[:1] != place[:1]:
            self._by_place.clear()
        if layer not in (layers := self._by_place.setdefault(place, {})):
            layers[layer] = 1 / torch.cat([_of_rows(*run, cast) for run in runs])[:, 0]

    def _likest(self, columns: Tensor, weights: Tensor) -> tuple[str, Tensor]:
        """A norm is known by its pattern. A layer's factors may be too even to show one."""

        def distance(known: Tensor, *, centred: bool) -> float:
            logs = (columns / known).log()
            mean = (weights * logs).sum() / weights.sum() * centred
            return float((weights * (logs - mean) ** 2).sum().nan_to_num(torch.inf))

        norms = (each for each in self._of_norms if each.shape == columns.shape)
        best = min((torch.ones_like(columns), *norms), key=lambda f: distance(f, centred=True))
        layers = self._of_layers.items()
        given = ((name, form) for name, each in layers for form in _forms(each, len(columns)))
        return min((("", best), *given), key=lambda each: distance(each[1], centred=False))


def indices_in(layer: str) -> tuple[str, ...]:
    """Of its block, and of its expert."""
    return tuple(_INDEX.findall(layer))


def without_indices(layer: str) -> str:
    """The same in each block, and for each expert."""
    return _INDEX.sub("", layer)


def _forms(factors: Tensor, count: int) -> Iterator[Tensor]:
    """Of a layer's rows, as so many columns may take them."""
    if len(factors) >= count:  # which may be one of several layers that share a weight
        yield from (factors[:count], factors[-count:])
    elif count % len(factors) == 0:
        heads = (factors.view(-1, 1, size) for size in _HEADS if len(factors) % size == 0)
        yield from (each.repeat(1, count // len(factors), 1).flatten() for each in heads)


def _by_least_squares(values: Tensor, original: Tensor) -> Tensor:
    along, size = ((each * original).sum(dim=1, keepdim=True) for each in (values, original))
    return (along / size).nan_to_num(1.0, 1.0, 1.0).clamp(min=_SMALLEST)


def _of_rows(values: Tensor, original: Tensor, cast: Cast | None) -> Tensor:
    """What a method has clipped would make them too small."""
    rough = _by_least_squares(values, original)
    inside = unclipped(values, original * rough, cast) if cast else 1.0
    return _by_least_squares(values, original * inside)


def _fitted(values: Tensor, original: Tensor) -> tuple[Tensor, Tensor]:
    """A factor for each row, and one for each column."""
    rows, columns = values.new_ones(len(values), 1), values.new_ones(values.shape[1])
    for _ in range(3):
        columns = _by_least_squares(values.t(), (original * rows).t())[:, 0]
        rows = _by_least_squares(values, original * columns)
    return rows, columns
