"""What the two GEMM ops share. Their operands are quantised already, and they have no backward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Op, Sample, Setting, Work
from quantcheck.harness.ops.dimensions import (
    INPUT_FEATURES,
    OUTPUT_FEATURES,
    TOKENS,
    Dimension,
)
from quantcheck.harness.ops.inputs.families import FOR_KERNELS, Family
from quantcheck.harness.ops.inputs.layouts import TALL, TRANSPOSED, Layout, framed
from quantcheck.harness.ops.signature import OUTPUT, Arg, Sizes
from quantcheck.harness.ops.stored import for_fillers, next_stored, stored_args
from quantcheck.harness.ops.variants import Variant
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.prequantized import GivenOperand
from quantcheck.harness.spec.recipes import Cast, ScaleRule
from quantcheck.harness.spec.subject import Stored

# CUTLASS and DeepGEMM promote every 128 products. cuBLAS does not say, so this leaves it room.
_PROMOTED_EVERY = 512
_SECOND = "the second operand"
_ROLES = {
    "forward": ("input", "weight"),
    "input_gradient": ("grad_output", "weight"),
    "weight_gradient": ("grad_output", "input"),
}
BLOCK_RECIPES = ("fp8_block", "mxfp8", "nvfp4")

INPUT_GRADIENT = Variant("input_gradient", (("product", "input_gradient"),), needs_backward=True)
WEIGHT_GRADIENT = Variant(
    "weight_gradient",
    (("product", "weight_gradient"), ("bias", False)),
    recipes=("bf16", "fp8_current", "fp8_rowwise", *BLOCK_RECIPES),
    shapes="dynamic",
    needs_backward=True,
    real_sizes=True,
)
PADDED = Variant("padded", (("padded", True),), recipes=("fp8_rowwise", *BLOCK_RECIPES))


class GemmOp(Op):
    families: tuple[Family, ...] = FOR_KERNELS
    layouts: tuple[Layout, ...] = (TRANSPOSED, TALL)
    dims: tuple[Dimension, ...] = TOKENS, INPUT_FEATURES, OUTPUT_FEATURES  # of a forward pass
    defaults = Op.defaults | {"product": "forward", "fast_accumulation": False}

    def adjust(self, setting: Setting) -> Setting:
        """How the scales were chosen and the codes rounded no longer matters."""

        def settled(cast: Cast) -> Cast:
            rule = ScaleRule.AMAX if cast.rule is ScaleRule.DELAYED else cast.rule
            return replace(cast, rule=rule, stochastic=False, hadamard=False, propagates_nan=True)

        accumulator = setting.accumulator
        if not self.options(setting)["fast_accumulation"] and accumulator.is_short:
            accumulator = replace(accumulator, promoted_every=_PROMOTED_EVERY)
        recipe = replace(setting.recipe.with_casts(settled), eager_reason=None)
        return Setting(recipe, setting.variant, accumulator)

    def roles(self, setting: Setting) -> tuple[str, str]:
        return _ROLES[self.options(setting)["product"]]

    def casts(self, setting: Setting) -> list[Cast]:
        return [setting.recipe.casts[role] for role in self.roles(setting)]

    def sums_over_tokens(self, setting: Setting) -> bool:
        return bool(self.options(setting)["product"] == "weight_gradient")

    def axes(self, setting: Setting) -> tuple[str, str, str]:
        """M, K and N: what [M, K] and [N, K] give is [M, N]."""
        if self.sums_over_tokens(setting):
            return "outer", "tokens", "inner"
        return "tokens", "inner", "outer"

    def summed(self, setting: Setting) -> dict[str, str]:
        return {_SECOND: self.axes(setting)[1]}

    def operand_args(self, setting: Setting, groups: str = "") -> dict[str, Arg]:
        (m, k, n), casts = self.axes(setting), self.casts(setting)
        first = stored_args("a", f"{m} {k}", casts[0])
        return first | stored_args("b", f"{groups} {n} {k}", casts[1], zeroed=True)

    def arguments(
        self, setting: Setting, sample: Sample, args: tuple[Tensor, ...], *, cached: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return (*self.operands(setting, args), None)[:3], {}

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        flops = 2 * sizes["tokens"] * sizes["inner"] * sizes["outer"]
        written = self.signature(setting).nbytes(OUTPUT, sizes, setting.variant.dtype)
        return Work(flops, 0, sum(tensor.nbytes for tensor in sample.args) + written)

    def operands(self, setting: Setting, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        """From a sample's flat arguments: the two operands, then whatever follows them."""
        rest = iter(tensors)
        both = [next_stored(rest, cast) for cast in self.casts(setting)]
        return *both, *rest

    def flatten(self, setting: Setting, a: Stored, b: Stored) -> tuple[Tensor, ...]:
        if setting.stretched(self.axes(setting)[1]):
            b = for_fillers(b, self.casts(setting)[1])
        tensors = [tensor for tensor in (*a, *b) if tensor is not None]
        return tuple(map(framed, tensors) if self.options(setting).get("padded") else tensors)

    def product(
        self, setting: Setting, a: Stored, b: Stored, bias: Tensor | None = None
    ) -> GemmExpectation:
        first, second = self.casts(setting)
        return setting.gemm(
            setting.suppose("the first operand", GivenOperand(a, first)),
            setting.suppose(_SECOND, GivenOperand(b, second)),
            torch.Size((len(a.data), len(b.data))),
            bias,
        )
