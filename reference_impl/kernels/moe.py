"""A mixture of experts, given its routing, with no exchange with the host.

A *pair* is a token with one of its experts. The pairs are sorted by expert, so that each layer is
one grouped GEMM, and the activation between them is fused with its quantiser.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from quantcheck.reference_impl.kernels import operands
from quantcheck.reference_impl.kernels.grouped_gemm import grouped_gemm
from quantcheck.reference_impl.kernels.rows import Rows, compute
from quantcheck.reference_impl.values import from_key


def moe(
    x: Tensor,
    gate_up: Sequence[Tensor],
    down: Sequence[Tensor],
    expert_ids: Tensor,
    routing_weights: Tensor,
    input_key: str | None,
    weight_key: str | None,
    activation_key: str,
) -> Tensor:
    """A negative id is no expert. Each of the input's scales must belong to one token."""
    if expert_ids.shape[:1] != x.shape[:1] or routing_weights.shape != expert_ids.shape:
        shapes = f"{tuple(expert_ids.shape)} and {tuple(routing_weights.shape)}"
        raise ValueError(f"the ids and weights must both be [{len(x)}, top_k], not {shapes}")
    experts, quantizer = len(gate_up[0]), from_key(input_key) if input_key else None
    ids, order = expert_ids.flatten().where(expert_ids.flatten() >= 0, experts).sort(stable=True)
    ends = torch.searchsorted(ids, torch.arange(experts, device=x.device), right=True)

    def layer(rows: Rows, weights: Sequence[Tensor]) -> Tensor:
        first = operands.assemble(compute(rows, quantizer), input_key)
        return grouped_gemm(first, operands.assemble(weights, weight_key), ends, x.dtype)

    hidden = layer(Rows(x[order // expert_ids.shape[1]]), gate_up)
    by_expert = layer(Rows(hidden, from_key(activation_key)), down)
    by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert)
    weighted = torch.unflatten(by_token, 0, expert_ids.shape) * routing_weights.float()[:, :, None]
    return weighted.sum(dim=1).to(x.dtype)


moe_op = torch.library.custom_op("quantcheck::moe", moe, mutates_args=())
moe_op.register_fake(lambda x, *rest: x.new_empty(x.shape))
