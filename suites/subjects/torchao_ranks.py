"""torchao's Float8 layer on several ranks, set up as torchtitan does."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

import quantcheck
from quantcheck.suites.subjects.sharded import adopting, fully_sharded, whole_shape

VARIANTS = ("column_parallel", "row_parallel", "sequence_parallel", "fsdp", "resumed")


def linear(case: quantcheck.Case, config: Any) -> quantcheck.Hooked:
    """Only per-tensor scales have a gather in FP8."""
    from torchao.float8.float8_linear import Float8Linear

    in_fp8, is_fsdp = case.recipe.name == "fp8_current", case.variant in ("fsdp", "resumed")
    out_features, in_features = whole_shape(case, "weight", int(case.variant == "row_parallel"))
    plain = nn.Linear(in_features, out_features, device=case.device, dtype=case.dtype)
    config = replace(config, enable_fsdp_float8_all_gather=in_fp8 and is_fsdp)
    layer = Float8Linear.from_float(plain, config)
    if is_fsdp:
        return fully_sharded(case, layer, layer, _unwrapped, quantized_gathers=in_fp8)
    _parallelize(case, layer, in_fp8)
    hand_back = adopting(case, dict(layer.named_parameters()))
    return quantcheck.Hooked(layer, after_backward=hand_back, quantized_gathers=in_fp8)


def _parallelize(case: quantcheck.Case, layer: nn.Module, in_fp8: bool) -> None:
    from torch.distributed.tensor import Shard, parallel
    from torchao.float8 import float8_tensor_parallel as float8

    style: Any
    if case.variant == "row_parallel":
        style = float8.Float8RowwiseParallel() if in_fp8 else parallel.RowwiseParallel()
    else:
        kind = float8.Float8ColwiseParallel if in_fp8 else parallel.ColwiseParallel
        style = kind(input_layouts=Shard(0) if case.variant == "sequence_parallel" else None)
    parallel.parallelize_module(layer, case.mesh, style)


def _unwrapped(local: Any) -> Tensor:
    values: Tensor = getattr(local, "_tensor", local)
    return values
