"""`gemm`: f(a, b, bias) = a @ b.T + bias, for `Scaled` operands of [M, K] and [N, K]."""

import math
from dataclasses import replace

from quantcheck.harness.ops.base import Drawing, Expected, History, Sample, Setting
from quantcheck.harness.ops.dimensions import Dimension, RealSize
from quantcheck.harness.ops.gemm_base import (
    BLOCK_RECIPES,
    INPUT_GRADIENT,
    PADDED,
    WEIGHT_GRADIENT,
    GemmOp,
)
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature, Sizes
from quantcheck.harness.ops.stored import draw_operand
from quantcheck.harness.ops.variants import COMMON, Variant, by_name

_LONG = ("sizes", (64, 4096, 96))
_ODD_ROWS = 3  # rows need no alignment, so the ragged variant has this many fewer
_WITHOUT_BLOCKS = ("fp8_current", "fp8_rowwise")


class Gemm(GemmOp):
    name = "gemm"
    timed_variants = ("fast_accumulation",)
    defaults = GemmOp.defaults | {"bias": True}
    variants = COMMON | by_name(
        Variant("ragged", ragged=True, recipes=(*_WITHOUT_BLOCKS, *BLOCK_RECIPES)),
        Variant("no_bias", (("bias", False),)),
        INPUT_GRADIENT,
        WEIGHT_GRADIENT,
        PADDED,
        Variant("one_token", (("sizes", (1, 256, 512)),), quick=False),
        Variant("long_sum", (_LONG,), recipes=("mxfp8", "fp8_block", "fp8_current")),
        Variant("fast_accumulation", (_LONG, ("fast_accumulation", True)), recipes=_WITHOUT_BLOCKS),
        # Here shapes cannot tell a scale grid from its transpose, nor from the other operand's.
        Variant("square_grid", (("sizes", (256, 256, 256)),), recipes=("fp8_rowwise", "fp8_block")),
        Variant(
            "square_row_grid",
            (*WEIGHT_GRADIENT.options, ("square_rows", 16)),
            recipes=BLOCK_RECIPES,
            quick=False,
            needs_backward=True,
        ),
    )

    def signature(self, setting: Setting) -> Signature:
        m, _, n = self.axes(setting)
        bias = {"bias": Arg(n)} if self.options(setting)["bias"] else {}
        return Signature(args=self.operand_args(setting) | bias, results={OUTPUT: Arg(f"{m} {n}")})

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        options, edge = self.options(setting), setting.variant.ragged * setting.recipe.alignment
        usual, inner, outer = options.get("sizes", (setting.token_counts[0], 256, 512))
        whole = max(256, 2 * setting.recipe.alignment) // 256  # so that there are two blocks
        inner, outer = (n * whole + edge for n in (inner, outer))
        if rows := options.get("square_rows"):
            usual, inner, outer = rows * (setting.recipe.input.block[1] or rows), rows, rows
        tokens = (tokens or usual) - _ODD_ROWS * setting.variant.ragged
        return {"tokens": tokens, "inner": inner, "outer": outer}

    def real_sizes(self, setting: Setting) -> list[RealSize]:
        first, *others = super().real_sizes(setting)
        rows, *columns = first.dimensions
        rows = replace(rows, tail=rows.tail - _ODD_ROWS * setting.variant.ragged)
        return [replace(first, dimensions=(rows, *columns)), *others]

    def unit_of(self, setting: Setting, dimension: Dimension) -> int:
        is_free = dimension.key == "tokens" and not self.sums_over_tokens(setting)
        return 1 if is_free else super().unit_of(setting, dimension)

    def draw(self, drawing: Drawing) -> Sample:
        setting, family = drawing.setting, drawing.family
        m, k, n = (drawing.sizes[axis] for axis in self.axes(setting))
        first, second = self.roles(setting)
        a = draw_operand(drawing, first, family.input, (m, k))
        b = draw_operand(drawing, second, family.weight, (n, k))
        if "bias" not in drawing.signature.args:
            return Sample(self.flatten(setting, a, b))
        product = drawing.gain(family.input) * drawing.gain(family.weight) * math.sqrt(k)
        bias = drawing.bias("bias", product).to(setting.dtype)
        return Sample((*self.flatten(setting, a, b), bias))

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        return Expected({OUTPUT: self.product(setting, *self.operands(setting, sample.args))})
