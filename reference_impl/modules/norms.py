"""LayerNorm and RMSNorm as a stage of an op. Both compute in float32 and round once."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantcheck.reference_impl.custom_op.plan import Activation, Differentiable
from quantcheck.reference_impl.custom_op.spec import spec_like
from quantcheck.reference_impl.modules.parallel import Split, summed_over_tokens
from quantcheck.reference_impl.normalization import Norm


@dataclass
class NormArgs:
    inp: Differentiable[Activation[Tensor]]
    gamma: Differentiable[Tensor]
    beta: Differentiable[Tensor | None]
    norm: Norm
    needs_dgrad: bool
    needs_gamma_grad: bool
    needs_beta_grad: bool

    @property
    def needs_backward(self) -> bool:
        return self.needs_dgrad or self.needs_gamma_grad or self.needs_beta_grad


@dataclass
class SavedNorm:
    args: NormArgs
    mean: Activation[Tensor | None]
    rstd: Activation[Tensor]


def forward(args: NormArgs) -> tuple[Tensor, SavedNorm | None]:
    values = args.inp.contiguous().float()
    mean = values.mean(dim=1, keepdim=True) if args.norm.centres else None
    centred = values if mean is None else values - mean
    rstd = (centred.square().mean(dim=1, keepdim=True) + args.norm.eps).rsqrt()
    output = centred * rstd * args.norm.gain(args.gamma)
    if args.beta is not None:
        output += args.beta
    return output.to(args.inp.dtype), SavedNorm(args, mean, rstd) if args.needs_backward else None


def fake(args: NormArgs) -> tuple[Tensor, SavedNorm | None]:
    mean, rstd = (spec_like(args.inp, (args.inp.shape[0], 1), torch.float32) for _ in range(2))
    saved = SavedNorm(args, mean if args.norm.centres else None, rstd)
    return spec_like(args.inp), saved if args.needs_backward else None


def backward(
    saved: SavedNorm | None, dgrad: Tensor | None, returned_grads: list[Tensor], split: Split | None
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of the input, gamma and beta, from the GEMM's and a returned output's."""
    if saved is None or dgrad is None:
        return None, None, None
    args, gradient = saved.args, sum(returned_grads, start=dgrad).float()
    values = args.inp.contiguous().float()
    normalized = (values if saved.mean is None else values - saved.mean) * saved.rstd
    inp_grad = None
    if args.needs_dgrad:
        scaled = gradient * args.norm.gain(args.gamma)
        inp_grad = scaled - normalized * (scaled * normalized).mean(dim=1, keepdim=True)
        if saved.mean is not None:
            inp_grad -= scaled.mean(dim=1, keepdim=True)
        inp_grad *= saved.rstd
    gamma_grad = (gradient * normalized).sum(dim=0) if args.needs_gamma_grad else None
    beta_grad = gradient.sum(dim=0) if args.needs_beta_grad else None
    return inp_grad, summed_over_tokens(split, gamma_grad), summed_over_tokens(split, beta_grad)
