"""The reference implementation, usable without the harness."""

from reference_impl.autocast import autocast, quantized_model_init
from reference_impl.checkpoint import checkpoint
from reference_impl.distributed import DistributedWeight
from reference_impl.modules.gate import compile_unsupported_reason
from reference_impl.modules.grouped_linear import GroupedLinear
from reference_impl.modules.layernorm_linear import LayerNormLinear
from reference_impl.modules.layernorm_mlp import LayerNormMLP
from reference_impl.modules.linear import Linear
from reference_impl.quantizers.base import Quantizer
from reference_impl.recipes import (
    CustomRecipe,
    DelayedScaling,
    Float8BlockScaling,
    Float8CurrentScaling,
    Float8RowwiseScaling,
    Float8StaticScaling,
    Format,
    MXFP8BlockScaling,
    NVFP4BlockScaling,
)
from reference_impl.settings import cpu_offload, inspect_operands
from reference_impl.tensor import QuantizedTensor, quantize

__all__ = [
    "CustomRecipe",
    "DelayedScaling",
    "DistributedWeight",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Float8StaticScaling",
    "Format",
    "GroupedLinear",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "QuantizedTensor",
    "Quantizer",
    "autocast",
    "checkpoint",
    "compile_unsupported_reason",
    "cpu_offload",
    "inspect_operands",
    "quantize",
    "quantized_model_init",
]
