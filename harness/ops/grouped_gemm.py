"""`grouped_gemm`: f(a, b, offsets), where `offsets` holds each group's end, on the device.

Forward and for the input gradient, [M, K] and [G, N, K] give [M, N]. For the weight gradient the
groups lie along the summed dimension: [N, M] and [K, M] give [G, N, K].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Expected, History, Sample, Setting, Work
from quantcheck.harness.ops.dimensions import EXPERTS, Dimension, RealSize, block_of
from quantcheck.harness.ops.gemm_base import (
    BLOCK_RECIPES,
    INPUT_GRADIENT,
    PADDED,
    WEIGHT_GRADIENT,
    GemmOp,
)
from quantcheck.harness.ops.inputs.families import FOR_EXPERTS, FOR_KERNELS
from quantcheck.harness.ops.inputs.layouts import TALL, poisoned
from quantcheck.harness.ops.routing import EXPERT_COUNTS, SMALLEST_GROUP, route, with_groups
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature, Sizes
from quantcheck.harness.ops.stored import cat, draw_unlike, one_of, stack, stacked
from quantcheck.harness.ops.variants import COMMON, Variant, by_name
from quantcheck.harness.oracle.exact import Exactly, Grouped, Stacked
from quantcheck.harness.oracle.verdict import Expectation
from quantcheck.harness.spec.recipes import WHOLE, Cast
from quantcheck.harness.spec.subject import Scaled, Stored


class GroupedGemm(GemmOp):
    name = "grouped_gemm"
    timed_variants = ("fast_accumulation",)
    families = FOR_KERNELS + FOR_EXPERTS
    dims = *GemmOp.dims, EXPERTS
    layouts = (TALL,)
    defaults = GemmOp.defaults | {"num_gemms": 4}
    variants = COMMON | by_name(
        Variant("ragged", ragged=True, recipes=("bf16", "fp8_current", *BLOCK_RECIPES)),
        INPUT_GRADIENT,
        WEIGHT_GRADIENT,
        PADDED,
        Variant("fast_accumulation", (("fast_accumulation", True),), recipes=("fp8_rowwise",)),
        *EXPERT_COUNTS,
    )

    def signature(self, setting: Setting) -> Signature:
        m, _, n = self.axes(setting)
        of_b, of_output = ("", "num_gemms") if self.sums_over_tokens(setting) else ("num_gemms", "")
        offsets = Arg("num_gemms", positions="tokens")
        return Signature(
            args=self.operand_args(setting, of_b) | {"offsets": offsets},
            results={OUTPUT: Arg(f"{of_output} {m} {n}")},
        )

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        block = setting.recipe.alignment
        edge, inner = setting.variant.ragged * block, max(256, 2 * block)
        widest = max(block, setting.recipe.input.block[1])
        outer = 3 * widest if widest > 32 else 160
        return {**super().sizes(setting, tokens), "inner": inner + edge, "outer": outer + edge}

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        return with_groups(call, self.options(setting)["num_gemms"])

    def unit_of(self, setting: Setting, dimension: Dimension) -> int:
        is_grouped = dimension.key == "tokens"
        return block_of(setting.recipe) if is_grouped else super().unit_of(setting, dimension)

    def draw(self, drawing: Drawing) -> Sample:
        setting, family = drawing.setting, drawing.family
        tokens, inner, outer, _ = drawing.sizes.values()
        options, axis = self.options(setting), int(self.sums_over_tokens(setting))
        # No block of scales lies across two groups.
        block = max(1, *(cast.block[axis] for cast in self.casts(setting)[: 1 + axis]))
        unit = min(max(SMALLEST_GROUP, block), tokens)
        spare = unit * (tokens > unit and (axis or options.get("padded", False)))
        turn = self.families.index(family) if family in self.families else 0
        unit = block if setting.variant.ragged else unit
        counts = route(family, options["num_gemms"], tokens - spare, unit, turn, drawing.rng)
        if rows := setting.stretched("tokens"):
            counts, spare = rows.groups, 0

        def parts(second: bool, shapes: Sequence[tuple[int, int]]) -> list[Stored]:
            role, fill = self.roles(setting)[second], (family.input, family.weight)[second]
            return draw_unlike(drawing, role, fill, shapes)

        def joined(second: bool, width: int) -> Stored:
            # An empty group has scales too, and the spare rows are drawn only for their shape.
            lengths = [count or SMALLEST_GROUP for count in (*counts.tolist(), spare)]
            drawn = parts(second, [(width, n) if axis else (n, width) for n in lengths])
            return _join(drawn, [*counts.tolist(), spare], self.casts(setting)[second], axis)

        if axis:
            a, b = joined(False, outer), joined(True, inner)
        else:
            a, b = joined(False, inner), stacked(parts(True, [(outer, inner)] * len(counts)))
        if not setting.recipe.quantizes and options["product"] != "forward":
            # With no quantiser to make a column-wise copy, a backward pass has transposed views.
            b = Scaled(b.data.mT.contiguous().mT)
            a = Scaled(a.data.mT.contiguous().mT) if axis else a
        return Sample((*self.flatten(setting, a, b), counts.cumsum(0).int()))

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        a, b, offsets = self.operands(setting, sample.args)
        axis = int(self.sums_over_tokens(setting))
        shape = torch.Size((*offsets.shape * axis, len(a.data), b.data.shape[-2]))
        casts, ends = self.casts(setting), offsets.tolist()
        spans = [range(start, end) for start, end in zip([0, *ends], ends, strict=False)]
        parts: dict[int, Expectation] = {}
        for group, span in enumerate(spans):
            if span:
                second = one_of(b, group) if not axis else None
                parts[group] = self.product(
                    setting,
                    _part(a, casts[0], group, span, axis),
                    second or _part(b, casts[1], group, span, axis),
                )
        if axis:
            zeros = Exactly(torch.zeros(shape[1:]))
            each = [parts.get(group, zeros) for group in range(len(spans))]
            return Expected({OUTPUT: Stacked(each, shape)})
        counts = [*map(len, spans), shape[0] - ends[-1]]
        return Expected({OUTPUT: Grouped(parts, counts, shape)})

    def specified(self, setting: Setting, sample: Sample, result: Any) -> Any:
        if self.sums_over_tokens(setting) or not isinstance(result, Tensor):
            return result
        return result[: int(sample.args[-1][-1])]

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        flops = 2 * int(sample.args[-1][-1]) * sizes["inner"] * sizes["outer"]
        work, ends = super().work(setting, sizes, sample), sample.args[-1]
        idle = int((ends.diff(prepend=ends.new_zeros(1)) == 0).sum())
        each = (
            0
            if self.sums_over_tokens(setting)
            else self.operands(setting, sample.args)[1].data[0].nbytes
        )
        return Work(flops, 0, work.forward_bytes - idle * each)


def _join(parts: Sequence[Stored], counts: Sequence[int], cast: Cast, axis: int) -> Stored:
    """The last part stands for the rows after the last group, which are poisoned."""

    def joined(field: str, pieces: list[Tensor]) -> Tensor:
        if field == "tensor_scale":
            return stack(pieces[:-1])
        if field != "data" and cast.block[axis] == WHOLE:
            return cat(pieces[:-1], axis)
        pieces[-1] = poisoned(pieces[-1], pieces[-1].shape)
        return cat([piece for piece, count in zip(pieces, counts, strict=True) if count], axis)

    fields = [field for field, tensor in parts[0]._asdict().items() if tensor is not None]
    return type(parts[0])(*(joined(f, [getattr(part, f) for part in parts]) for f in fields))


def _part(joined: Stored, cast: Cast, group: int, span: range, axis: int) -> Stored:
    def cut(field: str, tensor: Tensor) -> Tensor:
        if field == "tensor_scale":
            return tensor[group]
        each = cast.block[axis] if field != "data" else cast.format.packed if axis else 1
        each = 1 if cast.rule.two_level and not axis else each  # it repeats a square block's scale
        if each == WHOLE:
            return tensor.narrow(axis, group, 1)
        return tensor.narrow(axis, span.start // each, len(span) // each)

    return type(joined)(*(cut(f, t) for f, t in joined._asdict().items() if t is not None))
