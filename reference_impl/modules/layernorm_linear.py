"""`LayerNormLinear`, with TransformerEngine's argument and parameter names."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from quantcheck.reference_impl.custom_op.op import CustomOp, Gradients
from quantcheck.reference_impl.modules import arguments, layer, norms
from quantcheck.reference_impl.modules.base import InitMethod
from quantcheck.reference_impl.modules.layer import Layer, SavedLayer
from quantcheck.reference_impl.modules.normed import UPSTREAM_DEFAULTS, NormedModule
from quantcheck.reference_impl.modules.norms import NormArgs, SavedNorm
from quantcheck.reference_impl.modules.parallel import split_of
from quantcheck.reference_impl.normalization import Norm

_UPSTREAM_DEFAULTS = {**UPSTREAM_DEFAULTS, "parameters_split": None}


@dataclass
class LayerNormLinearArgs:
    norm: NormArgs
    layer: Layer
    return_normalized: bool


@dataclass
class LayerNormLinearSaved:
    norm: SavedNorm | None
    layer: SavedLayer
    grad_outputs: list[Tensor] = field(default_factory=list)


def _forward(args: LayerNormLinearArgs) -> tuple[list[Tensor], LayerNormLinearSaved]:
    normalized, saved_norm = norms.forward(args.norm)
    output, saved_layer = layer.forward(args.layer, normalized)
    outputs = [output, normalized] if args.return_normalized else [output]
    return outputs, LayerNormLinearSaved(saved_norm, saved_layer)


def _fake(args: LayerNormLinearArgs) -> tuple[list[Tensor], LayerNormLinearSaved]:
    normalized, saved_norm = norms.fake(args.norm)
    output, saved_layer = layer.fake(args.layer, normalized)
    outputs = [output, normalized] if args.return_normalized else [output]
    return outputs, LayerNormLinearSaved(saved_norm, saved_layer)


def _backward(saved: LayerNormLinearSaved) -> Gradients:
    grad_output, *returned_grads = saved.grad_outputs
    dgrad, *parameter_grads = layer.backward(saved.layer, grad_output)
    return *norms.backward(saved.norm, dgrad, returned_grads, saved.layer.split), *parameter_grads


layernorm_linear_op = CustomOp("layernorm_linear", _forward, _fake, _backward)


class LayerNormLinear(NormedModule):
    """A LayerNorm or RMSNorm, rounded to the activation dtype, and then `Linear`."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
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
        arguments.require_defaults("LayerNormLinear", upstream, _UPSTREAM_DEFAULTS)
        super().__init__(
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            delay_wgrad_compute=delay_wgrad_compute,
            name=name,
        )
        if parallel_mode == "row":
            raise NotImplementedError(
                "a norm needs all of its features, so parallel_mode='row' fails"
            )
        split = split_of(parallel_mode, sequence_parallel, tp_group, tp_size)
        self.return_layernorm_output = return_layernorm_output
        norm = Norm(normalization, float(eps), bool(zero_centered_gamma))
        self._add_norm(norm, in_features, params_dtype, device)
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
        sizes = f"{self.in_features}, {self.out_features}"
        return f"{sizes}, {self.norm.normalization}, bias={self.use_bias}"

    def _forward(self, inp: Tensor, is_first_microbatch: bool | None, fp8_output: bool) -> Any:
        arguments.require_width(inp, "in_features", self.in_features)
        call = self._begin(inp, is_first_microbatch)
        norm = self._norm_args(call, inp, self.in_features)
        gemm = self._layer(
            call,
            "{}",
            (self.out_features, self.in_features),
            tokens=norm.inp.shape[0],
            needs_dgrad=norm.needs_backward,
            add_bias=not self.return_bias,
        )
        args = LayerNormLinearArgs(norm, gemm, self.return_layernorm_output)
        output, *normalized = self._run(layernorm_linear_op, args, 1 + args.return_normalized)
        output = arguments.shaped_like(inp, output, gemm.split)
        if fp8_output:
            output = self._quantized_output(call, output)
        return self._results(call, inp, output, "{}", normalized)
