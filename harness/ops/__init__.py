"""The ops. A new one is a subclass of `Op`, listed here."""

from types import MappingProxyType

from harness.ops.attention import Attention
from harness.ops.attention_quant import AttentionQuant
from harness.ops.base import Op
from harness.ops.gemm import Gemm
from harness.ops.grouped import GroupedLinear
from harness.ops.grouped_gemm import GroupedGemm
from harness.ops.linear import Linear
from harness.ops.normed import LayerNormLinear, LayerNormMLP
from harness.ops.quantize import Quantize
from harness.ops.train_step import TrainStep

_DECLARED = (
    Quantize(),
    Linear(),
    LayerNormLinear(),
    LayerNormMLP(),
    GroupedLinear(),
    Gemm(),
    GroupedGemm(),
    Attention(),
    TrainStep(),
    AttentionQuant(),
)
OPS: MappingProxyType[str, Op] = MappingProxyType({op.name: op for op in _DECLARED})
VARIANTS = tuple(dict.fromkeys(name for op in OPS.values() for name in op.variants))
