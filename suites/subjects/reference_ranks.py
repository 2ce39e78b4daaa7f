"""The reference's modules on several ranks."""

from types import MappingProxyType
from typing import Any

from torch import nn

import quantcheck
from quantcheck import reference
from quantcheck.reference_impl.recipes import Recipe
from quantcheck.suites.subjects.sharded import fully_sharded, whole_shape

_DENSE = ("column_parallel", "sequence_parallel", "fsdp", "resumed")
VARIANTS = MappingProxyType(
    {
        "linear": (*_DENSE, "row_parallel"),
        "layernorm_linear": _DENSE,
        "layernorm_mlp": _DENSE,
        "grouped_linear": ("expert_parallel",),
    }
)


def module(case: quantcheck.Case, recipe: Recipe | None) -> quantcheck.Hooked:
    is_fsdp, group = case.variant in ("fsdp", "resumed"), case.mesh.get_group()
    built = _experts(case) if case.op == "grouped_linear" else _dense(case, is_fsdp)
    built.init_scaling_state(recipe or "bf16")
    layer = reference.ExpertParallel(built, group) if case.op == "grouped_linear" else built
    shared = group if is_fsdp else None

    def call(*args: Any) -> Any:
        with reference.autocast(recipe is not None, recipe=recipe, amax_reduction_group=shared):
            return layer(*args)

    if is_fsdp:
        return fully_sharded(case, built, call, amax_histories=built.amax_histories)
    for name, given in case.params.items():
        setattr(built, name, given)
    promise = recipe is not None and case.variant == "sequence_parallel"
    return quantcheck.Hooked(call, amax_histories=built.amax_histories, quantized_gathers=promise)


def _experts(case: quantcheck.Case) -> Any:
    sizes = case.options["num_gemms"], *case.params["weight0"].shape[::-1]
    return reference.GroupedLinear(*sizes, use_grouped_tensor=True, **_placed(case))


def _dense(case: quantcheck.Case, is_fsdp: bool) -> Any:
    is_row, arguments = case.variant == "row_parallel", _placed(case)
    if not is_fsdp:
        is_sequence = case.variant == "sequence_parallel"
        arguments |= {"tp_group": case.mesh.get_group(), "sequence_parallel": is_sequence}
    if case.op == "layernorm_mlp":
        sizes = whole_shape(case, "fc1_weight")[::-1]
        return reference.LayerNormMLP(*sizes, set_parallel_mode=not is_fsdp, **arguments)
    kind = reference.Linear if case.op == "linear" else reference.LayerNormLinear
    mode = None if is_fsdp else "row" if is_row else "column"
    return kind(*whole_shape(case, "weight", int(is_row))[::-1], parallel_mode=mode, **arguments)


def _placed(case: quantcheck.Case) -> dict[str, Any]:
    return {"params_dtype": case.dtype, "device": case.device, "init_method": nn.init.zeros_}
