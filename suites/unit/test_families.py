"""A family costs time in every cell. These show a fault that their op's other families miss."""

import pytest
import torch

from quantcheck.suites.mutants.plain import kernels, linears, modules, schemes
from suites.unit.helpers import config_of, wrong_tensors


def signed_at(index):
    """As in an amax that begins with its first value, or ends with a loop over the rest."""

    def amax(blocks):
        sizes = blocks.abs().flatten()
        sizes[index] = blocks.flatten()[index]
        return sizes.max()

    return schemes.quantizer(amax=amax)


def losing_infinities(case):
    return lambda x: schemes.quantizer()(case)(x.nan_to_num(torch.nan, 0.0, 0.0))


def losing_nan(*operands):
    def quantize(matrix, name):
        return linears.per_tensor(matrix.nan_to_num(0.0) if name in operands else matrix, name)

    return linears.fused(quantize)


def without_the_smallest_scale(amax, top):
    return linears.covering_power_of_two(amax, top) * ~((amax > 0) & (amax < 2.0**-117))


def floored(blocks):
    return schemes.amax(blocks).clamp(min=1e-7)


def in_blocks_of_64(operand):
    return modules.norm_linear(schemes.linear(operand, block=(1, 64)))


def eps_as_a_floor(x, gamma, beta, eps):
    centred = x.float() - x.float().mean(dim=-1, keepdim=True)
    variance = centred.square().mean(dim=-1, keepdim=True)
    return (centred * variance.clamp(min=eps).rsqrt() * gamma + beta).to(x.dtype)


def scaled_by_an_unguarded_amax(scores):
    seen = scores.isfinite()
    if not seen.any():
        return torch.zeros_like(scores)
    amax = scores[seen].abs().max()
    return (scores / amax * amax).softmax(dim=-1).where(seen, 0.0)


def skipping_one_idle_expert(case):
    """`if` in place of `while`, in a walk over the groups."""
    call = modules.grouped()(case)

    def walk(x, m_splits):
        counts = m_splits.tolist()
        for i in range(len(counts) - 2):
            if counts[i] == counts[i + 1] == 0:
                counts[i + 1 : i + 3] = counts[i + 2], 0
        return call(x, torch.tensor(counts))

    return walk


def idle_last_expert_forgotten(case):
    """As by a `bincount` with no `minlength`, whose last group goes to the last expert."""
    call = modules.grouped()(case)

    def route(x, m_splits):
        *counts, before, last = m_splits.tolist()
        return call(x, torch.tensor([*counts, *((before, last) if last else (0, before))]))

    return route


FAULTS = {
    "negative_peak_first": (signed_at(0), "quantize"),
    "negative_peak_last": (signed_at(-1), "quantize"),
    "infinity": (losing_infinities, "quantize"),
    "nan_weight": (losing_nan("weight", "weight_t"), "linear"),
    "nan_gradient": (losing_nan("dy", "dy_t"), "linear"),
    "bottom_weight": (
        schemes.linear("weight", "weight_t", decode=without_the_smallest_scale),
        *("linear", "mxfp8"),
    ),
    "bottom_gradient": (
        schemes.linear("dy", "dy_t", decode=without_the_smallest_scale),
        *("linear", "mxfp8"),
    ),
    "vanishing_gradient": (
        modules.norm_linear(schemes.linear("dy", "dy_t", amax=floored)),
        "layernorm_linear",
    ),
    "faint_weight_columns": (in_blocks_of_64("weight"), "layernorm_linear", "mxfp8"),
    "faint_weight_rows": (in_blocks_of_64("weight_t"), "layernorm_linear", "mxfp8"),
    "variance_near_eps": (modules.norm_linear(norm=eps_as_a_floor), "layernorm_linear"),
    "equal_scores": (kernels.attention(softmax=scaled_by_an_unguarded_amax), "attention", "bf16"),
    "last_expert_takes_all": (skipping_one_idle_expert, "grouped_linear"),
    "odd_experts_empty": (idle_last_expert_forgotten, "grouped_linear"),
}


@pytest.mark.slow
@pytest.mark.parametrize("family", FAULTS)
def test_no_other_family_shows_its_fault(family):
    names = [each.name for each in config_of(*FAULTS[family]).inputs.families]
    assert [name for name in names if wrong_tensors(*FAULTS[family], family=name)] == [family]
