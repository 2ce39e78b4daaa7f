"""The reference implementation, usable without the harness."""

from quantcheck.reference_impl.autocast import autocast, quantized_model_init
from quantcheck.reference_impl.checkpoint import checkpoint
from quantcheck.reference_impl.distributed import DistributedWeight
from quantcheck.reference_impl.grouped.module import GroupedLinear
from quantcheck.reference_impl.grouped.parallel import ExpertParallel
from quantcheck.reference_impl.llama.config import LLAMAS, LlamaConfig
from quantcheck.reference_impl.llama.conversion import convert_to_fp8, convert_to_nvfp4
from quantcheck.reference_impl.llama.model import Llama, cross_entropy
from quantcheck.reference_impl.llama.pretrained import load_pretrained
from quantcheck.reference_impl.llama.serving import Decoder, calibrate
from quantcheck.reference_impl.llama.training import TRAINING_CONFIGS, TrainingConfig, train
from quantcheck.reference_impl.modules.gate import compile_unsupported_reason
from quantcheck.reference_impl.modules.layernorm_linear import LayerNormLinear
from quantcheck.reference_impl.modules.layernorm_mlp import LayerNormMLP
from quantcheck.reference_impl.modules.linear import Linear
from quantcheck.reference_impl.modules.serving_linear import ServingLinear
from quantcheck.reference_impl.passes.inference.attention_fusion import AttnFusionPass
from quantcheck.reference_impl.passes.inference.base import InductorPass
from quantcheck.reference_impl.passes.inference.manager import PassConfig, PostGradPassManager
from quantcheck.reference_impl.passes.inference.noop import NoOpEliminationPass
from quantcheck.reference_impl.passes.inference.piecewise import piecewise
from quantcheck.reference_impl.passes.training.pipeline import PipelineStage, pipeline_step
from quantcheck.reference_impl.passes.training.recomputation import checkpoint_each
from quantcheck.reference_impl.passes.training.sharding import fully_shard
from quantcheck.reference_impl.passes.training.step import TrainStep
from quantcheck.reference_impl.quantizers.base import Quantizer
from quantcheck.reference_impl.recipes import (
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
from quantcheck.reference_impl.settings import cpu_offload, inspect_operands
from quantcheck.reference_impl.tensor import QuantizedTensor, quantize

__all__ = [
    "LLAMAS",
    "TRAINING_CONFIGS",
    "AttnFusionPass",
    "CustomRecipe",
    "Decoder",
    "DelayedScaling",
    "DistributedWeight",
    "ExpertParallel",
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
    "ServingLinear",
    "TrainStep",
    "TrainingConfig",
    "autocast",
    "calibrate",
    "checkpoint",
    "checkpoint_each",
    "compile_unsupported_reason",
    "convert_to_fp8",
    "convert_to_nvfp4",
    "cpu_offload",
    "cross_entropy",
    "fully_shard",
    "inspect_operands",
    "load_pretrained",
    "piecewise",
    "pipeline_step",
    "quantize",
    "quantized_model_init",
    "train",
]
