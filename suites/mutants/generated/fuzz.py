"""Random calls for the search for a witness. They take nothing from the harness's families.

An op only arranges their values: as a cache's pages, say, or as codes with their scales.
"""

import itertools
import math
import random
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.ops.dimensions import Dimension
from quantcheck.harness.ops.inputs.families import Family, Fill
from quantcheck.harness.ops.inputs.layouts import Layout
from quantcheck.harness.ops.inputs.patterns import Canvas
from quantcheck.harness.ops.samples import Inputs

_CALLS = 4  # of one run
_SHAPES = ("normal", "uniform", "cubed", "positive", "negative", "coarse")
_CENTRES = {"input": 0.0, "weight": -4.0, "grad_output": -6.0, "norm_weight": 0.0}  # in octaves


@dataclass(frozen=True)
class _Values:
    shape: str = "normal"
    tile: tuple[int, int] = (1, 1)  # whose values share a gain, and are zero together
    octaves: float = 0.0  # of those gains
    zeros: float = 0.0  # the share of such tiles
    outlier: float = 0.0
    dither: int = 0  # others have the same values, which round to 16 bits in other ways

    def __call__(self, canvas: Canvas) -> Tensor:
        def uniform(*size: int, rng: torch.Generator = canvas.rng) -> Tensor:
            return torch.rand(size or values.shape, generator=rng, dtype=torch.float64)

        def tiled() -> Tensor:
            rows, columns = (
                torch.arange(n) // t for n, t in zip(values.shape, self.tile, strict=True)
            )
            return uniform(int(rows[-1]) + 1, int(columns[-1]) + 1)[rows][:, columns]

        values = torch.randn(canvas.rows, canvas.columns, generator=canvas.rng).double()
        values = {
            "normal": values,
            "uniform": 2 * uniform() - 1,
            "cubed": values**3,
            "positive": values.abs(),
            "negative": -values.abs(),
            # Few bits, and an amax that gives most formats an exact scale.
            "coarse": (values * 32).round().clamp(-56, 56) / 32,
        }[self.shape]
        values = values * 2 ** (self.octaves * (tiled() - 1)) * (tiled() >= self.zeros)
        values.view(-1)[int(uniform(1) * values.numel())] += self.outlier
        if self.dither:
            values *= 1 + (uniform(rng=torch.Generator().manual_seed(self.dither)) - 0.5) / 2**7
        return values


def runs(
    config: CellConfig, count: int, *, wide: bool, ragged: bool, dither: int = 0
) -> list[list[Inputs]]:
    """Each is for one instance, and has sizes of its own. The very first call is plain.

    The values of an op that is not `wide` keep to the magnitudes of a model.
    """
    found = []
    for run in range(count):
        rng = random.Random(f"{config.cell.op}/{config.cell.recipe}/{run}")
        features = [_length(config, rng, ragged) for _ in _resizable(config) if run]
        found.append(
            [
                _call(
                    config,
                    rng,
                    run * _CALLS + index,
                    _family(config, rng, run * _CALLS + index, wide, dither),
                    features,
                    ragged,
                )
                for index in range(_CALLS)
            ]
        )
    return found


def _resizable(config: CellConfig) -> list[Dimension]:
    """Those after the tokens, as far as they follow the recipe's blocks."""
    variant = config.setting.variant
    is_free = any(each.resize for each in config.op.layouts) and not variant.keeps_its_sizes
    return list(itertools.takewhile(lambda each: each.usual, config.op.dims[1:])) * is_free


def _length(config: CellConfig, rng: random.Random, ragged: bool) -> int:
    rest = rng.randrange(4) * config.setting.recipe.alignment * ragged
    return config.setting.length(rng.choice((1, 1, 1, 2, 2, 3, 5))) + rest


def _call(
    config: CellConfig,
    rng: random.Random,
    index: int,
    family: Family,
    features: list[int],
    ragged: bool,
) -> Inputs:
    tokens, usual = _length(config, rng, ragged and bool(features)), config.inputs
    inputs = replace(
        usual, family=family, evaluate=usual.evaluate or (index % 7 == 2 and not config.op.model)
    )
    if config.mode.compiled or config.setting.variant.one_block:
        return inputs
    if not features:
        return replace(inputs, tokens=tokens)
    sizes = tokens, *features
    name = f"{family.name}, {'x'.join(map(str, sizes))}"
    return replace(inputs, layout=Layout(name, resize=lambda *_: sizes))


def _family(config: CellConfig, rng: random.Random, index: int, wide: bool, dither: int) -> Family:
    # A NaN may spoil a history, so it comes last.
    poisoned = rng.choice(("input", "grad_output", None)) if index % _CALLS == _CALLS - 1 else None
    casts, fills = config.setting.recipe.casts.values(), dict[str, Any]()
    if config.op.recipes or not all(cast.propagates_nan for cast in casts):
        poisoned = None
    for role, centre in _CENTRES.items():
        values = _drawn(rng) if index and rng.random() < 0.7 else _Values()
        values = replace(values, outlier=math.nan) if role == poisoned else values
        reach = rng.choice((2, 6, 26 if wide else 10)) * bool(index)
        octaves = centre + rng.choice((-1, 1 if wide else 1 / 3)) * rng.uniform(reach / 2, reach)
        gain = 2.0 ** (round(octaves) if values.shape == "coarse" else octaves)
        # A weight may come quantised, and its codes have no other legal form.
        fills[role] = Fill(replace(values, dither=dither * (role != "weight")), gain)
    experts = rng.choice(((None,), (None,), (1, None), (0, None, 3))) if index else (None,)
    return Family(
        f"trial {index}", **fills, bias=rng.random() < 0.5, experts=experts, nonfinite=poisoned
    )


def _drawn(rng: random.Random) -> _Values:
    if (shape := rng.choice(_SHAPES)) == "coarse":
        return _Values(shape)
    return _Values(
        shape,
        (rng.choice((1, 8, 48, 2**20)), rng.choice((1, 24, 96, 2**20))),
        rng.choice((0, 4, 12, 24)),
        rng.choice((0, 0, 0, 0.3, 0.3, 1)),
        rng.choice((0, 0, -1, 1)) * 2 ** rng.uniform(2, 9),
    )
