"""`--quantize`: applying a torchao configuration that was typed on a command line."""

import ast
import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from quantcheck.harness.execution.simulation import stand_ins
from quantcheck.harness.spec.errors import UsageError, describe, unknown

TRAINING = ("tensorwise", "rowwise", "rowwise_with_gw_hp")  # torchao's recipes for Float8Linear
_MODULES = (
    "torchao.quantization",
    "torchao.quantization.quantize_.common",
    "torchao.prototype.mx_formats.inference_workflow",
)
_ALIGNMENT = 16


def conversion(typed: str) -> Callable[[Any], None]:
    """It leaves the output's layer as it is, as deployments do."""
    config = None if typed in TRAINING else _config(typed)

    def convert(model: Any) -> None:
        as_linear(model)
        head = model.get_output_embeddings() or getattr(model, "classifier", None)

        def is_taken(module: nn.Module, name: str) -> bool:
            return isinstance(module, nn.Linear) and module is not head

        try:
            if config is None:
                _for_training(model.train(), typed, is_taken)
            else:
                importlib.import_module(_MODULES[0]).quantize_(model, config, filter_fn=is_taken)
        except Exception as error:
            hint = "\nIf it needs a GPU, --target sm90 simulates one."
            hint *= not (torch.cuda.is_available() or stand_ins.thread.target)
            raise UsageError(f"torchao cannot apply {typed}: {describe(error)}{hint}") from None

    return convert


def _for_training(model: Any, name: str, is_taken: Callable[[nn.Module, str], bool]) -> None:
    float8 = importlib.import_module("torchao.float8")
    is_native = importlib.import_module("torchao.utils").is_sm_at_least_89() or torch.version.hip
    config = float8.Float8LinearConfig.from_recipe_name(name)

    def suits(module: Any, name: str) -> bool:
        return is_taken(module, name) and not any(n % _ALIGNMENT for n in module.weight.shape)

    config = dataclasses.replace(config, emulate=not is_native, pad_inner_dim=True)
    float8.convert_to_float8_training(model, config=config, module_filter_fn=suits)


def as_linear(model: nn.Module) -> None:
    """torchao takes only `nn.Linear`, and GPT-2's layers are its transpose."""
    for name, module in list(model.named_modules()):
        if type(module).__name__ == "Conv1D":
            old: Any = module
            linear = nn.Linear(old.nx, old.nf, device="meta")
            linear.weight, linear.bias = nn.Parameter(old.weight.t().contiguous()), old.bias
            model.set_submodule(name, linear.train(old.training))


def _config(typed: str) -> Any:
    modules = map(importlib.import_module, _MODULES)
    known = {n: v for module in modules for n, v in vars(module).items() if isinstance(v, type)}
    known = {n: v for n, v in known.items() if v.__module__.startswith("torchao.")}
    base = importlib.import_module("torchao.core.config").AOBaseConfig
    configs = [
        n for n, v in known.items() if issubclass(v, base) and v is not base and "Fqn" not in n
    ]
    if (name := typed.partition("(")[0].strip()) not in configs:
        raise unknown("torchao configuration", name, [*TRAINING, *configs])
    try:
        tree = ast.parse(typed.strip() if "(" in typed else f"{name}()", mode="eval").body
        config = _value(tree, known)
    except (SyntaxError, TypeError, ValueError, AssertionError, AttributeError, KeyError) as error:
        raise UsageError(f"cannot make {typed}: {type(error).__name__}: {error}") from None
    if hasattr(config, "set_inductor_config"):
        config.set_inductor_config = False  # it would turn on a long autotuning
    return config


def _value(node: ast.expr, known: dict[str, type]) -> Any:
    """Only literals, dtypes, and torchao's own classes and their members."""
    match node:
        case ast.Call(ast.Name(name), args, keywords):
            named = {str(each.arg): _value(each.value, known) for each in keywords}
            return known[name](*(_value(each, known) for each in args), **named)
        case ast.Attribute(ast.Name("torch"), name) if isinstance(
            getattr(torch, name), torch.dtype
        ):
            return getattr(torch, name)
        case ast.Attribute(ast.Name(name), member) if member.isupper():
            return getattr(known[name], member)
        case ast.List(items) | ast.Tuple(items):
            return [_value(each, known) for each in items]
    return ast.literal_eval(node)
