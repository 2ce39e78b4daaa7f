"""Whether a module's call can be part of a compiled graph."""

from typing import Any, Protocol

import torch
from torch import Tensor

from quantcheck.reference_impl.distributed import DistributedWeight
from quantcheck.reference_impl.recipes import DelayedScaling, Recipe
from quantcheck.reference_impl.settings import settings
from quantcheck.reference_impl.tensor import QuantizedTensor, wants_gradient


class Gated(Protocol):
    """What the gate asks of a module."""

    @property
    def fsdp_group(self) -> object: ...
    @property
    def delay_wgrad_compute(self) -> bool: ...
    @property
    def fuse_wgrad_accumulation(self) -> bool: ...
    @property
    def compiles_weight_caching(self) -> bool: ...
    @property
    def compiles_delayed_scaling(self) -> bool: ...
    def has_scaling_state(self, recipe: Recipe, device: torch.device) -> bool: ...
    def own_parameters(self) -> list[Tensor]: ...
    def own_unsupported_reason(self, **arguments: Any) -> str | None: ...


def compile_unsupported_reason(
    module: Gated,
    inp: Tensor,
    *,
    is_first_microbatch: bool | None = None,
    fp8_output: bool = False,
    **arguments: Any,
) -> str | None:
    """Why `module(inp, ...)` must run eagerly in the present contexts, or None if it compiles."""
    parameters = module.own_parameters()
    if settings.operand_hook is not None:
        return "debug: a Python hook sees each GEMM operand"
    if any(isinstance(parameter, DistributedWeight) for parameter in parameters):
        return "distributed_weights: the weight is gathered through a process group"
    if isinstance(inp, QuantizedTensor):
        return "quantized_input: the input is a tensor subclass whose gradient is a plain tensor"
    if module.fsdp_group is not None:
        return "fsdp_group: saved activations are sharded between forward and backward"
    if fp8_output and any(wants_gradient(tensor) for tensor in (inp, *parameters)):
        return "fp8_output: the output is a tensor subclass whose gradient is a plain tensor"
    if settings.offload:
        return "cpu_offload: saved activations move to the host between forward and backward"
    if module.delay_wgrad_compute:
        return "delayed_wgrad: the weight gradient waits in a queue for backward_dw()"
    if is_first_microbatch is not None and not module.compiles_weight_caching:
        return "weight_caching: is_first_microbatch keeps quantised weights on the module"
    if module.fuse_wgrad_accumulation:
        return "fuse_wgrad_accumulation: backward writes to weight.main_grad"
    recipe, reason = settings.recipe, module.own_unsupported_reason(**arguments)
    in_a_checkpoint = bool(settings.recorded_scales) or settings.replayed_scales is not None
    is_plain = is_first_microbatch is None and not fp8_output and not in_a_checkpoint
    if not (isinstance(recipe, DelayedScaling) and module.compiles_delayed_scaling and is_plain):
        return reason or recipe_reason(recipe) or _weight_reason(parameters)
    if reason is None and not module.has_scaling_state(recipe, inp.device):
        return "non_opaque_quantizer: delayed scaling has no state: call init_scaling_state first"
    return reason or _weight_reason(parameters)


def recipe_reason(recipe: Recipe | None) -> str | None:
    if recipe is None or recipe.constants is not None:
        return None
    if isinstance(recipe, DelayedScaling):
        return "non_opaque_quantizer: delayed scaling keeps its amax history outside the graph"
    return "non_opaque_quantizer: a custom quantiser is not a compile-time value"


def _weight_reason(parameters: list[Tensor]) -> str | None:
    if any(isinstance(p, QuantizedTensor) and p.quantizer.key is None for p in parameters):
        return "non_opaque_quantizer: a quantised weight has a delayed or a custom quantiser"
    return None
