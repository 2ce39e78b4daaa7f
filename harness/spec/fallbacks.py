"""The conditions under which a module may leave the compiled graph."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Literal

from quantcheck.harness.spec.axes import NO_FALLBACK
from quantcheck.harness.spec.recipes import Recipe


@dataclass(frozen=True)
class Fallback:
    name: str
    # A regular expression that the subject's error and its warning must contain, in any case.
    reason: str = ""
    # Whether the call or its oracle changes. The name is then one of the op's options.
    is_option: bool = False
    needs_quantization: bool = False
    needs_stateless: bool = False
    excludes: tuple[str, ...] = ()  # variants in which the condition cannot hold
    # The forward pass must then hold less of the device's memory: of any device, or of a GPU.
    saves_memory: Literal["", "anywhere", "on a GPU"] = ""

    def applies_to(self, recipe: Recipe, variant: str) -> bool:
        return self.name == NO_FALLBACK or (
            recipe.trainable
            and variant not in ("inference", *self.excludes)
            and (recipe.quantizes or not self.needs_quantization)
            and not (recipe.stateful and self.needs_stateless)
        )


_OWN_WEIGHTS = ("fp8_weights",)
_OTHER_GEMMS = ("frozen_weight", "no_input_grad", "activation_checkpoint")

_DECLARED = (
    Fallback(NO_FALLBACK),
    # Dynamo's own errors speak of a "debug context".
    Fallback("debug", r"debug\b(?! context)", excludes=_OTHER_GEMMS),
    Fallback(
        "quantized_input",
        "quanti[sz]ed.input|input.*quanti[sz]ed",
        is_option=True,
        needs_quantization=True,
        needs_stateless=True,
        excludes=("autocast",),
    ),
    Fallback("fsdp_group", "fsdp"),
    Fallback("distributed_weights", "distributed.?weight", excludes=_OWN_WEIGHTS),
    Fallback("fp8_output", "fp8.output", is_option=True, needs_quantization=True),
    Fallback("cpu_offload", "offload", saves_memory="on a GPU"),
    Fallback("delayed_wgrad", r"delay\w*.wgrad", excludes=("frozen_weight",)),
    Fallback(
        "weight_caching", "weight.cach|is_first_microbatch", is_option=True, excludes=_OWN_WEIGHTS
    ),
    Fallback(
        "fuse_wgrad_accumulation",
        r"fuse\w*.wgrad|main_grad",
        is_option=True,
        excludes=("frozen_weight", "weight_caching", *_OWN_WEIGHTS),
    ),
    Fallback("non_opaque_quantizer", "opaque", needs_quantization=True, excludes=_OWN_WEIGHTS),
    Fallback("checkpoint", "checkpoint", saves_memory="anywhere"),
    Fallback("gemm_gelu_fusion", "gemm.gelu", needs_quantization=True),
    Fallback(
        "output_buffers",
        "output.buffer|dgrad_out",
        is_option=True,
        excludes=("no_input_grad", "activation_checkpoint"),
    ),
    Fallback("single_grouped_parameter", "single.grouped", excludes=("host_splits", *_OWN_WEIGHTS)),
    Fallback(
        "save_original_input",
        "save.original.input",
        needs_stateless=True,
        excludes=("host_splits",),
    ),
)
FALLBACKS = MappingProxyType({fallback.name: fallback for fallback in _DECLARED})
