"""`LayerNormMLP`, with TransformerEngine's argument and parameter names."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.reference_impl.activations import ActivationFunction
from quantcheck.reference_impl.custom_op.op import CustomOp, Gradients
from quantcheck.reference_impl.custom_op.plan import Activation
from quantcheck.reference_impl.custom_op.spec import spec_like
from quantcheck.reference_impl.modules import arguments, layer, norms
from quantcheck.reference_impl.modules.base import InitMethod
from quantcheck.reference_impl.modules.layer import Layer, SavedLayer
from quantcheck.reference_impl.modules.normed import UPSTREAM_DEFAULTS, NormedModule
from quantcheck.reference_impl.modules.norms import NormArgs, SavedNorm
from quantcheck.reference_impl.modules.parallel import split_of
from quantcheck.reference_impl.modules.scaling import frozen
from quantcheck.reference_impl.normalization import Norm

_UPSTREAM_DEFAULTS = {
    **UPSTREAM_DEFAULTS,
    "seq_length": None,
    "micro_batch_size": None,
}


@dataclass
class MLPArgs:
    norm: NormArgs
    fc1: Layer
    fc2: Layer
    activation: ActivationFunction
    fc1_dtype: torch.dtype  # float32 where the activation is the GEMM's epilogue
    return_normalized: bool
    checkpoint: bool


@dataclass
class Intermediates:
    norm: SavedNorm | None
    fc1: SavedLayer
    preactivation: Activation[Tensor | None]
    activation: ActivationFunction
    fc2: SavedLayer


@dataclass
class MLPSaved:
    """Either what backward multiplies or, with `checkpoint`, the arguments to make it from."""

    intermediates: Intermediates | None
    args: MLPArgs | None = None
    grad_outputs: list[Tensor] = field(default_factory=list)


def _forward(args: MLPArgs) -> tuple[list[Tensor], MLPSaved]:
    if args.checkpoint:
        saved = MLPSaved(None, replace(args, fc1=_repeatable(args.fc1), fc2=_repeatable(args.fc2)))
        fc1, fc2 = (
            replace(fc, needs_dgrad=False, needs_wgrad=False) for fc in (args.fc1, args.fc2)
        )
        return _forward(replace(args, fc1=fc1, fc2=fc2, checkpoint=False))[0], saved
    normalized, saved_norm = norms.forward(args.norm)
    preactivation, saved_fc1 = layer.forward(args.fc1, normalized, args.fc1_dtype)
    hidden = args.activation.forward(preactivation, args.fc2.dtype)
    output, saved_fc2 = layer.forward(args.fc2, hidden)
    kept = _intermediates(args, saved_norm, saved_fc1, preactivation, saved_fc2)
    return [output, normalized] if args.return_normalized else [output], MLPSaved(kept)


def _fake(args: MLPArgs) -> tuple[list[Tensor], MLPSaved]:
    """`checkpoint` and a float32 FC1 result fall back to eager mode, and never get here."""
    normalized, saved_norm = norms.fake(args.norm)
    preactivation, saved_fc1 = layer.fake(args.fc1, normalized)
    hidden = spec_like(normalized, (preactivation.shape[0], args.fc2.weight.shape[1]))
    output, saved_fc2 = layer.fake(args.fc2, hidden)
    kept = _intermediates(args, saved_norm, saved_fc1, preactivation, saved_fc2)
    return [output, normalized] if args.return_normalized else [output], MLPSaved(kept)


def _backward(saved: MLPSaved) -> Gradients:
    kept = saved.intermediates if saved.args is None else _recomputed(saved.args)
    assert kept is not None
    grad_output, *returned_grads = saved.grad_outputs
    hidden_grad, *fc2_grads = layer.backward(kept.fc2, grad_output)
    dgrad, fc1_grads = None, list[Tensor | None]([None, None])
    if hidden_grad is not None and kept.preactivation is not None:
        preactivation_grad = kept.activation.backward(kept.preactivation, hidden_grad)
        dgrad, *fc1_grads = layer.backward(kept.fc1, preactivation_grad)
    return *norms.backward(kept.norm, dgrad, returned_grads, kept.fc1.split), *fc1_grads, *fc2_grads


def _intermediates(
    args: MLPArgs, norm: SavedNorm | None, fc1: SavedLayer, preactivation: Tensor, fc2: SavedLayer
) -> Intermediates:
    needed = preactivation if args.fc2.needs_dgrad else None
    return Intermediates(norm, fc1, needed, args.activation, fc2)


def _repeatable(fc: Layer) -> Layer:
    """Delayed scales will have moved on by the time of backward."""
    if fc.quantizers is None:
        return fc
    casts = {"input": frozen(fc.quantizers.input), "weight": frozen(fc.quantizers.weight)}
    return replace(fc, quantizers=fc.quantizers._replace(**casts))


def _recomputed(args: MLPArgs) -> Intermediates:
    """The forward pass again, up to FC2's operands. The hook has seen FC1's already."""
    normalized, saved_norm = norms.forward(args.norm)
    preactivation, fc1 = layer.forward(replace(args.fc1, hook=None), normalized, args.fc1_dtype)
    *_, fc2 = layer.operands(args.fc2, args.activation.forward(preactivation, args.fc2.dtype))
    return _intermediates(args, saved_norm, replace(fc1, hook=args.fc1.hook), preactivation, fc2)


layernorm_mlp_op = CustomOp("layernorm_mlp", _forward, _fake, _backward)


class LayerNormMLP(NormedModule):
    """A norm, FC1, an activation and FC2, each rounded to the activation dtype.

    With a gated activation FC1 has `2 * ffn_hidden_size` rows. `return_bias` concerns FC2 only.
    """

    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        normalization: str = "LayerNorm",
        zero_centered_gamma: bool = False,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        init_method: InitMethod | None = None,
        output_layer_init_method: InitMethod | None = None,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        checkpoint: bool = False,
        gemm_gelu_fusion: bool = False,
        name: str | None = None,
        set_parallel_mode: bool = False,
        sequence_parallel: bool = False,
        tp_group: object = None,
        tp_size: int = 1,
        **upstream: object,
    ) -> None:
        arguments.require_defaults("LayerNormMLP", upstream, _UPSTREAM_DEFAULTS)
        if activation_params and activation != "clamped_swiglu":
            raise ValueError(f"activation_params is for clamped_swiglu, not {activation}")
        super().__init__(
            bias=bias,
            return_bias=return_bias,
            fuse_wgrad_accumulation=fuse_wgrad_accumulation,
            delay_wgrad_compute=delay_wgrad_compute,
            name=name,
        )
        self.hidden_size, self.ffn_hidden_size = hidden_size, ffn_hidden_size
        self.return_layernorm_output = return_layernorm_output
        self.checkpoint, self.gemm_gelu_fusion = checkpoint, gemm_gelu_fusion
        constants = {key: float(value) for key, value in (activation_params or {}).items()}
        self.activation_function = ActivationFunction(activation, **constants)
        norm = Norm(normalization, float(eps), bool(zero_centered_gamma))
        self._add_norm(norm, hidden_size, params_dtype, device)
        fc1_shape, fc2_shape = self._shapes()
        first, second = (
            split_of(mode if set_parallel_mode else None, sequence_parallel, tp_group, tp_size)
            for mode in ("column", "row")
        )
        self._add_gemm("fc1_{}", fc1_shape, init_method, params_dtype, device, first)
        self._add_gemm("fc2_{}", fc2_shape, output_layer_init_method, params_dtype, device, second)
        self.ffn_hidden_size = self.fc2_weight.shape[1]

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        return self._dispatch(inp, is_first_microbatch=is_first_microbatch)

    def own_unsupported_reason(self, **arguments: Any) -> str | None:
        if self.checkpoint:
            return "checkpoint: backward runs the forward pass again"
        if self.gemm_gelu_fusion:
            return "gemm_gelu_fusion: GELU runs on FC1's unrounded result"
        return None

    def extra_repr(self) -> str:
        stages = f"{self.norm.normalization}, {self.activation_function.name}"
        return f"{self.hidden_size}, {self.ffn_hidden_size}, {stages}, bias={self.use_bias}"

    def _shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        rows = self.ffn_hidden_size * (2 if self.activation_function.gated else 1)
        return (rows, self.hidden_size), (self.hidden_size, self.ffn_hidden_size)

    def _forward(self, inp: Tensor, is_first_microbatch: bool | None) -> Any:
        arguments.require_width(inp, "hidden_size", self.hidden_size)
        if self.gemm_gelu_fusion and self.activation_function.name != "gelu":
            raise ValueError('gemm_gelu_fusion needs activation="gelu"')
        call = self._begin(inp, is_first_microbatch)
        norm = self._norm_args(call, inp, self.hidden_size)
        tokens, (fc1_shape, fc2_shape) = norm.inp.shape[0], self._shapes()
        fc1 = self._layer(
            call, "fc1_{}", fc1_shape, tokens=tokens, needs_dgrad=norm.needs_backward, add_bias=True
        )
        fc2 = self._layer(
            call,
            "fc2_{}",
            fc2_shape,
            tokens=fc1.split.output_tokens(tokens) if fc1.split else tokens,
            needs_dgrad=fc1.needs_dgrad or fc1.needs_wgrad or fc1.needs_bias_grad,
            add_bias=not self.return_bias,
        )
        args = MLPArgs(
            norm,
            fc1,
            fc2,
            self.activation_function,
            fc1_dtype=torch.float32 if self.gemm_gelu_fusion else call.dtype,
            return_normalized=self.return_layernorm_output,
            checkpoint=self.checkpoint,
        )
        output, *normalized = self._run(layernorm_mlp_op, args, 1 + args.return_normalized)
        return self._results(call, inp, output.view(inp.shape), "fc2_{}", normalized)
