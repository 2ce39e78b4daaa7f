"""Random calls for the search for a witness. They take nothing from the harness's families.

An op only arranges their values: as a cache's pages, say, or as codes with their scales.
"""

import random
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.ops.inputs.families import Family, Fill
from quantcheck.harness.ops.inputs.patterns import Canvas
from quantcheck.harness.ops.samples import Inputs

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
        if self.shape == "coarse":  # few bits, and an amax that gives most formats an exact scale
            return (values * 32).round().clamp(-56, 56) / 32
        values = {
            "normal": values,
            "uniform": 2 * uniform() - 1,
            "cubed": values**3,
            "positive": values.abs(),
            "negative": -values.abs(),
        }[self.shape]
        values = values * 2 ** (self.octaves * (tiled() - 1)) * (tiled() >= self.zeros)
        values.view(-1)[int(uniform(1) * values.numel())] += self.outlier
        if self.dither:
            values *= 1 + (uniform(rng=torch.Generator().manual_seed(self.dither)) - 0.5) / 2**7
        return values


def calls(config: CellConfig, count: int, *, wide: bool, dither: int = 0) -> list[Inputs]:
    """The first is plain. Those of an op that is not `wide` keep to the magnitudes of a model."""
    found = []
    for index in range(count):
        rng, fills = random.Random(f"{config.cell.op}/{index}"), dict[str, Fill]()
        for role, centre in _CENTRES.items():
            values = _drawn(rng) if index and rng.random() < 0.7 else _Values()
            reach = rng.choice((2, 6, 24 if wide else 10)) * bool(index)
            octaves = centre + rng.uniform(-reach, reach if wide else reach / 3)
            gain = 2.0 ** (round(octaves) if values.shape == "coarse" else octaves)
            # A weight may come quantised, and its codes have no other legal form.
            fills[role] = Fill(replace(values, dither=dither * (role != "weight")), gain)
        experts = rng.choice(((None,), (None,), (1, None), (0, None, 3))) if index else (None,)
        family = Family(f"trial {index}", **fills, bias=rng.random() < 0.7, experts=experts)  # type: ignore[arg-type]
        tokens = config.setting.length(rng.choice((1, 1, 2, 2, 4, 7)))
        is_fixed = config.mode.compiled or config.setting.variant.one_block
        evaluate = config.inputs.evaluate or (index % 5 == 4 and not config.op.model)
        own = {"family": family, "tokens": None if is_fixed else tokens, "evaluate": evaluate}
        found.append(replace(config.inputs, **own))  # type: ignore[arg-type]
    return found


def _drawn(rng: random.Random) -> _Values:
    return _Values(
        rng.choice(_SHAPES),
        (rng.choice((1, 8, 48, 2**20)), rng.choice((1, 24, 96, 2**20))),
        rng.choice((0, 4, 12, 24)),
        rng.choice((0, 0, 0.3)),
        rng.choice((0, 0, -1, 1)) * 2 ** rng.uniform(2, 9),
    )
