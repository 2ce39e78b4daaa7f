"""The reference implementation as a subject."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import quantcheck
from quantcheck import reference
from reference_impl.quantize_op import quantize_op
from reference_impl.quantizers.base import QuantizedMatrix
from reference_impl.quantizers.delayed import DelayedQuantizer
from reference_impl.recipes import NAMED_RECIPES, Recipe
from suites.subjects.te_modules import Adapter, one_process_group

subject = quantcheck.Subject("reference", expectations=Path(__file__).with_suffix(".toml"))

_RECIPES = ("bf16", *NAMED_RECIPES)
_VARIANTS = ("float16", "float32", "ragged", "one_block", "nearest_rounding")


@subject.implements(
    "quantize", recipes=_RECIPES, variants=(*_VARIANTS, "weight", "grad_output", "columnwise")
)
def quantize(case: quantcheck.Case) -> Callable[[Tensor], object]:
    recipe = _recipe(case)
    if recipe is None:
        return lambda x: x.float()
    role, columnwise = case.options["role"], case.options["columnwise"]
    quantizer = recipe.quantizers(case.device)._asdict()[role]

    def call(x: Tensor) -> quantcheck.Quantized:
        matrix: QuantizedMatrix
        if isinstance(quantizer, DelayedQuantizer):
            matrix = quantizer.columnwise(x) if columnwise else quantizer.rowwise(x)
            quantizer.update()
        else:
            matrix = quantizer.assemble(iter(quantize_op(x, recipe.key, role, columnwise)))
        if columnwise:
            return quantcheck.Quantized(matrix.data.t(), matrix.scales.t())
        return quantcheck.Quantized(matrix.data, matrix.scales)

    return call


class _Reference(Adapter):
    def __init__(self, case: quantcheck.Case) -> None:
        recipe = _recipe(case)
        if recipe is not None and case.fallback == "non_opaque_quantizer":
            recipe = _with_custom_quantizers(recipe, case.device)
        self._operands: list[Tensor] = []
        super().__init__(case, reference, recipe)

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
        return replace(super().hooked(), operands_seen=lambda: self._operands)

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
    return _Reference(case).hooked()


Adapter.register(subject, module, recipes=_RECIPES, emulates=True)


def _with_custom_quantizers(recipe: Recipe, device: torch.device) -> Recipe:
    """The same recipe, in classes that the compiler does not know as values."""
    if recipe.constants is None:
        return recipe  # delayed scaling's are such classes
    built_in = recipe.quantizers(device)._asdict()

    def subclassed(role: str) -> reference.Quantizer:
        model = built_in[role]
        kind = type(f"Custom{type(model).__name__}", (type(model),), {})
        custom: reference.Quantizer = kind(
            **{field.name: getattr(model, field.name) for field in fields(model) if field.init}
        )
        return custom

    return reference.CustomRecipe(qfactory=subclassed)


def _recipe(case: quantcheck.Case) -> Recipe | None:
    if case.recipe.name == "bf16":
        return None
    changes: dict[str, object] = {f"{role}_scale": float(s) for role, s in case.scales.items()}
    if case.recipe.input.format.name.endswith("fnuz"):
        changes["fnuz"] = True
    if case.variant == "nearest_rounding":
        changes["disable_stochastic_rounding"] = True
    return replace(NAMED_RECIPES[case.recipe.name], **changes)  # type: ignore[arg-type]
