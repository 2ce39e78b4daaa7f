"""`train_step`: f(tokens, targets) gives a small Llama's loss, and its parameters' gradients."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from harness.ops import families
from harness.ops.base import OUTPUT, Expected, History, Op, Sample, Setting, Sizes, Work
from harness.ops.families import Family
from harness.ops.module import SingleLinear
from harness.ops.patterns import Canvas
from harness.ops.variants import Variant
from harness.oracle.exact import Exactly, Grouped, Stacked
from harness.oracle.llama import LOSS, Model, Probed, Smooth
from harness.oracle.verdict import Expectation, Verdict
from harness.spec.axes import BASE, TRACED_MODES

_LENGTH = 64  # of each sequence
_QUANTIZED = ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")
_WEIGHT_GAIN = 3.0  # so that attention is neither flat nor one-hot
_PER_TENSOR = ("fp8_current",)


class TrainStep(Op):
    name = "train_step"
    families = (families.GAUSSIAN, replace(families.UNLIKE_BLOCKS, weight=families.GAUSSIAN.weight))
    layouts = ()
    recipes = ("fp8_current", "fp8_rowwise", "mxfp8", "mxfp8_floor")
    modes = TRACED_MODES
    costly = whole_step = True
    # No two widths alike, so that no mix-up of axes goes unseen.
    default_options = (
        ("dim", 64),
        ("layers", 1),
        ("heads", 6),
        ("key_value_heads", 2),
        ("head_size", 16),
        ("hidden", 128),
        ("vocabulary", 224),
        ("norm_eps", 1e-5),
        ("rope_theta", 500_000.0),
        ("rope_scaling", (8.0, 1.0, 4.0, 128)),  # a short context, so that the scaling shows
        ("experts", 0),
        ("active_experts", 2),
        ("stages", 1),
        ("probed", True),
    )
    common_variants = (Variant(BASE),)
    own_variants = (
        Variant("experts", (("experts", 4),), recipes=("mxfp8",)),
        Variant("two_layers", (("layers", 2),), recipes=("fp8_rowwise",), quick=False),
        Variant("pipeline", (("layers", 2), ("stages", 2)), recipes=_PER_TENSOR, quick=False),
        Variant("frozen_weight", frozen_weight=True, recipes=_PER_TENSOR, quick=False),
        Variant("unprobed", (("probed", False),), recipes=_PER_TENSOR, quick=False),
    )

    def quantized_layers(self, setting: Setting) -> list[str]:
        count = self.options(setting)["layers"]
        return [f"layers.{index}.{name}" for index in range(count) for name in _QUANTIZED]

    def probed_layers(self, setting: Setting) -> list[str]:
        options = self.options(setting)
        routers = [f"layers.{i}.mlp.router" for i in range(options["layers"]) if options["experts"]]
        return [*self.quantized_layers(setting), *routers] if options["probed"] else []

    def weights(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name.removesuffix(".weight").endswith(_QUANTIZED)]

    def families_in(self, setting: Setting) -> tuple[Family, ...]:
        return self.families + families.FOR_EXPERTS[:2] * bool(self.options(setting)["experts"])

    def sizes(self, setting: Setting, tokens: int | None) -> Sizes:
        options = self.options(setting)
        return Sizes(tokens or setting.token_counts[0], options["dim"], options["hidden"])

    def draw(self, setting: Setting, family: Family, sizes: Sizes, rng: torch.Generator) -> Sample:
        options, params = self.options(setting), {}
        for name, shape in _shapes(options).items():
            rows, cast = torch.Size(shape[:-1]).numel(), setting.recipe.weight
            canvas = Canvas(rows, shape[-1], cast, setting.variant.dtype, rng)
            if name == "embedding":
                values = family.input(canvas)
            elif name.endswith("norm"):
                values = family.norm_weight(canvas) / family.norm_weight.gain
            else:
                values = family.weight(canvas) * _WEIGHT_GAIN
            params[f"{name}.weight"] = values.view(shape)
        if family.experts != (None,):
            _shun_experts(params, family)
        size = 2, sizes.tokens // _LENGTH, _LENGTH
        tokens, targets = torch.randint(options["vocabulary"], size, generator=rng)
        params = {name: values.to(setting.dtype) for name, values in params.items()}
        return Sample((tokens.clone(), targets.clone()), params, {OUTPUT: torch.tensor(1.0)})

    def expect(self, setting: Setting, sample: Sample, history: History) -> Expected:
        names = [OUTPUT, *(f"grad_{name}" for name in sample.params), *sample.probes]
        if problem := _incomplete(sample):
            return Expected(
                dict.fromkeys(names, _Lazy(lambda _: Verdict(None, None, problem))), dict
            )
        tokens, targets = sample.args
        recipe, dtype, options = setting.recipe, setting.variant.dtype, self.options(setting)
        model = Model(options, recipe, dtype, sample.params, tokens, targets, sample.probes)
        tensors: dict[str, Expectation] = {name: Smooth(model, name) for name in names}
        tensors[OUTPUT] = Smooth(model, LOSS)
        for name in sample.probes:
            layer = _Layer(setting, model, name)
            if name.endswith(_QUANTIZED):
                tensors[name] = _Lazy(layer.judge)
                tensors[f"grad_{name}.weight"] = _Lazy(layer.judge_weight_gradient)
            else:
                tensors[name] = _Lazy(layer.judge_router)
        return Expected(tensors, dict)

    def output(self, setting: Setting, sample: Sample) -> tuple[torch.Size, torch.dtype]:
        return torch.Size(), torch.float32

    def work(self, setting: Setting, sizes: Sizes, sample: Sample) -> Work:
        options, flops = self.options(setting), 0
        for name, weight in sample.params.items():
            if weight.dim() > 1 and not name.startswith("embedding"):
                uses = options["active_experts"] if weight.dim() == 3 else 1
                flops += 2 * sizes.tokens * uses * weight.shape[-2:].numel()
        width = options["heads"] * options["head_size"]
        flops += 2 * options["layers"] * sizes.tokens * (_LENGTH + 1) * width
        return Work(flops, 2 * flops, sum(weight.nbytes for weight in sample.params.values()))


@dataclass(frozen=True)
class _Lazy:
    judge: Callable[[Sequence[Any]], Verdict]


@dataclass(frozen=True)
class _Layer:
    """What it was given must follow from the model, and its GEMMs from what it was given."""

    setting: Setting
    model: Model
    name: str

    def judge(self, draws: Sequence[Probed]) -> Verdict:
        x, output, grad_output, grad_input = self._rows
        verdicts = {
            "its input": Smooth(self.model, f"{self.name}.input").judge([x]),
            "its output gradient": Smooth(self.model, f"{self.name}.grad_output").judge(
                [grad_output]
            ),
            "the forward GEMM": self._by_rows(output, lambda g, s: g.output(s, None)),
            "the input gradient GEMM": self._by_rows(grad_input, SingleLinear.grad_input),
        }
        for what, verdict in verdicts.items():
            if verdict.problem:
                return replace(verdict, problem=f"{what}: {verdict.problem}")
        return max(verdicts.values(), key=lambda verdict: verdict.share)

    def judge_weight_gradient(self, draws: Sequence[Tensor]) -> Verdict:
        weight = self.model.params[f"{self.name}.weight"]
        if weight.dim() == 2:
            return self._groups[0].grad_weight().judge(draws)
        parts = [
            self._groups[index].grad_weight() if index in self._groups else Exactly(0 * each)
            for index, each in enumerate(weight)
        ]
        return Stacked(parts, weight.shape).judge(draws)

    def judge_router(self, draws: Sequence[Probed]) -> Verdict:
        logits = draws[0].output
        assert logits is not None
        return Smooth(self.model, f"{self.name}.output").judge([logits.flatten(0, -2)])

    @functools.cached_property
    def _counts(self) -> list[int]:
        ends = self.model.exact.ends[self.name] or [self.model.tokens.numel()]
        return [end - start for start, end in zip([0, *ends], ends, strict=False)]

    @functools.cached_property
    def _rows(self) -> list[Tensor]:
        seen = self.model.probes[self.name]
        return [t.flatten(0, -2)[: sum(self._counts)] for t in seen if t is not None]

    @functools.cached_property
    def _groups(self) -> dict[int, SingleLinear]:
        weight = self.model.params[f"{self.name}.weight"]
        x, _, grad_output, _ = (rows.split(self._counts) for rows in self._rows)
        each = zip(x, weight.view(-1, *weight.shape[-2:]), grad_output, strict=True)
        return {i: SingleLinear(self.setting, {}, o) for i, o in enumerate(each) if len(o[0])}

    def _by_rows(self, got: Tensor, expect: Callable[..., Expectation]) -> Verdict:
        parts = {
            index: expect(group, torch.Size((self._counts[index], got.shape[1])))
            for index, group in self._groups.items()
        }
        whole = parts[0] if len(self._counts) == 1 else Grouped(parts, self._counts, got.shape)
        return whole.judge([got])


def _incomplete(sample: Sample) -> str | None:
    for name, seen in sample.probes.items():
        weight = sample.params[f"{name}.weight"]
        widths = weight.shape[-1], weight.shape[-2], weight.shape[-2], weight.shape[-1]
        for field, tensor, width in zip(Probed._fields, seen, widths, strict=True):
            if tensor is None:
                return f"expected the probe of {name} to see its {field}: call case.probe(...)"
            if tensor.shape[-1] != width or tensor.numel() < width * sample.args[0].numel():
                return f"expected {name}'s {field} {width} wide, saw {tuple(tensor.shape)}"
    return None


def _shapes(options: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    dim, hidden, size = options["dim"], options["hidden"], options["head_size"]
    experts = (options["experts"],) if options["experts"] else ()
    block = {
        "attention_norm": (dim,),
        "attention.qkv": ((options["heads"] + 2 * options["key_value_heads"]) * size, dim),
        "attention.out": (dim, options["heads"] * size),
        "mlp_norm": (dim,),
        **({"mlp.router": (*experts, dim)} if experts else {}),
        "mlp.gate_up": (*experts, 2 * hidden, dim),
        "mlp.down": (*experts, dim, hidden),
    }
    layers = {f"layers.{i}.{n}": s for i in range(options["layers"]) for n, s in block.items()}
    table = options["vocabulary"], dim
    return {"embedding": table, **layers, "norm": (dim,), "head": table}


def _shun_experts(params: dict[str, Tensor], family: Family) -> None:
    """Every token gets one large feature, which the routers hold against some experts."""
    params["embedding.weight"][:, 0] = 8 * family.input.gain
    for name, weight in params.items():
        if name.endswith("router.weight"):
            weight[:, 0] = -4.0
            weight[slice(*family.experts), 0] = 0.0
