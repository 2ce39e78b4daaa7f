"""As libraries for inference work: integers, their own conventions, and weights that are fixed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case, Quantized, Scaled, declare_recipe
from quantcheck.suites.mutants.plain import linears, schemes
from quantcheck.suites.mutants.plain.linears import E4M3, Builder, float32_matmul, to_fp8

_ROW = {"format": "e4m3", "scale": "amax", "block": "row"}
_FLOORED = _ROW | {"amax_floor": 1e-4}
_NARROW = _ROW | {"scale_dtype": "input"}
_INT8 = _ROW | {"format": "int8"}
_INT4 = {"format": "int4", "scale": "amax", "block": (1, 64)}
_SHIFTED = _INT4 | {"zero_point": True}
_EVEN = {"format": "e2m1", "scale": "mx_even", "block": (1, 32)}

ROWS = declare_recipe("fp8_rows", input=_ROW, weight=_ROW)
FLOORED = declare_recipe("fp8_floored", input=_FLOORED, weight=_FLOORED)
NARROW = declare_recipe("fp8_narrow_scales", input=_NARROW, weight=_NARROW)
INT8 = declare_recipe("int8_rows", input=_INT8, weight=_INT8)
INT4 = declare_recipe("int4_groups", input="unquantised", weight=_INT4)
SHIFTED = declare_recipe("int4_zero_points", input="unquantised", weight=_SHIFTED)
MX_EVEN = declare_recipe("mxfp4_even", input=_EVEN, weight=_EVEN)


def rows(floor: float = 0.0, *, narrow: bool = False) -> Builder:
    """For `quantize`, as bytes. If `narrow`, all its arithmetic is in the input's dtype."""

    def call(x: Tensor) -> Quantized:
        x = x if narrow else x.float()
        decode = x.abs().amax(dim=1, keepdim=True).clamp(min=floor) / 448
        return Quantized(to_fp8(x / torch.where(decode == 0, 1.0, decode), E4M3), decode)

    return lambda case: call


def integer_rows(rounding: Callable[[Tensor], Tensor] = torch.round) -> Builder:
    """For `linear`, with both operands in INT8."""

    def quantize(matrix: Tensor, operand: str) -> linears.Coded:
        decode = schemes.fitting(matrix.float().abs().amax(dim=1, keepdim=True), 127)
        codes = rounding(matrix.float() / decode).clamp(-127, 127)
        return codes * decode, matrix.new_ones((), dtype=torch.float32)

    return linears.fused(quantize)


def rounded_exponent(amax: Tensor, top: float) -> Tensor:
    rounded = (amax.view(torch.int32) + (1 << 21)).view(torch.float32)
    return torch.where(amax.isfinite(), schemes.floor_rule(rounded, top), torch.nan)


def grouped_weights(group: int | None = None, *, shifts: bool = True) -> Builder:
    """For `gemm`, with integer weights. `group` overrules the recipe's."""

    def build(case: Case) -> Callable[..., Tensor]:
        def call(a: Scaled, b: Any, bias: Tensor) -> Tensor:
            groups = torch.arange(b.data.shape[1], device=case.device)
            groups //= group or case.recipe.weight.block[1]
            codes = b.data.float()
            if case.recipe.weight.zero_point and shifts:
                codes = codes - b.zero_points[:, groups]
            return (float32_matmul(a.data, codes * b.scales[:, groups]) + bias).to(case.dtype)

        return call

    return build


def requantised(parts: Sequence[Scaled]) -> Tensor:
    """Under the largest of their scales."""
    decode = torch.stack([part.scales for part in parts if part.scales is not None]).max()
    return to_fp8(with_own_scales(parts) / decode, E4M3).float() * decode


def with_own_scales(parts: Sequence[Any]) -> Tensor:
    return torch.cat([part.data.float() * part.scales for part in parts])


def loading(merge: Callable[[Sequence[Any]], Tensor] = with_own_scales) -> Builder:
    """For `linear` in per-tensor FP8, from a checkpoint."""

    def build(case: Case) -> Callable[[Tensor], Tensor]:
        weight, bias = merge(case.checkpoint["weight"]), case.params["bias"].detach().clone()

        def call(x: Tensor) -> Tensor:
            codes, decode = linears.per_tensor(x, "x")
            return (float32_matmul(codes, weight) * decode + bias).to(x.dtype)

        return call

    return build


@dataclass(frozen=True)
class AxisScaled:
    """A quantised matrix with one scale along `axis`."""

    data: Tensor
    decode: Tensor
    axis: int

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def t(self) -> "AxisScaled":
        return replace(self, data=self.data.t(), decode=self.decode.t(), axis=-1 - self.axis)

    def reshape(self, *shape: int) -> "AxisScaled":
        data = self.data.reshape(shape)
        grid = [-1, 1] if self.axis else [1, -1]
        decode = self.decode.reshape(*data.shape[:-2], *grid)
        return replace(self, data=data, decode=decode)

    def __getitem__(self, index: Any) -> "AxisScaled":
        decode = self.decode.expand(self.shape)[index].narrow(self.axis, 0, 1)
        return replace(self, data=self.data[index], decode=decode)


def viewing(kind: type[AxisScaled] = AxisScaled) -> Builder:
    def build(case: Case) -> Callable[[Tensor], Any]:
        def call(x: Tensor) -> list[Tensor]:
            codes, decode = linears.per_row(x, "x")
            whole = kind(codes.float(), decode, -1)
            viewed = (view(whole) for view in case.options["views"])
            return [each.data * each.decode for each in (whole, *viewed)]

        return call

    return build
