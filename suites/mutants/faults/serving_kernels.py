"""Faults in a server's kernels: fused quantisers, paged attention and mixtures of experts."""

from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.mutant import Mutant
from quantcheck.suites.mutants.plain import experts, fused_quantizers, paged

_OUTPUT = r"\(output\)"


def _first_features(total: Tensor, eps: float) -> Tensor:
    return fused_quantizers.rms(total[:, :8192], eps)


def _in_sequence(entries: Tensor) -> Tensor:
    return (entries[0] + torch.arange(len(entries), device=entries.device)).long() % 61


def _renormalised(rows: Tensor, weights: Tensor) -> Tensor:
    return experts.weighted_sum(rows, weights / weights.sum(dim=1, keepdim=True))


def _pruned(rows: Tensor, weights: Tensor) -> Tensor:
    return experts.weighted_sum(rows, weights * (weights > 0.01))


MUTANTS = (
    Mutant(
        "eps_outside_the_root",
        controls.NORM_QUANT,
        fused_quantizers.norm(rms=lambda total, eps: fused_quantizers.rms(total, 0.0) + eps),
        r"\[tiny\]",
    ),
    Mutant(
        "residual_not_summed",
        controls.NORM_QUANT,
        fused_quantizers.norm(kept=lambda x, total: x),
        r"\(residual\)",
    ),
    Mutant(
        "amax_before_the_weight",
        controls.NORM_QUANT,
        fused_quantizers.norm(measures_before_weight=True),
        r"\[gaussian\]",
    ),
    Mutant(
        "variance_of_one_tile",
        controls.NORM_QUANT,
        fused_quantizers.norm(rms=_first_features),
        r"\[16,448 features\]",
        variant="base",
    ),
    Mutant(
        "fused_beside_a_second_user",
        controls.NORM_FUSION,
        fused_quantizers.fusing(fused_quantizers.with_a_second_norm),
        "expected 0",
        check="structure",
        mode="default",
    ),
    Mutant(
        "gate_and_up_swapped",
        controls.ACTIVATION_QUANT,
        fused_quantizers.gated(fused_quantizers.swapped_halves),
        r"\[gaussian\]",
    ),
    Mutant(
        "groups_span_the_row",
        controls.ACTIVATION_QUANT,
        fused_quantizers.gated(block=(1, 0)),
        r"\[gaussian\]",
        cause="granularity",
        operands="input",
    ),
    Mutant(
        "gate_clamped_from_below",
        controls.CLAMPED_QUANT,
        fused_quantizers.gated(experts.clamped_swiglu(lowest_gate=-7)),
        r"\[far_negative_tail\]",
    ),
    Mutant("finite_mask", controls.PAGED, paged.paged(masked=-1e4), r"\[scores_beyond_a_mask\]"),
    Mutant(
        "pages_taken_as_consecutive", controls.PAGED, paged.paged(pages_of=_in_sequence), _OUTPUT
    ),
    Mutant(
        "only_two_tiles_of_queries",
        controls.PAGED,
        paged.paged(most_queries=128),
        r"\[1,025 new tokens in a sequence\]",
        cause="unwritten",
        variant="prefill",
    ),
    Mutant(
        "values_under_the_keys_scale",
        controls.PAGED,
        paged.paged(written_with="key"),
        r"\(value_cache\)",
    ),
    Mutant(
        "padding_written_to_the_cache",
        controls.PAGED,
        paged.paged(is_written=lambda slots: slots >= -1),
        "only the given slots",
        variant="padded",
    ),
    Mutant(
        "window_one_too_wide",
        controls.PAGED,
        paged.paged(wider=1),
        _OUTPUT,
        variant="sliding_window",
    ),
    Mutant(
        "sinks_of_other_heads",
        controls.PAGED,
        paged.paged(sinks=lambda sinks: sinks.view(2, -1).t().flatten()),
        _OUTPUT,
        variant="sinks",
    ),
    Mutant(
        "soft_cap_as_a_clamp",
        controls.PAGED,
        paged.paged(capped=lambda scores, cap: scores.clamp(-cap, cap)),
        _OUTPUT,
        variant="soft_cap",
    ),
    Mutant(
        "experts_with_erf_gelu",
        controls.GEGLU_MOE,
        experts.mixture(activation=experts.geglu("none")),
        r"\[negative_tail\]",
    ),
    Mutant(
        "routing_weights_renormalised",
        controls.MOE,
        experts.mixture(combine=_renormalised),
        _OUTPUT,
    ),
    Mutant(
        "small_routing_weights_dropped", controls.MOE, experts.mixture(combine=_pruned), _OUTPUT
    ),
    Mutant(
        "unrouted_to_the_last_expert",
        controls.MOE,
        experts.mixture(routed=lambda ids: ids % 4),
        _OUTPUT,
    ),
    Mutant(
        "first_experts_scales", controls.MOE, experts.mixture(scales_of=lambda expert: 0), _OUTPUT
    ),
    Mutant(
        "hidden_under_the_inputs_scale",
        controls.MOE,
        experts.mixture(hidden_scale="input"),
        _OUTPUT,
    ),
    Mutant(
        "hidden_unquantised",
        controls.MOE,
        experts.mixture(hidden_scheme=lambda scheme: replace(scheme, quantizes=False)),
        _OUTPUT,
        cause="unquantised",
        operands="down_input",
    ),
)
