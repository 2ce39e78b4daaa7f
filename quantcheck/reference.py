"""The reference implementation, usable without the harness."""

from reference_impl.autocast import autocast, quantized_model_init
from reference_impl.checkpoint import checkpoint
from reference_impl.distributed import DistributedWeight
from reference_impl.llama.config import LLAMAS, LlamaConfig
from reference_impl.llama.conversion import convert_to_fp8
from reference_impl.llama.model import Llama, cross_entropy
from reference_impl.llama.pretrained import load_pretrained
from reference_impl.llama.serving import Decoder, calibrate
from reference_impl.llama.training import TRAINING_CONFIGS, TrainingConfig, train
from reference_impl.modules.gate import compile_unsupported_reason
from reference_impl.modules.grouped_linear import GroupedLinear
from reference_impl.modules.layernorm_linear import LayerNormLinear
from reference_impl.modules.layernorm_mlp import LayerNormMLP
from reference_impl.modules.linear import Linear
from reference_impl.passes.inference.attention_fusion import AttnFusionPass
from reference_impl.passes.inference.base import InductorPass
from reference_impl.passes.inference.manager import PassConfig, PostGradPassManager
from reference_impl.passes.inference.noop import NoOpEliminationPass
from reference_impl.passes.inference.piecewise import piecewise
from reference_impl.passes.training.pipeline import PipelineStage, pipeline_step
from reference_impl.passes.training.step import TrainStep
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
    "LLAMAS",
    "TRAINING_CONFIGS",
    "AttnFusionPass",
    "CustomRecipe",
    "Decoder",
    "DelayedScaling",
    "DistributedWeight",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Float8RowwiseScaling",
    "Float8StaticScaling",
    "Format",
    "GroupedLinear",
    "InductorPass",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "Llama",
    "LlamaConfig",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "NoOpEliminationPass",
    "PassConfig",
    "PipelineStage",
    "PostGradPassManager",
    "QuantizedTensor",
    "Quantizer",
    "TrainStep",
    "TrainingConfig",
    "autocast",
    "calibrate",
    "checkpoint",
    "compile_unsupported_reason",
    "convert_to_fp8",
    "cpu_offload",
    "cross_entropy",
    "inspect_operands",
    "load_pretrained",
    "piecewise",
    "pipeline_step",
    "quantize",
    "quantized_model_init",
    "train",
]
