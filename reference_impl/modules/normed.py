"""What the two modules that begin with a norm share."""

from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from quantcheck.reference_impl.modules import arguments
from quantcheck.reference_impl.modules.base import BaseModule, Call, default_device
from quantcheck.reference_impl.modules.norms import NormArgs
from quantcheck.reference_impl.normalization import Norm
from quantcheck.reference_impl.tensor import QuantizedTensor, wants_gradient

UPSTREAM_DEFAULTS = MappingProxyType(
    {**arguments.DENSE_DEFAULTS, "return_layernorm_output_gathered": False}
)


class NormedModule(BaseModule):
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    return_layernorm_output: bool

    def _add_norm(
        self, norm: Norm, width: int, dtype: torch.dtype | None, device: torch.device | str | None
    ) -> None:
        self.norm = norm
        zeros = torch.zeros(width, dtype=dtype, device=default_device(device))
        self.layer_norm_weight = nn.Parameter(zeros + (0 if norm.zero_centered_gamma else 1))
        self.layer_norm_bias = nn.Parameter(zeros) if norm.centres else None

    def _norm_args(self, call: Call, inp: Tensor, width: int) -> NormArgs:
        if isinstance(inp, QuantizedTensor):
            inp = inp.dequantize()
        gamma, beta = self.layer_norm_weight, self.layer_norm_bias
        arguments.require_shape("layer_norm_weight", gamma, (width,))
        if beta is not None:
            arguments.require_shape("layer_norm_bias", beta, (width,))
        return NormArgs(
            inp.reshape(-1, width).to(call.dtype),
            gamma.to(call.dtype),
            None if beta is None else beta.to(call.dtype),
            self.norm,
            needs_dgrad=wants_gradient(inp),
            needs_gamma_grad=wants_gradient(gamma),
            needs_beta_grad=wants_gradient(beta),
        )

    def _results(
        self, call: Call, inp: Tensor, output: Tensor, names: str, normalized: list[Tensor]
    ) -> Any:
        """In upstream's order: the output, then the bias and the norm's output if asked for."""
        extras = [self._returned_bias(call, names)] if self.return_bias else []
        extras += [tensor.view(inp.shape) for tensor in normalized]
        return (output, *extras) if extras else output
