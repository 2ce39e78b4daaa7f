"""Operands that reach a subject already quantised: their bytes, and what those decode to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.oracle.operand import Operand, Quantization
from quantcheck.harness.oracle.rounding import decode, round_nearest, single
from quantcheck.harness.oracle.scales import Freedoms
from quantcheck.harness.spec.formats import FLOAT16, FLOAT32, Format
from quantcheck.harness.spec.recipes import Cast, ScaleRule
from quantcheck.harness.spec.subject import Scaled, Shifted, Stored


def store(matrix: Tensor, cast: Cast) -> Stored:
    """Quantise as the recipe is written. NVFP4 repeats a square block's scale for each row."""
    operand, rule = Operand(matrix, replace(cast, propagates_nan=False)), cast.rule
    in_its_scale = cast.keeps_nan and not cast.format.has_nan
    made = operand.quantize(Freedoms(nonfinite="poisons" if in_its_scale else "ignored"))
    if made.shift is not None:
        data, scales = made.codes + made.shift, encode(made.scales, cast.scale_format)
        points = made.shift[:: operand.block[0], :: operand.block[1]]
        return Shifted(encode(data, cast.format), scales, encode(points, cast.format))
    data = encode(made.codes, cast.format)
    if cast.rule is ScaleRule.NONE:
        return Scaled(data)
    if not rule.two_level:
        return Scaled(data, encode(made.scales, cast.scale_format))
    scales = made.scales.repeat_interleave(cast.block[0], dim=0)[: len(matrix)]
    tensor_scale = (made.decode / operand.spread(made.scales)).nan_to_num(0.0).max()
    return Scaled(data, encode(scales, rule.stored_as), tensor_scale.float())


def encode(values: Tensor, fmt: Format) -> Tensor:
    """Values on the format's grid, in its dtype. FP4 and FP6 come as bytes, and FP4 is packed."""
    if fmt.is_integer or fmt.bits >= 8:
        return values.float().to(getattr(torch, fmt.torch_name)).contiguous()
    magnitudes = decode(torch.arange(sign := 1 << fmt.bits - 1), fmt)
    codes = torch.bucketize(values.abs().contiguous(), magnitudes) + sign * values.signbit()
    return (codes if fmt.packed == 1 else codes[:, 0::2] | (codes[:, 1::2] << 4)).byte()


def read(stored: Tensor, fmt: Format) -> Tensor:
    """The inverse of `encode`, by the oracle's own tables."""
    if not fmt.is_narrow:
        return stored.double()
    raw = stored.view(torch.uint8)
    if fmt.packed > 1:
        raw = torch.stack([raw & 0xF, raw >> 4], dim=-1).flatten(-2)
    return decode(raw, fmt)


class GivenOperand(Operand):
    """It has one legal form. With nothing unquantised to compare, a verdict's unit is the
    rounding of the output.
    """

    def __init__(self, stored: Stored, cast: Cast) -> None:
        codes = read(stored.data, cast.format)
        super().__init__(codes, cast)
        self.stored = stored
        scales = codes.new_ones(1, 1)
        if stored.scales is not None:
            scales = read(stored.scales, cast.scale_format)
        shift = self.spread(stored.zero_points.double()) if isinstance(stored, Shifted) else None
        codes = codes if shift is None else codes - shift
        if isinstance(stored, Shifted) or stored.tensor_scale is None:
            factors = self.spread(scales)
        else:
            factors = scales.repeat_interleave(cast.block[1], dim=1) * stored.tensor_scale.double()
        self._only = Quantization(cast, Freedoms(), codes, factors, scales, shift)
        self.unquantised = self._only.values

    def distinct(self) -> Iterator[Quantization]:
        self.is_used = True
        yield self._only

    def with_other_ties(self, quantization: Quantization) -> list[Tensor]:
        return [quantization.values]


class MergedOperand(Operand):
    """Layers that a checkpoint holds apart, and that a loader has joined along their rows.

    It may keep each part's scales, or decode the parts and quantise them again as one.
    """

    def __init__(self, parts: Sequence[Tensor], cast: Cast, dtype: Format) -> None:
        super().__init__(torch.cat(list(parts)), cast)
        given = [next(GivenOperand(store(part, cast), cast).distinct()) for part in parts]
        codes, factors = torch.cat([q.scaled for q in given]), torch.cat([q.decode for q in given])
        shifts = [q.shift for q in given if q.shift is not None]
        shift = torch.cat(shifts) if shifts else None
        self._kept = Quantization(cast, Freedoms(), codes, factors, factors, shift)
        # vLLM decodes to float16, whatever the activations' dtype.
        held = dict.fromkeys((FLOAT32, dtype, FLOAT16))
        decoded = (round_nearest(single(self._kept.values), fmt) for fmt in held)
        finite = self._kept.values.isfinite()
        self._again = [Operand(each, cast) for each in decoded if each[finite].isfinite().all()]
        self._sources: dict[int, Operand] = {}

    def distinct(self) -> Iterator[Quantization]:
        yield self._kept
        for operand in self._again:
            for each in operand.distinct():
                self._sources[id(each)] = operand
                yield each

    def with_other_ties(self, quantization: Quantization) -> list[Tensor]:
        source = self._sources.get(id(quantization))
        return source.with_other_ties(quantization) if source else [quantization.values]


class RepeatedOperand(Operand):
    """One whose columns each stand for several equal ones, which changes no scale."""

    def __init__(self, operand: Operand, repeats: Tensor) -> None:
        super().__init__(operand.unquantised * repeats, operand.cast)
        self._operand, self.repeats = operand, repeats

    def quantize(self, freedoms: Freedoms) -> Quantization:
        once = self._operand.quantize(freedoms)
        return replace(once, decode=once.decode * self.repeats)
