"""`train_step`: f(tokens, targets) gives a small Llama's loss, and its parameters' gradients."""

from collections.abc import Mapping
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.ops.base import (
    Drawing,
    Expected,
    History,
    Op,
    Options,
    Sample,
    Setting,
    WholeModel,
    Work,
)
from quantcheck.harness.ops.dimensions import (
    EXPERTS,
    MANY_FEATURES,
    TOKENS,
    Dimension,
    RealSize,
    zero,
)
from quantcheck.harness.ops.inputs import families
from quantcheck.harness.ops.inputs.families import Family
from quantcheck.harness.ops.layer_verdicts import expectations, expectations_on_ranks
from quantcheck.harness.ops.signature import OUTPUT, Arg, Signature, Sizes
from quantcheck.harness.ops.variants import FSDP, Variant, by_name
from quantcheck.harness.oracle.llama import GROUP_ALIGNMENT, Model, Repeats
from quantcheck.harness.spec.axes import BASE
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.recipes import Recipe
from quantcheck.harness.spec.workloads import TRAIN

_LENGTH = 64  # of each sequence
_QUANTIZED = ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")
_WEIGHT_GAIN = 3.0  # so that attention is neither flat nor one-hot
_PER_TENSOR = ("fp8_current",)
_IDLE_EXPERTS = families.FOR_EXPERTS[:2]
_SEQUENCES = replace(TOKENS, tail=_LENGTH, block=_LENGTH)
# Past 256, bfloat16 cannot hold a position, and a rounded frequency has turned too far.
_POSITIONS = Dimension("tokens in a sequence", "tokens", 512, _LENGTH)
_STREAM = Dimension("features", "dim", MANY_FEATURES, _LENGTH, _LENGTH)
_HIDDEN = replace(_STREAM, name="hidden features", key="hidden")
_VOCABULARY = replace(_SEQUENCES, name="words", key="vocabulary")
_EXPERTS = replace(EXPERTS, key="experts")
_NARROW = (("dim", 64), ("heads", 4), ("key_value_heads", 2), ("hidden", 64), ("vocabulary", 96))


def _quantized_layers(options: Options) -> list[str]:
    return [f"layers.{index}.{name}" for index in range(options["layers"]) for name in _QUANTIZED]


def _checkpoints(options: Options) -> list[list[str]]:
    blocks = range(options["layers"] if options["activation_checkpoint"] else 0)
    return [[f"layers.{index}.{name}" for name in _QUANTIZED] for index in blocks]


def _probed_layers(options: Options) -> list[str]:
    routers = [f"layers.{i}.mlp.router" for i in range(options["layers"]) if options["experts"]]
    return [*_quantized_layers(options), *routers] if options["probed"] else []


def _rows(options: Options, layer: str, tokens: int, results: Mapping[str, Any]) -> list[int]:
    router = results.get(f"{layer.rpartition('.')[0]}.router")
    if router is None or router.output is None:
        return [tokens]
    chosen = router.output.cpu().topk(options["active_experts"]).indices.flatten()
    counts: list[int] = chosen.bincount(minlength=options["experts"]).tolist()
    return [count + -count % GROUP_ALIGNMENT for count in counts]


class TrainStep(Op):
    name = "train_step"
    families = (
        families.GAUSSIAN,
        replace(families.UNLIKE_BLOCKS, weight=families.GAUSSIAN.weight),
        families.ZERO_WEIGHT,
    )
    layouts = ()
    recipes = ("bf16", "fp8_current", "fp8_rowwise", "mxfp8", "nvfp4")
    dims = _SEQUENCES, _STREAM, _HIDDEN, _VOCABULARY, _EXPERTS
    model = WholeModel(_quantized_layers, _probed_layers, _rows, _checkpoints)
    passes = MappingProxyType({TRAIN: "unprobed"})  # a probe copies what it sees
    # No two widths alike, so that no mix-up of axes goes unseen.
    defaults = Op.defaults | {
        "dim": 64,
        "layers": 1,
        "heads": 6,
        "key_value_heads": 2,
        "head_size": 16,
        "hidden": 128,
        "vocabulary": 224,
        "norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "rope_scaling": (8.0, 1.0, 4.0, 128),  # a short context, so that the scaling shows
        "experts": 0,
        "active_experts": 2,
        "stages": 1,
        "probed": True,
        "activation_checkpoint": False,
    }
    variants = by_name(
        Variant(BASE),
        Variant(
            "experts",
            (("experts", 4),),
            recipes=("mxfp8",),
            real_sizes=True,
            families=_IDLE_EXPERTS,
        ),
        Variant("two_layers", (("layers", 2),), recipes=("fp8_rowwise",), quick=False),
        Variant("pipeline", (("layers", 2), ("stages", 2)), recipes=_PER_TENSOR, quick=False),
        Variant("frozen_weight", frozen_weight=True, recipes=_PER_TENSOR, quick=False),
        Variant("unprobed", (("probed", False),), recipes=_PER_TENSOR, quick=False),
        Variant(
            "activation_checkpoint",
            (("layers", 2), ("activation_checkpoint", True)),
            recipes=("fp8_current", "nvfp4"),
            quick=False,
        ),
        Variant(
            "nearest_rounding",
            recipes=("nvfp4",),
            quick=False,
            nearest_rounding=True,
            real_sizes=True,
        ),
        replace(FSDP, recipes=("fp8_current", "mxfp8")),
    )

    @property
    def timed_dims(self) -> tuple[Dimension, ...]:
        heads = (Dimension(key, key, 0) for key in ("heads", "key_value_heads", "head_size"))
        return *self.dims[:4], *heads

    def unit_of(self, setting: Setting, dimension: Dimension) -> int:
        if dimension.key == "tokens":
            return _LENGTH
        return GROUP_ALIGNMENT if dimension.key in ("dim", "hidden", "head_size") else 1

    def judgeable(self, setting: Setting, call: RealSize) -> RealSize:
        """Under stochastic rounding, equal sequences get unequal gradients."""
        return call.whole("tokens") if setting.recipe.stochastic else call

    def refusal(self, recipe: Recipe) -> str | None:
        casts = recipe.casts.values() if recipe.quantizes else ()
        if not recipe.trainable or recipe.stateful:
            return "it needs a grad_output, and no delayed scale"
        if recipe.alignment > GROUP_ALIGNMENT or any(cast.format.bits > 8 for cast in casts):
            return (
                f"its operands must have at most eight bits, in blocks of up to {GROUP_ALIGNMENT}"
            )
        return None

    def signature(self, setting: Setting) -> Signature:
        options, fillers = self.options(setting), {"dim": zero}
        experts, norm = "experts" if options["experts"] else "", Arg("dim")
        block = {
            "attention_norm": norm,
            "attention.qkv": Arg("qkv dim", role="weight", fillers=fillers),
            "attention.out": Arg("dim width", role="weight", fillers=fillers),
            "mlp_norm": norm,
            **({"mlp.router": Arg("experts dim")} if experts else {}),
            "mlp.gate_up": Arg(f"{experts} 2*hidden dim", role="weight", fillers=fillers),
            "mlp.down": Arg(
                f"{experts} dim hidden", role="weight", fillers=fillers | {"hidden": zero}
            ),
        }
        modules = {"embedding": Arg("vocabulary dim")}
        for index in range(options["layers"]):
            modules |= {f"layers.{index}.{name}": arg for name, arg in block.items()}
        modules |= {"norm": norm, "head": Arg("vocabulary dim", fillers=fillers)}
        probes: dict[str, Arg] = {}
        for name in _probed_layers(options):
            written, read = (Arg(f"tokens ... {axis}") for axis in modules[name].dims.split()[-2:])
            probes |= {f"{name}.{each}input": read for each in ("", "grad_", "earlier_")}
            probes |= {f"{name}.output": written, f"{name}.grad_output": written}
        return Signature(
            args=dict.fromkeys(("tokens", "targets"), Arg("tokens ...", positions="vocabulary")),
            params={f"{name}.weight": arg for name, arg in modules.items()},
            results={OUTPUT: Arg("", dtype=FLOAT32)},
            probes=probes,
        )

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        options = self.options(setting)
        width, shared = (options[n] * options["head_size"] for n in ("heads", "key_value_heads"))
        sizes = {**super().sizes(setting, tokens), "width": width, "qkv": width + 2 * shared}
        return sizes | {"tokens": sizes["tokens"] * setting.laid_out_for}  # whole sequences each

    def real_sizes(self, setting: Setting) -> list[RealSize]:
        def call(dimension: Dimension, family: Family = families.GAUSSIAN) -> RealSize:
            return RealSize((dimension,), {"tokens": _LENGTH}, _NARROW, family, compiled=False)

        if self.options(setting)["experts"]:
            return [call(_EXPERTS, family=replace(families.GAUSSIAN, experts=(0, None, 32)))]
        # Equal sequences get unequal gradients from stochastic rounding, so none stands for many.
        sequences = () if setting.recipe.stochastic else (_SEQUENCES,)
        return list(map(call, (*sequences, _POSITIONS, _STREAM, _HIDDEN, _VOCABULARY)))

    def draw(self, drawing: Drawing) -> Sample:
        family, sizes, params = drawing.family, drawing.sizes, drawing.params
        for name, param in drawing.signature.params.items():
            if name == "embedding.weight":
                params[name] = drawing.values(name, family.input)
            elif len(param.shape(sizes)) == 1:
                params[name] = drawing.values(name, family.norm_weight) / family.norm_weight.gain
            else:
                # A router's ties could be broken in any way.
                fill = (families.GAUSSIAN if "router" in name else family).weight
                params[name] = drawing.values(name, fill) * _WEIGHT_GAIN
        if family.experts != (None,):
            _shun_experts(params, family)
        real = drawing.setting.real_size
        is_one = real is not None and real.dimensions[0].name == _POSITIONS.name
        size = (2, 1, sizes["tokens"]) if is_one else (2, sizes["tokens"] // _LENGTH, _LENGTH)
        tokens, targets = torch.randint(sizes["vocabulary"], size, generator=drawing.rng)
        vocabulary = drawing.setting.stretched("vocabulary")
        words = vocabulary.live if vocabulary else torch.arange(sizes["vocabulary"])
        if sequences := drawing.setting.stretched("tokens"):  # fillers get words of their own
            half = len(words) // 2
            tokens = tokens % half + half * (sequences.repeats.view_as(tokens) > 1)
        tokens, targets = (words[each % len(words)] for each in (tokens, targets))
        sample = drawing.sample(tokens.clone(), targets.clone())
        return replace(sample, grads={OUTPUT: torch.tensor(1.0)})

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        tokens, targets = sample.args
        recipe, dtype, options = setting.recipe, setting.variant.dtype, self.options(setting)
        repeats = Repeats(*map(setting.repeats, ("tokens", "dim", "vocabulary")))
        model = Model(
            options, recipe, dtype, sample.params, tokens, targets, sample.probes, repeats
        )
        if setting.variant.parallelism:
            return Expected(expectations_on_ranks(setting, sample, model))
        return Expected(expectations(setting, sample, model, _quantized_layers(options)))

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        options, flops = self.options(setting), 0
        for name, weight in sample.params.items():
            if weight.dim() > 1 and not name.startswith("embedding"):
                uses = options["active_experts"] if weight.dim() == 3 else 1
                flops += 2 * sizes["tokens"] * uses * weight.shape[-2:].numel()
        flops += 2 * options["layers"] * sizes["tokens"] * (_LENGTH + 1) * sizes["width"]
        return Work(flops, 2 * flops, sum(weight.nbytes for weight in sample.params.values()))


def _shun_experts(params: dict[str, Tensor], family: Family) -> None:
    """Every token gets one large feature, which the routers hold against some experts."""
    params["embedding.weight"][:, 0] = 8 * family.input.gain
    for name, weight in params.items():
        if name.endswith("router.weight"):
            weight[:, 0] = -4.0
            weight[slice(*family.experts), 0] = 0.0
