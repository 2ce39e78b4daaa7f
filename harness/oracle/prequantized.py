"""Operands that reach a subject already quantised: their bytes, and what those decode to."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.oracle.operand import Operand, Quantization
from quantcheck.harness.oracle.rounding import decode, round_nearest, single
from quantcheck.harness.oracle.scales import Freedoms
from quantcheck.harness.oracle.verdict import Encoded, MalformedError, Result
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


def as_bytes(tensor: Tensor, fmt: Format, field: str) -> Tensor:
    if tensor.dtype not in (torch.uint8, getattr(torch, fmt.torch_name)) or not fmt.is_narrow:
        raise MalformedError(
            f"Quantized.{field}: expected torch.{fmt.torch_name} or its bytes, saw {tensor.dtype}"
        )
    return tensor.view(torch.uint8)


def dequantised(result: Result, cast: Cast, shape: torch.Size) -> Result:
    """Of a subject's codes and scales. Anything else that it returned stays as it is."""
    if isinstance(result, Tensor) and result.itemsize == 1:
        raise MalformedError(f"expected Quantized(data, scales), saw {result.dtype} without scales")
    if not isinstance(result, Encoded):
        return result
    given, rows, columns = result._asdict(), shape[:-1].numel(), shape[-1]
    if cast.rule.two_level and cast.static_scale and given.get("tensor_scale") is None:
        given["tensor_scale"] = torch.tensor(cast.static_scale)
    height, width = 1 if cast.rule.two_level else cast.block[0] or rows, cast.block[1] or columns
    grid = -(-rows // height), -(-columns // width)
    shapes = {"data": (rows, columns // cast.format.packed), "scales": grid}
    shapes |= {"zero_points": grid} if cast.zero_point else {}
    shapes |= {"tensor_scale": (1, 1)} if cast.rule.two_level else {}
    kind = Shifted if cast.zero_point else Scaled
    for field, (m, n) in shapes.items():
        if not isinstance(tensor := given.get(field), Tensor):
            raise MalformedError(f"expected {kind.__name__}({', '.join(shapes)}), saw no {field}")
        if tensor.numel() != m * n or (field == "data" and tensor.shape[-1:] != (n,)):
            raise MalformedError(
                f"Quantized.{field}: expected shape {(m, n)}, saw {tuple(tensor.shape)}"
            )
        fmt = {"data": cast.format, "scales": cast.rule.stored_as}.get(field, FLOAT32)
        given[field] = (tensor if fmt is FLOAT32 else as_bytes(tensor, fmt, field)).reshape(m, n)
    return GivenOperand(kind(*map(given.__getitem__, shapes)), cast).unquantised.reshape(shape)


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

    def repeated(self, repeats: Tensor) -> "GivenOperand":
        """As a `RepeatedOperand`, which would round it anew."""
        twin = GivenOperand(self.stored, self.cast)
        twin._only = replace(self._only, decode=self._only.decode * repeats)
        twin.unquantised, twin.repeats = twin._only.values, repeats
        return twin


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


def repeated_by(operand: Operand, repeats: Tensor) -> Operand:
    if isinstance(operand, GivenOperand):
        return operand.repeated(repeats)
    return RepeatedOperand(operand, repeats)
