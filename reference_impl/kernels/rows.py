"""What a server does to rows of activations: a norm or an activation, and then a quantiser.

Each is an op of its own, and a fused op does two in one launch. It rounds in between, so fusing
changes no bit. Norms, activations and quantisers are given by their keys. A `scale` is a static
decode factor for the whole tensor, which takes the place of a measured one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.reference_impl.activations import ActivationFunction
from quantcheck.reference_impl.formats import FP8_FORMATS
from quantcheck.reference_impl.kernels.operands import has_known_layout
from quantcheck.reference_impl.kernels.quantize import quantize
from quantcheck.reference_impl.kernels.static import static_fp8, static_nvfp4
from quantcheck.reference_impl.kernels.tuning import Tuning, tuning_for
from quantcheck.reference_impl.normalization import Norm
from quantcheck.reference_impl.quantizers.base import Quantizer, Scaling
from quantcheck.reference_impl.quantizers.blocks import WHOLE
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.quantizers.mx import MXQuantizer
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer, require_whole_runs
from quantcheck.reference_impl.quantizers.serving import IntegerQuantizer
from quantcheck.reference_impl.values import from_key


class Rows(NamedTuple):
    """`x`, and what is done to it before it is quantised."""

    x: Tensor
    activation: ActivationFunction | None = None
    norm: Norm | None = None
    residual: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        halved = self.activation is not None and self.activation.gated
        return self.x.shape[0], self.x.shape[1] // (2 if halved else 1)


def compute(rows: Rows, quantizer: Quantizer | None, scale: Tensor | None = None) -> list[Tensor]:
    """The result or its quantised tensors, and then any sum with the residual."""
    _require(rows, quantizer, scale)
    if (tuning := tuning_for_rows(rows.x, quantizer, scale)) is not None:
        from quantcheck.reference_impl.kernels.rows_triton import launch

        results = empty(rows, quantizer)
        launch(rows, quantizer, scale, results, tuning)
        return results
    if quantizer is None:
        return twin(rows)
    y, *total = compute(rows, None) if rows.norm or rows.activation else [rows.x]
    if scale is None:
        return [*quantize(quantizer, y)[0].tensors(), *total]
    if isinstance(quantizer, Float8Quantizer):
        data = static_fp8(y, scale.view(()), quantizer.format).contiguous()
        return [data, scale.clone().view(1, 1), *total]
    return [*static_nvfp4(y, scale), scale.clone().view(()), *total]


def twin(rows: Rows) -> list[Tensor]:
    x, activation, norm, residual, weight, bias = rows
    if activation:
        return [activation.forward(x, x.dtype).contiguous()]
    if norm is None or weight is None:
        return [x.clone(memory_format=torch.contiguous_format)]
    total = x.float() if residual is None else x.float() + residual
    centred = total - total.mean(dim=1, keepdim=True) if norm.centres else total
    y = centred * (centred.square().mean(dim=1, keepdim=True) + norm.eps).rsqrt()
    y = y * norm.gain(weight) + (0.0 if bias is None else bias)
    return [each.to(x.dtype).contiguous() for each in (y, total)[: 1 + (residual is not None)]]


def empty(rows: Rows, quantizer: Quantizer | None) -> list[Tensor]:
    x, shape = rows.x, rows.shape
    made = quantizer.empty(*shape, x.device).tensors() if quantizer else [x.new_empty(shape)]
    return made if rows.residual is None else [*made, x.new_empty(shape)]


def tuning_for_rows(x: Tensor, quantizer: Quantizer | None, scale: Tensor | None) -> Tuning | None:
    """None where no kernel writes that quantiser's codes while it reads each row alone."""
    if not x.numel() or x.dtype == torch.float64:
        return None
    if quantizer is None or (type(quantizer) is IntegerQuantizer and quantizer.block == (1, WHOLE)):
        return tuning_for(x)
    measures_all = scale is None and quantizer.scaling in (Scaling.TENSOR, Scaling.NVFP4)
    is_known = type(quantizer) in (Float8Quantizer, MXQuantizer, NVFP4Quantizer)
    if not is_known or measures_all or quantizer.block[0] > 1 or not has_known_layout(quantizer):
        return None
    return tuning_for(x, FP8_FORMATS[getattr(quantizer, "format", "e4m3")].dtype)


def _require(rows: Rows, quantizer: Quantizer | None, scale: Tensor | None) -> None:
    x = rows.x
    if x.dim() != 2 or (rows.activation and rows.activation.gated and x.shape[1] % 2):
        raise ValueError(f"x must be a matrix, with two halves if gated, not {tuple(x.shape)}")
    wanted = {"residual": x.shape, "weight": x.shape[1:], "bias": x.shape[1:]}
    for name, shape in wanted.items():
        if (tensor := getattr(rows, name)) is not None and tensor.shape != shape:
            raise ValueError(f"{name} must be {tuple(shape)}, not {tuple(tensor.shape)}")
    if scale is not None:
        whole = quantizer is not None and quantizer.scaling in (Scaling.TENSOR, Scaling.NVFP4)
        if not whole or (scale.numel(), scale.dtype) != (1, torch.float32):
            raise ValueError("scale must be one float32 value, for per-tensor FP8 or NVFP4")
    if isinstance(quantizer, NVFP4Quantizer):
        require_whole_runs(x[:, : rows.shape[1]], rowwise=True, columnwise=False)


def _normed(x: Tensor, norm: str, *tensors: Tensor | None) -> Rows:
    return Rows(x, None, from_key(norm), *tensors)


def _activated(x: Tensor, activation: str) -> Rows:
    return Rows(x, from_key(activation))


def _op(name: str, arguments: str, rows_of: Callable[..., Rows], *, quantizes: bool) -> Any:
    """`rows_of` takes its `arguments`. A quantiser's follow, if it `quantizes`."""

    def parsed(*args: Any) -> tuple[Rows, Quantizer | None, Tensor | None]:
        if quantizes:
            return rows_of(*args[:-2]), from_key(args[-2]), args[-1]
        return rows_of(*args), None, None

    schema = f"({arguments}{', str quantizer, Tensor? scale' * quantizes}) -> Tensor[]"
    op = torch.library.custom_op(
        f"quantcheck::{name}", lambda *args: compute(*parsed(*args)), mutates_args=(), schema=schema
    )
    op.register_fake(lambda *args: empty(*parsed(*args)[:2]))
    return op


_NORM = "Tensor x, str norm, Tensor? residual, Tensor weight, Tensor? bias", _normed
_ACTIVATION = "Tensor x, str activation", _activated
norm_op = _op("norm", *_NORM, quantizes=False)
activation_op = _op("activation", *_ACTIVATION, quantizes=False)
quantize_rows_op = _op("quantize_rows", "Tensor x", Rows, quantizes=True)
norm_quant_op = _op("norm_quant", *_NORM, quantizes=True)
activation_quant_op = _op("activation_quant", *_ACTIVATION, quantizes=True)
