"""`moe`: f(x, gate_up, down, expert_ids, routing_weights), on weights already quantised."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import Drawing, Expected, History, Op, Sample, Setting, Work
from quantcheck.harness.ops.chain_builder import ChainBuilder
from quantcheck.harness.ops.dimensions import EXPERTS, FEATURES, OUTPUT_FEATURES, TOKENS
from quantcheck.harness.ops.inputs.families import FLOORS, FOR_MIXTURES, GAUSSIAN
from quantcheck.harness.ops.inputs.layouts import TRANSPOSED
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature, Sizes
from quantcheck.harness.ops.stored import (
    draw_unlike,
    for_fillers,
    next_stored,
    one_of,
    stacked,
    stored_args,
)
from quantcheck.harness.ops.variants import COMMON, PAST_INT32, Variant, by_name
from quantcheck.harness.oracle.chain.activations import ACTIVATIONS, Activation
from quantcheck.harness.oracle.chain.graph import Constant, Node
from quantcheck.harness.oracle.chain.mixture import Mixture
from quantcheck.harness.oracle.prequantized import GivenOperand
from quantcheck.harness.spec.axes import BASE
from quantcheck.harness.spec.recipes import GIVEN_RULES, RECIPES, WHOLE, Cast, Recipe, ScaleRule
from quantcheck.harness.spec.subject import Stored

_USUAL = ("w8a8_fp8", "w8a8_fp8_block")
_SECOND_SCALE = 19 / 64  # of a static one, as a share of the first


def _variant(name: str, *, quick: bool = False, **options: object) -> Variant:
    return Variant(name, tuple(options.items()), recipes=_USUAL, quick=quick)


class Moe(Op):
    name = "moe"
    families = FOR_MIXTURES
    dims = (
        TOKENS,
        FEATURES,
        replace(OUTPUT_FEATURES, name="hidden features", usual=1),
        replace(EXPERTS, key="experts"),
    )
    layouts = (TRANSPOSED,)
    recipes = (
        *("bf16", "fp8_current", "fp8_static", "mxfp8", "nvfp4_torchao"),
        *(name for name in RECIPES if name.startswith(("w8", "w4"))),
    )
    defaults = Op.defaults | {"experts": 4, "top_k": 2, "activation": "swiglu"}
    variants = by_name(
        Variant(BASE),
        PAST_INT32,
        *(replace(COMMON[name], recipes=_USUAL) for name in ("float16", "ragged")),
        _variant("one_token", quick=True, one_token=True),
        _variant("top_1", top_k=1),
        _variant("many_experts", experts=64, top_k=8),
        _variant("unrouted", quick=True, unrouted=True),
        *(_variant(name, activation=name) for name in ("geglu", "clamped_swiglu", "srelu")),
    )

    def refusal(self, recipe: Recipe) -> str | None:
        if recipe.stateful:
            return "delayed scaling needs a backward pass"
        if recipe.input.block[0] not in (1, WHOLE):
            return "a block of its input must not span some of the tokens"
        return None

    def adjust(self, setting: Setting) -> Setting:
        """Each expert's weights have scales of their own."""
        weight = setting.recipe.weight
        rule = ScaleRule.AMAX if weight.rule in GIVEN_RULES else weight.rule
        weight = replace(weight, rule=rule, static_scale=None, propagates_nan=True)
        return replace(setting, recipe=replace(setting.recipe, weight=weight, grad_output=None))

    def activation(self, setting: Setting) -> Activation:
        return ACTIVATIONS[self.options(setting)["activation"]]

    def scales(self, setting: Setting) -> dict[str, float]:
        scale = setting.recipe.input.static_scale
        return {"input": scale, "hidden": scale * _SECOND_SCALE} if scale else {}

    def signature(self, setting: Setting) -> Signature:
        cast, parts = setting.recipe.weight, self.activation(setting).parts
        return Signature(
            args={"input": Arg("tokens inner")}
            | stored_args("gate_up", f"experts {parts}*outer inner", cast, zeroed=True)
            | stored_args("down", "experts inner outer", cast, zeroed=True)
            | dict.fromkeys(("expert_ids", "routing_weights"), Arg("tokens top_k")),
            results={OUTPUT: Arg("tokens inner")},
        )

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        options = self.options(setting)
        sizes = super().sizes(setting, 1 if options.get("one_token") else tokens)
        # A block of a weight's scales cannot lie across its two halves.
        unit = max(1, setting.recipe.weight.block[0])
        return {**sizes, "outer": -(-sizes["outer"] // unit) * unit, "top_k": options["top_k"]}

    def draw(self, drawing: Drawing) -> Sample:
        setting, family, sizes = drawing.setting, drawing.family, drawing.sizes
        x = drawing.values("input", family.input).to(setting.dtype)
        fills = {"gate_up": family.weight, "down": family.weight}
        if family == FLOORS:  # so that what the first quantiser did still shows after the second
            gain = GAUSSIAN.weight.gain / (setting.recipe.input.floor or 1.0)
            fills = {"gate_up": replace(GAUSSIAN.weight, gain=gain), "down": GAUSSIAN.weight}
        weights: list[Tensor] = []
        for name, fill in fills.items():
            arg = drawing.signature.args[f"{name}.data"]
            experts, rows, columns = arg.shape(sizes)
            stored = stacked(draw_unlike(drawing, "weight", fill, [(rows, columns)] * experts))
            if setting.stretched(arg.dims.split()[-1]):
                stored = for_fillers(stored, setting.recipe.weight)
            weights += (each for each in stored if each is not None)
        ids = self._routed(drawing)
        # They do not sum to 1, and every dtype holds them.
        routing_weights = torch.randint(16, 256, ids.shape, generator=drawing.rng) / 256
        routing_weights[1::8] /= 2**7  # as a softmax's smallest
        routing_weights[2::8] *= 4  # as under a routed scaling factor
        return Sample((x, *weights, ids.int(), routing_weights))

    def arguments(
        self, setting: Setting, sample: Sample, args: tuple[Tensor, ...], *, cached: bool
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return _grouped(setting.recipe.weight, args), {}

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        cast, scales = (setting.drawn or setting).recipe.weight, self.scales(setting)
        x, gate_up, down, expert_ids, routing_weights = _grouped(cast, sample.args)
        builder = ChainBuilder(setting, history)
        mixture = Mixture(builder.arithmetic, expert_ids.long())

        def layer(name: str, source: Node, scale: str, weights: Stored) -> Node:
            of_input = replace(setting.recipe.input, static_scale=scales.get(scale))
            copy = builder.arithmetic.copy(f"{name}_input", source, of_input, (), columnwise=False)
            return mixture.gemm(
                name,
                copy,
                lambda expert: GivenOperand(one_of(weights, expert), cast),
                by_token=weights is gate_up,
            )

        activation = replace(self.activation(setting), own=sample.spelling)
        first = layer("gate_up", Constant(x), "input", gate_up)
        second = layer("down", activation.forward(builder.arithmetic, first)[0], "hidden", down)
        output = mixture.combined(second, routing_weights)
        return Expected(builder.expect({OUTPUT: (output, x.shape)}))

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        each = (self.activation(setting).parts + 1) * sizes["inner"] * sizes["outer"]
        x, *weights, ids, _ = sample.args
        used = len(ids[ids >= 0].unique())
        moved = 2 * x.nbytes + sum(tensor.nbytes for tensor in weights) * used // sizes["experts"]
        return Work(2 * each * int((ids >= 0).sum()), 0, moved)

    def _routed(self, drawing: Drawing) -> Tensor:
        """Each expert that the family uses gets tokens. The others get what those cannot take."""
        tokens, experts, top_k = map(drawing.sizes.__getitem__, ("tokens", "experts", "top_k"))
        used, rng = torch.arange(experts)[slice(*drawing.family.experts)], drawing.rng
        scores = torch.rand(tokens, experts, generator=rng)
        scores[:, used] += 1 + torch.rand(len(used), generator=rng)  # so that some get very little
        scores[torch.arange(tokens)[: len(used)], used[:tokens]] = torch.inf
        ids = scores.topk(min(top_k, experts)).indices
        if self.options(drawing.setting).get("unrouted"):
            dropped = torch.rand(ids.shape, generator=rng) < 1 / 4
            dropped[-2:-1], dropped[0, 0] = True, False
            ids[dropped] = -1
        return ids


def _grouped(cast: Cast, args: Sequence[Tensor]) -> tuple[Any, ...]:
    rest = iter(args)
    return next(rest), next_stored(rest, cast), next_stored(rest, cast), *rest
