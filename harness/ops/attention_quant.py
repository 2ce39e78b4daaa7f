"""`attention_quant`: attention, then a static quantiser, which the subject's pass should fuse."""

from dataclasses import replace

import torch
from torch import Tensor

from quantcheck.harness.ops.attention import Attention
from quantcheck.harness.ops.base import Drawing, Expected, GraphPass, History, Op, Sample, Setting
from quantcheck.harness.ops.dimensions import RealSize
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature, Sizes
from quantcheck.harness.ops.variants import Variant, by_name
from quantcheck.harness.oracle.quantized_attention import QuantizedAttention
from quantcheck.harness.spec.axes import BASE
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.formats import E4M3, E5M2, E5M2_FNUZ
from quantcheck.harness.spec.recipes import Cast, Recipe, ScaleRule

_SECOND = "second_output"
_FP8, _BOTH = ("fp8_static",), ("fp8_static", "nvfp4")
_NVFP4_SCALE = 71 * 2.0**-21  # saturates a few of the usual blocks' scales
_PADDING = 7  # tokens, in all calls but those of the first size


# From attention's [tokens, heads, size] to the quantiser's input.


def _view(attended: Tensor) -> Tensor:
    return attended.view(-1, attended.shape[1] * attended.shape[2])


def _flatten(attended: Tensor) -> Tensor:
    return attended.flatten(1)


def _reshape_chain(attended: Tensor) -> Tensor:
    return attended.reshape(-1, attended.shape[2]).reshape(-1).reshape(attended.shape[0], -1)


def _identity_slice(attended: Tensor) -> Tensor:
    return _view(attended[: attended.shape[0], 0:])


def _slice_scatter(attended: Tensor) -> Tensor:
    buffer = attended.new_empty(attended.shape)
    buffer[: attended.shape[0]] = attended
    return _view(buffer)


def _all_but_the_last(attended: Tensor) -> Tensor:
    return _view(attended[0:-1])


def _without_padding(attended: Tensor, real: Tensor) -> Tensor:
    return _view(attended[: real.shape[0]])


def _case(name: str, recipes: tuple[str, ...] = _FP8, **options: object) -> Variant:
    return Variant(name, tuple(options.items()), recipes=recipes, shapes="dynamic", quick=False)


def _static(name: str, **options: object) -> Variant:
    return replace(_case(name, _FP8, **options), needs_static_scale=True)


class AttentionQuant(Attention):
    name = "attention_quant"
    recipes = _BOTH
    has_gemm = False
    graph_pass = GraphPass(matches=lambda options: options["matches"])
    layouts = ()
    passes = Op.passes
    timed_variants = ()
    defaults = Attention.defaults | {
        "fp8_cache": False,
        "matches": 1,
        "between": _view,
        "backends": (True,),  # for each layer: whether its backend can quantise
        "quantizer": "custom_op",
        "format": None,
        "second_user": False,
        "dynamic_scale": False,
    }
    variants = by_name(
        Variant(BASE),
        replace(Attention.variants["float16"], quick=False),
        # Equivalent spellings.
        _case("flatten", between=_flatten),
        _case("reshape_chain", _BOTH, between=_reshape_chain),
        _case("identity_slice", between=_identity_slice),
        _case("slice_scatter", between=_slice_scatter),
        _static("plain_operators", quantizer="multiply"),
        _static("division", quantizer="divide"),
        replace(_case("mixed_backends", _BOTH, backends=(True, False)), quick=True),
        # Near misses.
        _case("second_user", _BOTH, matches=0, second_user=True),
        _static("dynamic_scale", matches=0, dynamic_scale=True),
        _static("other_dtype", matches=0, format="e5m2"),
        _case("unsupported_backend", _BOTH, matches=0, backends=(False,)),
        _case("all_but_the_last_token", matches=0, between=_all_but_the_last),
        _case("coinciding_sizes", matches=0, between=_without_padding, needs_marked_shapes=True),
    )

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        if self.options(setting)["between"] in (_all_but_the_last, _without_padding):
            raise Unsupported(f"the variant {setting.variant.name} has sizes of its own")
        return super().judgeable(setting, call)

    def refusal(self, recipe: Recipe) -> str | None:
        cast = recipe.input
        if recipe.name in _BOTH or (cast.rule is ScaleRule.STATIC and cast.format.has_nan):
            return None
        return "its input must be FP8 with a static scale"

    def adjust(self, setting: Setting) -> Setting:
        cast = replace(setting.recipe.input, hadamard=False)
        if self.options(setting)["format"] and cast.rule is ScaleRule.STATIC:
            cast = replace(cast, format=E5M2 if cast.format is E4M3 else E5M2_FNUZ, limit=None)
        recipe = replace(setting.recipe, input=cast, weight=cast, grad_output=None)
        return replace(setting, recipe=recipe)

    def scales(self, setting: Setting) -> dict[str, float]:
        static = setting.recipe.input.rule is ScaleRule.STATIC
        return {"output": self.output_scale if static else _NVFP4_SCALE}

    def signature(self, setting: Setting) -> Signature:
        options, args = self.options(setting), dict(super().signature(setting).args)
        if options["between"] is _without_padding:
            args["real"] = Arg("tokens")
        rows = "all_but_one" if options["between"] is _all_but_the_last else "tokens"
        results = {OUTPUT: Arg(f"{rows} width", dtype=setting.recipe.input.format)}
        if options["second_user"] or len(options["backends"]) > 1:
            results[_SECOND] = Arg("tokens ...")
        return Signature(args=args, results=results)

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        sizes = super().sizes(setting, tokens)
        return {**sizes, "all_but_one": sizes["tokens"] - 1}

    def draw(self, drawing: Drawing) -> Sample:
        sample, tokens = super().draw(drawing), drawing.sizes["tokens"]
        if "real" not in drawing.signature.args:
            return sample
        real = tokens - _PADDING * (tokens != drawing.setting.token_counts[0])
        return Sample((*sample.args, torch.zeros(real)))

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        options, attended = self.options(setting), self.attended(setting, sample)
        cast, scale = setting.recipe.input, self.scales(setting)["output"]
        rows = len(options["between"](sample.args[0].contiguous(), *sample.args[5:]))
        static = None if options["dynamic_scale"] else scale
        quantized = QuantizedAttention(attended, cast, static, rows)
        return Expected(
            {OUTPUT: quantized, _SECOND: attended if options["second_user"] else quantized}
        )

    def _cast(self, setting: Setting, name: str) -> Cast:
        return Cast(setting.variant.dtype, ScaleRule.NONE)
