"""The reference implementation as a subject."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import reference
from quantcheck.reference_impl import hardware
from quantcheck.reference_impl.kernels.quantize_op import quantized_copies
from quantcheck.reference_impl.llama import conversion
from quantcheck.reference_impl.modules.serving_linear import SCHEMES
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix
from quantcheck.reference_impl.quantizers.delayed import DelayedQuantizer
from quantcheck.reference_impl.recipes import NAMED_RECIPES, Recipe
from quantcheck.reference_impl.tensor import quantize_with
from quantcheck.suites.subjects import (
    reference_kernels,
    reference_passes,
    reference_ranks,
    reference_serving,
)
from quantcheck.suites.subjects.pytorch_kernels import ATTENTION_VARIANTS
from quantcheck.suites.subjects.te_modules import Adapter, one_process_group, register_modules

subject = quantcheck.Subject("reference", expectations=Path(__file__).with_suffix(".toml"))

_RECIPES = ("bf16", *NAMED_RECIPES)
_VARIANTS = ("float16", "float32", "ragged", "one_block", "nearest_rounding")


@subject.implements(
    "quantize",
    recipes=_RECIPES,
    variants=(*_VARIANTS, "weight", "grad_output", "columnwise", "both_copies", "views"),
)
def quantize(case: quantcheck.Case) -> quantcheck.Hooked:
    recipe = _recipe(case)
    if recipe is None:
        return quantcheck.Hooked(lambda x: x.float())
    role, columnwise, both = (case.options[key] for key in ("role", "columnwise", "both_copies"))
    quantizer = recipe.quantizers(case.device)._asdict()[role]

    def viewed(x: Tensor) -> list[Tensor]:
        whole = quantize_with(quantizer, x.float(), columnwise=False)
        views = [view(whole).clone() for view in case.options["views"]]
        if isinstance(quantizer, DelayedQuantizer):
            quantizer.update()
        return [whole.dequantize(), *views]

    def call(x: Tensor) -> object:
        stored = iter(
            quantized_copies(quantizer, x, rowwise=not columnwise, columnwise=columnwise or both)
        )
        copies = [_raw(quantizer.assemble(stored), each) for each in (columnwise, True)[: 1 + both]]
        if isinstance(quantizer, DelayedQuantizer):
            quantizer.update()
        return copies if both else copies[0]

    return quantcheck.Hooked(viewed if case.variant == "views" else call, context=_targeting(case))


def _raw(matrix: QuantizedMatrix, columnwise: bool) -> quantcheck.Quantized:
    if columnwise:
        return quantcheck.Quantized(matrix.data.t(), matrix.scales.t())
    return quantcheck.Quantized(matrix.data, matrix.scales)


class _Reference(Adapter):
    def __init__(self, case: quantcheck.Case) -> None:
        recipe = _recipe(case)
        if recipe is not None and case.fallback == "non_opaque_quantizer":
            recipe = _with_custom_quantizers(recipe, case.device)
        self._operands: list[Tensor] = []
        super().__init__(case, reference, recipe)
        self.module.init_scaling_state(recipe or "bf16")

    def checkpoint(self, function: Callable[..., Any], *args: Any) -> Any:
        return reference.checkpoint(function, *args)

    def amax_histories(self) -> Mapping[str, Tensor]:
        histories: Mapping[str, Tensor] = self.module.amax_histories()
        return histories

    def own_parameter(self, given: torch.nn.Parameter) -> Tensor:
        if self.case.fallback == "distributed_weights" and given.dim() == 2:
            return reference.DistributedWeight(given.clone(), one_process_group())
        return given

    def hooked(self) -> quantcheck.Hooked:
        hooks = super().hooked()
        return replace(hooks, context=_targeting(self.case), operands_seen=lambda: self._operands)

    def around(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            if self.case.fallback == "debug":
                seen = self._operands = []
                stack.enter_context(reference.inspect_operands(lambda _, x: seen.append(x)))
            elif self.case.fallback == "cpu_offload":
                stack.enter_context(reference.cpu_offload())
            elif self.case.fallback == "quantized_input":
                assert isinstance(self.recipe, Recipe)
                args = reference.quantize(args[0], self.recipe), *args[1:]
            return super().around(call, *args, **kwargs)


def module(case: quantcheck.Case) -> quantcheck.Hooked:
    if case.mesh is not None:
        return reference_ranks.module(case, _recipe(case))
    return _Reference(case).hooked()


_OVERRIDES = ("backward_high_precision", "backward_dequantized")
_OWN_VARIANTS = {
    op: (*on_ranks, *(_OVERRIDES if op != "grouped_linear" else ()))
    for op, on_ranks in reference_ranks.VARIANTS.items()
}
register_modules(subject, module, recipes=_RECIPES, emulates=True, more_variants=_OWN_VARIANTS)


@subject.implements(
    "linear",
    recipes=SCHEMES,
    variants=(*_VARIANTS[:4], "no_bias", "merged"),
    emulates=True,
    weights="fixed",
)
def serving_linear(case: quantcheck.Case) -> quantcheck.Hooked:
    name, bias = case.recipe.name, case.params.get("bias")
    fnuz = case.recipe.weight.format.is_fnuz
    if case.variant == "merged":
        layer = reference.ServingLinear(name, case.checkpoint["weight"], bias, fnuz=fnuz)
    else:
        layer = reference.ServingLinear.from_weight(name, case.params["weight"], bias, fnuz=fnuz)
    return quantcheck.Hooked(layer, context=_targeting(case))


_GEMM_VARIANTS = (
    *_VARIANTS[:4],
    "input_gradient",
    "weight_gradient",
    "padded",
    "fast_accumulation",
)
_SHAPES = ("no_bias", "one_token", "long_sum", "square_grid", "square_row_grid")


@subject.implements("gemm", recipes=_RECIPES, variants=(*_GEMM_VARIANTS, *_SHAPES), emulates=True)
def gemm(case: quantcheck.Case) -> quantcheck.Hooked:
    return reference_kernels.gemm(case, _recipe(case))


@subject.implements(
    "grouped_gemm",
    recipes=_RECIPES,
    variants=(*_GEMM_VARIANTS, "one_expert", "many_experts"),
    emulates=True,
)
def grouped_gemm(case: quantcheck.Case) -> quantcheck.Hooked:
    return reference_kernels.grouped_gemm(case, _recipe(case))


subject.implements(
    "attention", recipes=("bf16", "fp8_static"), variants=ATTENTION_VARIANTS, emulates=True
)(reference_kernels.attention)
subject.implements(
    "train_step",
    recipes=(*conversion.RECIPES, "nvfp4"),
    variants=reference_passes.TRAINING_VARIANTS,
    emulates=True,
)(reference_passes.train_step)
subject.implements(
    "attention_quant", recipes=("fp8_static", "nvfp4"), variants=reference_passes.FUSION_VARIANTS
)(reference_passes.attention_quant)
reference_serving.register(subject)


def _targeting(case: quantcheck.Case) -> Callable[[], contextlib.AbstractContextManager[object]]:
    return functools.partial(hardware.targeting, case.generation)


def _with_custom_quantizers(recipe: Recipe, device: torch.device) -> Recipe:
    """The same recipe, in classes that the compiler does not know as values."""

    def subclassed(role: str) -> reference.Quantizer:
        model = getattr(recipe.quantizers(device), role)
        kind = type(f"Custom{type(model).__name__}", (type(model),), {})
        custom: reference.Quantizer = kind(
            **{field.name: getattr(model, field.name) for field in fields(model) if field.init}
        )
        return custom

    return reference.CustomRecipe(qfactory=subclassed)


def _recipe(case: quantcheck.Case) -> Recipe | None:
    if case.recipe.name == "bf16":
        return None
    changes: dict[str, object] = {
        f"{role}_scale": cast.static_scale
        for role, cast in case.recipe.casts.items()
        if cast.static_scale is not None
    }
    if case.recipe.input.format.is_fnuz:
        changes |= {"fnuz": True, "fnuz_max": case.recipe.input.max}
    if case.recipe.stateful:  # `state` takes as many steps
        changes["amax_history_len"] = 16
    if override := case.options.get("backward_override"):
        changes["backward_override"] = override
    if case.variant == "nearest_rounding":
        changes["disable_stochastic_rounding"] = True
    return replace(NAMED_RECIPES[case.recipe.name], **changes)  # type: ignore[arg-type]
