"""The ops: the built-in ones, in the order of plans and reports, and a subject's own."""

import functools
from dataclasses import replace
from types import MappingProxyType

from quantcheck.harness.ops.attention import Attention
from quantcheck.harness.ops.attention_quant import AttentionQuant
from quantcheck.harness.ops.base import Op
from quantcheck.harness.ops.declared import DeclaredOp
from quantcheck.harness.ops.fused_quantizers import ACTIVATION_QUANT, NORM_QUANT
from quantcheck.harness.ops.gemm import Gemm
from quantcheck.harness.ops.grouped_gemm import GroupedGemm
from quantcheck.harness.ops.grouped_linear import GroupedLinear
from quantcheck.harness.ops.layernorm import LayerNormLinear, LayerNormMLP
from quantcheck.harness.ops.linear import Linear
from quantcheck.harness.ops.moe import Moe
from quantcheck.harness.ops.paged_attention import PagedAttention
from quantcheck.harness.ops.quantize import Quantize
from quantcheck.harness.ops.train_step import TrainStep
from quantcheck.harness.spec.subject import Subject, declared_ops

_BUILT_IN: tuple[Op, ...] = (
    *(Quantize(), Linear(), LayerNormLinear(), LayerNormMLP(), GroupedLinear()),
    *(Gemm(), GroupedGemm(), Attention(), TrainStep(), AttentionQuant()),
    *(DeclaredOp(replace(each, identity=each.name)) for each in (NORM_QUANT, ACTIVATION_QUANT)),
    *(PagedAttention(), Moe()),
)
OPS = MappingProxyType({op.name: op for op in _BUILT_IN})
_declared = functools.cache(DeclaredOp)  # the same one each time, since inputs are cached by op


def own_ops(subject: Subject) -> dict[str, DeclaredOp]:
    return {name: _declared(each) for name, each in declared_ops(subject).items()}


def ops_of(*subjects: Subject) -> dict[str, Op]:
    """The built-in ones, and then theirs. Of two with one name, the later subject's counts."""
    return OPS | {name: op for each in subjects for name, op in own_ops(each).items()}
