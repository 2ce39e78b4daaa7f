"""a @ b.T + bias for [M, K] and [N, K], in any recipe, rounded once."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from quantcheck.reference_impl.compat import onednn_product, without_autocast
from quantcheck.reference_impl.kernels import operands
from quantcheck.reference_impl.kernels.operands import Operand, data_of, decoded

_LARGE = 2**27  # multiplications, beside which oneDNN's set-up is nothing


def gemm(
    a: Operand,
    b: Operand,
    out_dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    operands.require_same_length(a, b)
    tuning = operands.tuning_for_product(a, b)
    if tuning is None:
        return twin(a, b, out_dtype, bias)
    from quantcheck.reference_impl.kernels.gemm_triton import launch

    operands.require_scales(a, "a")
    operands.require_scales(b, "b")
    if bias is not None and bias.shape != data_of(b).shape[:1]:
        raise ValueError(f"bias must have shape ({len(data_of(b))},), not {tuple(bias.shape)}")
    return launch(a, b, out_dtype, bias, fast_accumulation, tuning)


def twin(a: Operand, b: Operand, out_dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    product = float32_product(decoded(a), decoded(b))
    return (product if bias is None else product.add_(bias)).to(out_dtype)


def float32_product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T on float32 matrices, which `torch.autocast` must not narrow."""
    with without_autocast(a.device):
        # On AMD's processors, oneDNN is twice as fast as the MKL that `mm` calls.
        is_large = a.dim() == b.dim() == 2 and statically_known_true(
            a.numel() * b.shape[0] >= _LARGE
        )
        product = onednn_product(a, b) if is_large else None
        return a @ b.mT if product is None else product


@torch.library.custom_op("quantcheck::gemm", mutates_args=())
def gemm_op(
    a: Sequence[Tensor],
    a_key: str | None,
    b: Sequence[Tensor],
    b_key: str | None,
    out_dtype: torch.dtype,
    bias: Tensor | None,
    fast_accumulation: bool,
) -> Tensor:
    """Each operand is its tensors and its quantiser's key, which is None if it has none."""
    first, second = operands.assemble(a, a_key), operands.assemble(b, b_key)
    return gemm(first, second, out_dtype, bias, fast_accumulation)


@gemm_op.register_fake
def _fake(
    a: Sequence[Tensor],
    a_key: str | None,
    b: Sequence[Tensor],
    b_key: str | None,
    out_dtype: torch.dtype,
    *unused: object,
) -> Tensor:
    return a[0].new_empty((a[0].shape[0], b[0].shape[0]), dtype=out_dtype)
