"""One GEMM layer, y = x @ weight.T + bias, and its two gradient GEMMs. Every op is built on it.

GEMM   sums over      first operand            second operand
fprop  in_features    input, row-wise          weight, row-wise
dgrad  out_features   grad_output, row-wise    weight, column-wise
wgrad  tokens         grad_output, column-wise input, column-wise

Without a recipe an operand is the tensor itself, and "column-wise" is its transposed view.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from quantcheck.reference_impl.custom_op.plan import (
    Activation,
    Differentiable,
    EagerOnly,
    stored_copies,
)
from quantcheck.reference_impl.custom_op.spec import matrix_spec, spec_like
from quantcheck.reference_impl.gemm import gemm
from quantcheck.reference_impl.kernels.operands import Operand
from quantcheck.reference_impl.modules import parallel
from quantcheck.reference_impl.modules.parallel import Split
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix, Quantizer
from quantcheck.reference_impl.recipes import Quantizers
from quantcheck.reference_impl.settings import OperandHook

# Takes the weight-gradient GEMM, still to be run for some dtype, instead of autograd.
WgradSink = Callable[[Callable[[torch.dtype], Tensor]], None]
_Operand = TypeVar("_Operand")


@dataclass
class Layer:
    weight: Differentiable[Tensor]  # plain, in the activation dtype, or quantised
    bias: Differentiable[Tensor | None]
    cached: list[QuantizedMatrix]  # both copies of the weight, or none
    quantizers: Quantizers | None
    dtype: torch.dtype
    fast_accumulation: bool
    needs_dgrad: bool
    needs_wgrad: bool
    needs_bias_grad: bool
    split: Split | None = None
    backward_override: str | None = None
    hook: EagerOnly[OperandHook | None] = None
    wgrad_sink: EagerOnly[WgradSink | None] = None


@dataclass
class SavedLayer:
    weight: Operand | None  # for dgrad
    inp: Activation[Operand | None]  # for wgrad
    quantizer: Quantizer | None  # of the output's gradient
    needs_bias_grad: bool
    hook: EagerOnly[OperandHook | None]
    wgrad_sink: EagerOnly[WgradSink | None]
    split: Split | None = None


def forward(
    layer: Layer, inp: Tensor, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, SavedLayer]:
    """`inp` is a matrix, or a quantised tensor."""
    inp_rows, weight_rows, saved = operands(layer, inp)
    show(layer.hook, {"fprop.input": inp_rows, "fprop.weight": weight_rows})
    dtype, bias, fast = out_dtype or layer.dtype, gemm_bias(layer), layer.fast_accumulation
    if layer.split is None or layer.split.mode == "column":
        return multiply(inp_rows, weight_rows, dtype, bias, fast), saved
    output = layer.split.summed(multiply(inp_rows, weight_rows, dtype, None, fast))
    return output if bias is None else output.add_(bias), saved


def operands(layer: Layer, inp: Tensor) -> tuple[Operand, Operand, SavedLayer]:
    """The two operands of fprop, and what backward will multiply."""
    quantizers = _quantizers(layer, inp)
    inputs: Sequence[Operand]
    if quantizers is None:
        inputs, layer = [_plain(inp, layer.dtype)], replace(layer, quantizers=None)
    else:
        inputs = _copies(layer, "input", quantizers.input, inp, layer.needs_wgrad)
    weight, saved = weight_operands(layer)
    saved.inp = _for_backward(layer, inp, inputs) if layer.needs_wgrad else None
    return parallel.of_all_tokens(layer.split, "input", inputs[0], 0), weight, saved


def weight_operands(layer: Layer) -> tuple[Operand, SavedLayer]:
    """The weight as fprop takes it, and all that backward needs but the input."""
    quantizers = layer.quantizers
    weights: Sequence[Operand]
    if quantizers is None:
        weights = [_plain(layer.weight, layer.dtype)]
    else:
        weights = layer.cached or _copies(
            layer, "weight", quantizers.weight, layer.weight, layer.needs_dgrad
        )
    return weights[0], _saved(layer, quantizers, _for_backward(layer, layer.weight, weights), None)


def gemm_bias(layer: Layer) -> Tensor | None:
    bias = layer.bias
    if layer.quantizers is not None and bias is not None and bias.dtype == torch.float32:
        return bias.bfloat16()  # as upstream, whose quantised GEMM takes no float32 bias
    return bias


def fake(layer: Layer, inp: Tensor) -> tuple[Tensor, SavedLayer]:
    """`forward` on specs. A quantised input falls back to eager mode, so `inp` is plain."""
    tokens, (out_features, in_features) = inp.shape[0], layer.weight.shape
    quantizers, held = _quantizers(layer, inp), stored_copies(layer.weight)
    weight: Operand = spec_like(layer.weight, dtype=layer.dtype) if held else layer.weight
    columns: Operand = inp
    if quantizers is not None and layer.backward_override == "dequantized":
        weight = (
            layer.cached or held or [matrix_spec(quantizers.weight, out_features, in_features, inp)]
        )[0]
        columns = matrix_spec(quantizers.input, tokens, in_features, inp)
    elif quantizers is not None and layer.backward_override is None:
        new = matrix_spec(quantizers.weight, in_features, out_features, inp)
        weight = (layer.cached or held or [new])[-1]
        columns = matrix_spec(quantizers.input, in_features, tokens, inp)
    tokens = layer.split.output_tokens(tokens) if layer.split else tokens
    output = spec_like(inp, (tokens, out_features), layer.dtype)
    return output, _saved(layer, quantizers, weight, columns)


def backward(
    saved: SavedLayer, grad_output: Tensor
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, the weight and the bias, each None unless it is needed."""
    dtype, quantizer, split = grad_output.dtype, saved.quantizer, saved.split
    dgrad = wgrad = bias_grad = None
    copies: Sequence[Operand] = grad_output, grad_output.t()
    if quantizer is not None:
        wanted = {"rowwise": saved.weight is not None, "columnwise": saved.inp is not None}
        copies = parallel.copies(split, "grad_output", quantizer, grad_output, **wanted)
    if saved.weight is not None:
        first = parallel.of_all_tokens(split, "grad_output", copies[0], 0)
        second = _columnwise(saved.weight, quantizer, dtype)
        show(saved.hook, {"dgrad.grad_output": first, "dgrad.weight": second})
        dgrad = multiply(first, second, dtype)
        dgrad = split.summed(dgrad) if split and split.mode == "column" else dgrad
    if saved.inp is not None:
        columns = parallel.of_all_tokens(split, "grad_output", copies[-1], 1)
        inp = parallel.of_all_tokens(split, "input", _columnwise(saved.inp, quantizer, dtype), 1)
        if saved.wgrad_sink is not None:
            columns, inp = lasting(columns), lasting(inp)

        def wgrad_gemm(out_dtype: torch.dtype) -> Tensor:
            show(saved.hook, {"wgrad.grad_output": columns, "wgrad.input": inp})
            return multiply(columns, inp, out_dtype)

        if saved.wgrad_sink is None:
            wgrad = wgrad_gemm(dtype)
        else:
            saved.wgrad_sink(wgrad_gemm)
    if saved.needs_bias_grad:
        bias_grad = grad_output.sum(dim=0, dtype=torch.float32).to(dtype)
        if split and split.mode == "row":
            bias_grad = parallel.summed_over_tokens(split, bias_grad)
    return dgrad, wgrad, bias_grad


def multiply(
    a: Operand,
    b: Operand,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """a @ b.T + bias, for two quantised operands or two plain ones."""
    if isinstance(a, QuantizedMatrix):
        assert isinstance(b, QuantizedMatrix)
        return gemm(a, b, out_dtype, bias=bias, fast_accumulation=fast_accumulation)
    assert isinstance(b, Tensor)
    # Most CPUs have no 16-bit GEMM, and emulate one far more slowly than this.
    if a.device.type == "cpu" or out_dtype != a.dtype:
        wide = torch.promote_types(a.dtype, torch.float32)
        a, b, bias = a.to(wide), b.to(wide), None if bias is None else bias.to(wide)
    return (a @ b.t() if bias is None else torch.addmm(bias, a, b.t())).to(out_dtype)


def lasting(operand: _Operand) -> _Operand:
    """For a sink, whose GEMM may run after the caller has reused a plain operand's memory."""
    return cast("_Operand", operand.clone()) if isinstance(operand, Tensor) else operand


def show(hook: OperandHook | None, named: dict[str, Operand]) -> None:
    if hook is not None:
        for name, operand in named.items():
            plain = operand if isinstance(operand, Tensor) else operand.dequantize()
            hook(name, plain.detach().to(torch.float32, copy=True))


def _quantizers(layer: Layer, inp: Tensor) -> Quantizers | None:
    """An input without tokens has no amax, and nothing to quantise."""
    return layer.quantizers if inp.shape[0] != 0 else None


def _saved(
    layer: Layer, quantizers: Quantizers | None, weight: Operand, inp: Operand | None
) -> SavedLayer:
    return SavedLayer(
        weight if layer.needs_dgrad else None,
        inp if layer.needs_wgrad else None,
        quantizers.grad_output if quantizers and layer.backward_override is None else None,
        layer.needs_bias_grad,
        layer.hook,
        layer.wgrad_sink,
        layer.split,
    )


def _for_backward(layer: Layer, given: Tensor, copies: Sequence[Operand]) -> Operand:
    if layer.backward_override == "high_precision":
        return _plain(given, layer.dtype)
    return copies[0] if layer.backward_override == "dequantized" else copies[-1]


def _copies(
    layer: Layer, role: str, quantizer: Quantizer, tensor: Tensor, for_backward: bool
) -> list[QuantizedMatrix]:
    held, columnwise = stored_copies(tensor), for_backward and layer.backward_override is None
    # A quantised input has this rank's scale, under which the other ranks' tokens cannot be read.
    if not held or (role == "input" and layer.split and layer.split.axis_of(role) == 0):
        values = _plain(tensor, layer.dtype)
        return parallel.copies(layer.split, role, quantizer, values, columnwise=columnwise)
    if columnwise and len(held) == 1:  # another module's fp8_output
        return [*held, quantizer.columnwise(_plain(tensor, layer.dtype), held[0])]
    return held


def _plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    held = stored_copies(tensor)
    return held[0].dequantize().to(dtype) if held else tensor


def _columnwise(saved: Operand, of_gradient: Quantizer | None, dtype: torch.dtype) -> Operand:
    """Beside a plain gradient, a quantised operand is the forward pass's row-wise copy."""
    if isinstance(saved, Tensor):
        return saved.t()
    return saved if of_gradient else saved.dequantize().to(dtype).t()
