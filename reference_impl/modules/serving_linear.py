"""A linear layer for inference, whose weight is quantised once or comes from a checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from quantcheck.reference_impl.gemm import gemm
from quantcheck.reference_impl.kernels.gemm import twin
from quantcheck.reference_impl.kernels.operands import has_known_layout
from quantcheck.reference_impl.kernels.quantize import quantize
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer
from quantcheck.reference_impl.quantizers.blocks import WHOLE
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.quantizers.mx import MXQuantizer
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer
from quantcheck.reference_impl.quantizers.serving import IntegerQuantizer, MXFP4Quantizer
from quantcheck.reference_impl.values import from_key

_META = torch.device("meta")


class Scheme(NamedTuple):
    input: Quantizer | None
    weight: Quantizer


_ROWS = Float8Quantizer(block=(1, WHOLE))
SCHEMES = MappingProxyType(
    {
        "w8a8_fp8": Scheme(_ROWS, _ROWS),
        "w8a8_fp8_block": Scheme(*(Float8Quantizer(block=(rows, 128)) for rows in (1, 128))),
        "w8a8_int8": Scheme(IntegerQuantizer(), IntegerQuantizer()),
        "w8a8_mxfp8_square": Scheme(MXQuantizer(), MXQuantizer(block=(32, 32))),
        "w4a4_mxfp4": Scheme(MXFP4Quantizer(), MXFP4Quantizer()),
        "w8a16_fp8": Scheme(None, _ROWS),
        "w4a16_int4": Scheme(None, IntegerQuantizer(bits=4, block=(1, 128))),
        "w4a16_mxfp4": Scheme(None, MXFP4Quantizer()),
        "w4a16_nvfp4": Scheme(None, NVFP4Quantizer()),
    }
)


class ServingLinear(nn.Module):
    """`parts` are the layers that it merges, each as its codes, its scales and any tensor scale.

    With `fnuz`, FP8 is in AMD's format of that name. There is no backward pass.
    """

    def __init__(
        self,
        recipe: str,
        parts: Sequence[Sequence[Tensor | None]],
        bias: Tensor | None = None,
        *,
        fnuz: bool = False,
    ) -> None:
        super().__init__()
        self.scheme = _scheme(recipe, fnuz)
        given = [[tensor for tensor in part if tensor is not None] for part in parts]
        matrices = _joined([self.scheme.weight.assemble(iter(part)) for part in given])
        self.parts = nn.ModuleList(map(_Part, matrices))
        self.register_buffer("bias", None if bias is None else bias.detach().clone())

    @classmethod
    def from_weight(
        cls, recipe: str, weight: Tensor, bias: Tensor | None = None, *, fnuz: bool = False
    ) -> Self:
        (matrix,) = quantize(_scheme(recipe, fnuz).weight, weight.detach())
        return cls(recipe, [matrix.tensors()], bias, fnuz=fnuz)

    def forward(self, x: Tensor) -> Tensor:
        rows, key = x.reshape(-1, x.shape[-1]), self.scheme.input and self.scheme.input.key
        outputs, start = [], 0
        for part in self.parts:
            assert isinstance(part, _Part)
            stored = list(part.buffers())
            bias = self.bias
            if isinstance(bias, Tensor):
                bias, start = bias[start : start + len(stored[0])], start + len(stored[0])
            outputs.append(_linear(rows.detach(), key, stored, part.key, bias))
        y = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return y.view(*x.shape[:-1], y.shape[-1])


class _Part(nn.Module):
    """Its tensors are held as bytes, which `to(dtype)` leaves alone."""

    def __init__(self, matrix: QuantizedMatrix) -> None:
        super().__init__()
        self.key = matrix.quantizer.key
        for name, tensor in zip(("data", "scales", "tensor_scale"), matrix.tensors(), strict=False):
            self.register_buffer(name, torch.atleast_1d(tensor).contiguous().view(torch.uint8))


def _scheme(recipe: str, fnuz: bool) -> Scheme:
    if recipe not in SCHEMES:
        raise ValueError(f"ServingLinear has no recipe {recipe!r}: choose from {list(SCHEMES)}")

    def localised(quantizer: Quantizer) -> Quantizer:
        if fnuz and isinstance(quantizer, Float8Quantizer):
            return replace(quantizer, format="e4m3fnuz")
        return quantizer

    first, weight = SCHEMES[recipe]
    return Scheme(first and localised(first), localised(weight))


def _joined(parts: list[QuantizedMatrix]) -> list[QuantizedMatrix]:
    """Into one, unless each has a scale for its whole tensor."""
    quantizer, height = parts[0].quantizer, parts[0].quantizer.block[0]
    if parts[0].tensor_scale is not None:
        return parts
    if any(len(part.data) % height for part in parts[:-1]):
        raise ValueError(f"each merged layer but the last needs a multiple of {height} rows")
    data, scales = (
        torch.cat([tensor.view(torch.uint8) for tensor in each]).view(each[0].dtype)
        for each in zip(*(part.tensors() for part in parts), strict=True)
    )
    if isinstance(quantizer, MXQuantizer):  # the hardware takes a scale for each row
        rows = scales.view(torch.uint8).repeat_interleave(height, dim=0)[: len(data)]
        quantizer, scales = replace(quantizer, block=(1, 32)), rows.view(scales.dtype)
    return [QuantizedMatrix(quantizer, data, scales)]


@torch.library.custom_op("quantcheck::serving_linear", mutates_args=())
def _linear(
    x: Tensor, input_key: str | None, stored: Sequence[Tensor], weight_key: str, bias: Tensor | None
) -> Tensor:
    quantizer = from_key(weight_key)
    kinds = quantizer.empty(0, 0, _META).tensors()
    weight = quantizer.assemble(t.view(kind.dtype) for t, kind in zip(stored, kinds, strict=True))
    if input_key is None:
        return twin(x, weight, x.dtype, bias)
    (first,) = quantize(from_key(input_key), x)
    if has_known_layout(quantizer):
        return gemm(first, weight, x.dtype, bias=bias)
    return twin(first, weight, x.dtype, bias)


@_linear.register_fake
def _fake(x: Tensor, input_key: str | None, stored: Sequence[Tensor], *unused: object) -> Tensor:
    return x.new_empty(x.shape[0], stored[0].shape[0])
