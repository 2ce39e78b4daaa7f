"""`Linear`, with TransformerEngine's argument and parameter names."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from quantcheck.reference_impl.custom_op.op import CustomOp, Gradients
from quantcheck.reference_impl.custom_op.plan import Differentiable
from quantcheck.reference_impl.modules import arguments, layer
from quantcheck.reference_impl.modules.base import BaseModule, InitMethod, require_stored_by
from quantcheck.reference_impl.modules.layer import Layer, SavedLayer
from quantcheck.reference_impl.modules.parallel import split_of
from quantcheck.reference_impl.tensor import QuantizedTensor, wants_gradient

_UPSTREAM_DEFAULTS = {
    **arguments.DENSE_DEFAULTS,
    "rng_tracker_name": None,
    "parameters_split": None,
    "save_original_input": False,
}


@dataclass
class LinearArgs:
    inp: Differentiable[Tensor]
    layer: Layer


@dataclass
class LinearSaved:
    layer: SavedLayer
    grad_outputs: list[Tensor] = field(default_factory=list)


def _forward(args: LinearArgs) -> tuple[list[Tensor], LinearSaved]:
    output, saved = layer.forward(args.layer, args.inp)
    return [output], LinearSaved(saved)


def _fake(args: LinearArgs) -> tuple[list[Tensor], LinearSaved]:
    output, saved = layer.fake(args.layer, args.inp)
    return [output], LinearSaved(saved)


def _backward(saved: LinearSaved) -> Gradients:
    return layer.backward(saved.layer, saved.grad_outputs[0])


linear_op = CustomOp("linear", _forward, _fake, _backward)


class Linear(BaseModule):
    """y = x @ weight.T + bias, with all three GEMMs quantised inside `autocast`.

    With `return_bias`, the result is (y without the bias, bias). Without a bias, the `bias`
    attribute is an empty tensor. `device` defaults to the GPU where there is one. The sizes are the
    whole layer's, and with a `parallel_mode` the attributes hold this rank's.
    """

    compiles_weight_caching: ClassVar[bool] = True
    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        name: str | None = None,
        parallel_mode: str | None = None,
        sequence_parallel: bool = False,
        tp_group: object = None,
        tp_size: int = 1,
        **upstream: object,
    ) -> None:
        arguments.require_defaults("Linear", upstream, _UPSTREAM_DEFAULTS)
        super().__init__(
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            delay_wgrad_compute=delay_wgrad_compute,
            name=name,
        )
        split = split_of(parallel_mode, sequence_parallel, tp_group, tp_size)
        self._add_gemm("{}", (out_features, in_features), init_method, params_dtype, device, split)
        self.out_features, self.in_features = self.weight.shape

    def forward(
        self,
        inp: Tensor,
        is_first_microbatch: bool | None = None,
        fp8_output: bool = False,
        fp8_grad: bool = False,
    ) -> Any:
        if fp8_grad:
            raise NotImplementedError("only fp8_grad=False is supported")
        return self._dispatch(inp, is_first_microbatch=is_first_microbatch, fp8_output=fp8_output)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.use_bias}"

    def _forward(self, inp: Tensor, is_first_microbatch: bool | None, fp8_output: bool) -> Any:
        arguments.require_width(inp, "in_features", self.in_features)
        call = self._begin(inp, is_first_microbatch)
        quantized = isinstance(inp, QuantizedTensor)
        matrix = inp if quantized else inp.reshape(-1, self.in_features).to(call.dtype)
        gemm = self._layer(
            call,
            "{}",
            (self.out_features, self.in_features),
            tokens=inp.numel() // self.in_features,
            needs_dgrad=wants_gradient(inp),
            add_bias=not self.return_bias,
        )
        if isinstance(inp, QuantizedTensor) and gemm.quantizers is not None:
            require_stored_by(gemm.quantizers.input, inp, "the input")
        (output,) = self._run(linear_op, LinearArgs(matrix, gemm))
        output = arguments.shaped_like(inp, output, gemm.split)
        if fp8_output:
            output = self._quantized_output(call, output)
        return (output, self._returned_bias(call, "{}")) if self.return_bias else output
