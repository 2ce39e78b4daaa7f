"""The inputs that an audit gives a layer, beside its real ones.

They stay within what a model can meet. Zeros, NaN and the ends of a scale's range test a library
and not a model, and the matrix has those.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.audit.casts import Pair
from quantcheck.harness.audit.products import (
    FAR_APART,
    FORMATS,
    Probed,
    Product,
    spread_over,
    unwatched,
)
from quantcheck.harness.ops.inputs import patterns
from quantcheck.harness.oracle.rounding import round_nearest
from quantcheck.harness.oracle.verdict import norm
from quantcheck.harness.spec.formats import BFLOAT16, E4M3, Format
from quantcheck.harness.spec.recipes import UNQUANTISED, WHOLE

TOKENS = 128  # of each probe: one of the longest blocks that a weight's gradient may sum over
_TELLING = 16  # tokens. Among fewer, the limit is mostly that of one result's worst case
_CHUNK = 512  # tokens of one call, where a weight is read out
_LONGEST = 2**12  # of a pattern, which then repeats
_PEAK = 8.0
_DROWNED = 16.0
_RUN = 16
_BLOCKS = (32, 64, 128, 256)
_LOST = 2.0**-21  # so far below its block's amax, a value rounds to zero in E4M3

Multiply = Callable[[Tensor], Tensor]


def probes(shape: tuple[int, int], like: Tensor) -> Iterator[tuple[str, Tensor]]:
    """The first has the real values' amax, so that it suits a static scale."""
    with unwatched():
        rows, columns = (min(size, _LONGEST) for size in shape)
        tiles = -(-shape[0] // rows), -(-shape[1] // columns)
        found = []
        for label, values in _patterns((rows, columns), FORMATS[like.dtype]).items():
            scaled = (values * _gain(label, like)).to(like)
            found.append((label, scaled.tile(tiles)[: shape[0], : shape[1]].contiguous()))
    return iter(found)


def in_several_calls(tokens: int, like: Tensor) -> list[tuple[str, Tensor]]:
    """For a layer that takes only so few tokens that one call says little.

    Each call has both extremes, so that a scale for the tensor is the same in all.
    """
    if tokens >= _TELLING or like.shape[1] < 2:
        return []
    _, x = next(probes((tokens * -(-_TELLING // tokens), like.shape[1]), like))
    with unwatched():
        x[::tokens, :2] = torch.stack(x.aminmax())
    return [("several_calls", x)]


@functools.lru_cache(maxsize=12)
def _patterns(shape: tuple[int, int], dtype: Format) -> dict[str, Tensor]:
    with unwatched():
        canvas = patterns.Canvas(*shape, UNQUANTISED, dtype, torch.Generator().manual_seed(0))
        unlike, peaked = patterns.patchwork(canvas, octaves=1.5), patterns.gaussian(canvas)
        peaked[0::2, -1], peaked[1::2, 0] = -23.0, 29.0
        octaves = canvas.uniform(shape[0], 1)
        one_hot = patterns.zeros(canvas)
        columns = spread_over(shape[1], shape[0])
        one_hot[torch.arange(shape[0]), columns[torch.arange(shape[0]) % len(columns)]] = 1
        found = {
            "unlike_blocks": unlike / unlike.abs().max(),
            "peaks": peaked / 29 * _PEAK ** (octaves - 1),
            FAR_APART: peaked / 29 * 2.0 ** (octaves * (24 if dtype.has_wide_range else 0)),
            "one_hot": one_hot * (1 + canvas.uniform(shape[0], 1)) / 2 * canvas.signs(),
        }
        return {label: values.float() for label, values in found.items()}


def above_the_bias(x: Tensor, y: Tensor, bias: Tensor) -> Tensor:
    """The real input, made louder if its product is lost in the rounding of the bias."""
    with unwatched():
        rows = y[:TOKENS].detach().cpu().double()
        product, added = norm(rows - bias), norm(bias.expand_as(rows))
        if not product * _DROWNED < added:
            return x
        gain = min(added / product if product else math.inf, _largest(x) / _PEAK / _amax(x))
        return (x.float() * max(gain, 1.0)).to(x)


def read_out(
    multiply: Multiply, like: Tensor, bias: Tensor | None, dtype: Format, tokens: int | None
) -> Probed:
    """The weight that a layer really multiplies by. A large input drowns its bias."""
    width = like.shape[1]
    one = min(
        2.0 ** (math.ceil(math.log2(_amax(like))) + 12),
        2.0**10 if FORMATS[like.dtype].has_wide_range else 2.0**7,
    )
    outputs = []
    for start in range(0, width, tokens or _CHUNK):
        count = min(tokens or _CHUNK, width - start)
        rows = torch.arange(tokens or -(-count // TOKENS) * TOKENS)
        x = like.new_zeros(len(rows), width)
        x[rows, start + rows % count] = one
        outputs.append(multiply(x)[:count])
    return Probed(torch.cat(outputs).t(), bias, one, dtype)


def block_length(multiply: Multiply, product: Product, pair: Pair) -> tuple[int, int] | None:
    """How many values along the sum share a scale in the first operand, and how many should.

    Power-of-two scales give the same values in blocks of any length, until a coarser one makes
    faint values underflow. So each row gets two large values whose products cancel in one column,
    and a faint run further on. That column then shows whether the run has survived.
    """
    a, like = pair.a, product.a.matrix
    starts = [start for start in _BLOCKS if start + _RUN <= like.shape[1]]
    is_blind = a.rule.power_of_two and a.format is E4M3 and a.block[0] == 1
    if not (starts and is_blind) or a.hadamard or len(like) < len(starts):
        return None
    with unwatched():
        values = next(product.operands(pair)[1].legal()).values[: len(like)]
        b = round_nearest(values, replace(BFLOAT16, mantissa_bits=E4M3.mantissa_bits))
        # Beyond the roundings of a weight that was read out, the first operand cannot cancel them.
        if norm(b - values) > norm(values) * 2.0**-7:
            return None
        rows, large = torch.arange(len(b)), 2.0 ** (40 if like.dtype != torch.float16 else 14)
        lengths = torch.tensor(starts)[rows % len(starts)]
        run = (torch.arange(like.shape[1]) - lengths[:, None]) // _RUN == 0
        faint = large * _LOST * b.sign() * run
        x = torch.full(like.shape, large, dtype=torch.float64)
        x[rows] = faint
        unit = large / 2.0 ** b[:, :2].abs().amax(dim=1).log2().floor().nan_to_num(0.0, 0.0, 0.0)
        x[rows, 0], x[rows, 1] = b[:, 1] * unit, -b[:, 0] * unit
    result = multiply(x.to(like))
    with unwatched():
        got = result.cpu().double()[rows, product.b.rows[rows]]
        got -= 0 if product.bias is None else product.bias[product.b.rows[rows]]
        shares = got / (faint * b).sum(dim=1)
        survives = (
            ((shares - 1).abs() < 1 / 2)
            .double()
            .masked_fill(unit.isinf() | ~b[:, :2].any(dim=1), torch.nan)
        )
        kept = (start for start in starts if survives[lengths == start].nanmean() > 1 / 2)
        return next(kept, WHOLE), a.block[1] if a.block[1] in starts else WHOLE


def _amax(values: Tensor) -> float:
    return float(values.abs().nan_to_num(0.0, 0.0).max()) or 1.0


def _gain(label: str, like: Tensor) -> float:
    """The peaks go beyond a static scale."""
    amax = _amax(like)
    return max(min(_PEAK * amax, _largest(like)), amax) if label == "peaks" else min(amax, 2.0**100)


def _largest(like: Tensor) -> float:
    """Some libraries put a ceiling of 1,200 on amax, and some round a sum of codes to float16."""
    return 2.0**10 if FORMATS[like.dtype].has_wide_range else 2.0**4
