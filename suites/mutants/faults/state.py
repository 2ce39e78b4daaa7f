"""Faults that show only over a sequence of calls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from quantcheck import Case
from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.mutant import Mutant
from quantcheck.suites.mutants.plain import linears, stateful
from quantcheck.suites.mutants.plain.linears import Builder, Coded, only_in, per_tensor
from quantcheck.suites.mutants.plain.stateful import keep_largest
from quantcheck.suites.subjects import reference


def _remembering(operand: str, stale: Callable[[Tensor, list[Tensor]], Coded]) -> Builder:
    """`stale` gets the operand, and what it was in every call so far."""

    def build(case: Case) -> Any:
        seen: list[Tensor] = []

        def quantize(matrix: Tensor, name: str) -> Coded:
            seen.append(matrix.detach().clone())
            return stale(matrix, seen)

        return linears.fused(only_in(operand, quantize))(case)

    return build


def _with_the_last_scale(matrix: Tensor, seen: list[Tensor]) -> Coded:
    decode = per_tensor(seen[-2:][0], "x")[1]
    return linears.to_fp8(matrix.float() / decode, linears.E4M3), decode


def _recomputed_in_bfloat16(matrix: Tensor, operand: str) -> Coded:
    in_backward = torch._C._current_graph_task_id() >= 0
    return (linears.unquantised if in_backward else per_tensor)(matrix, operand)


def _sharing_one_buffer(case: Case) -> Any:
    latest: dict[str, Tensor] = {}

    def quantize(matrix: Tensor, operand: str) -> Coded:
        latest[operand] = matrix
        return per_tensor(latest["x"].t() if operand == "x_t" else matrix, operand)

    return linears.fused(quantize)(case)


def _without_gradient_updates(where: Callable[[Case], bool]) -> Builder:
    def build(case: Case) -> Any:
        def update(held: Tensor, seen: Tensor, operand: str) -> Tensor:
            return held if operand == "dy" and where(case) else keep_largest(held, seen, operand)

        return stateful.delayed(update)(case)

    return build


def _overwriting_main_grad(case: Case) -> Any:
    hooks, weight = reference.module(case), vars(case.params["weight"])

    def around(*args: Any) -> Any:
        weight["main_grad"].zero_()
        return hooks.around and hooks.around(*args)

    return replace(hooks, around=around)


MUTANTS = (
    Mutant(
        "scale_of_the_last_call",
        controls.FUSED,
        _remembering("x", _with_the_last_scale),
        r"\[step_2\] output",
        check="state",
        cause="stale_scale",
        operands="input",
    ),
    Mutant(
        "weight_t_never_refreshed",
        controls.FUSED,
        _remembering("weight_t", lambda matrix, seen: per_tensor(seen[0], "weight_t")),
        r"\[step_2\] grad_input",
        check="state",
        cause="stale_values",
        operands="the column-wise weight",
    ),
    Mutant(
        "cached_weight_t_not_refreshed",
        controls.CACHING,
        stateful.caching(refreshed=("weight",)),
        r"\[step_2\] grad_input",
        check="state",
        cause="stale_values",
        operands="the column-wise weight",
        report="NVIDIA/TransformerEngine#3051",
    ),
    Mutant(
        "history_of_one_step",
        controls.DELAYED,
        stateful.delayed(lambda held, seen, operand: seen),
        r"\[step_4\] output",
        check="state",
        cause="stale_scale",
        operands=".*",
    ),
    Mutant(
        "half_of_the_history_read",
        controls.WINDOWED,
        stateful.windowed(lambda held, history: history[:6].max()),
        r"\[within a history of 12\] output",
        check="state",
        cause="stale_scale",
        operands=".*",
    ),
    Mutant(
        "old_amax_never_forgotten",
        controls.WINDOWED,
        stateful.windowed(lambda held, history: torch.maximum(held, history[0])),
        r"\[beyond a history of 12\] output",
        check="state",
        cause="stale_scale",
        operands=".*",
    ),
    Mutant(
        "checkpoint_loses_gradient_amax",
        controls.DELAYED,
        _without_gradient_updates(lambda case: case.options["activation_checkpoint"]),
        r"\[step_2\] grad_input",
        check="state",
        cause="stale_scale",
        operands=".*grad_output",
        variant="activation_checkpoint",
        report="NVIDIA/TransformerEngine#1190",
    ),
    Mutant(
        "compiler_loses_gradient_amax",
        controls.DELAYED,
        _without_gradient_updates(lambda case: torch.compiler.is_compiling()),
        r"\[step_2\] grad_input",
        check="state",
        cause="stale_scale",
        operands=".*grad_output",
        layer="Dynamo",
        mode="aot_eager",
        report="pytorch/pytorch#112906",
    ),
    Mutant(
        "recomputed_in_bfloat16",
        controls.SAVING,
        linears.saving_codes(only_in("x_t", _recomputed_in_bfloat16)),
        r"\[torch.utils.checkpoint\] grad_weight",
        check="state",
        cause="unquantised",
        operands="the column-wise input",
        report="NVIDIA/Megatron-LM#7538",
    ),
    Mutant(
        "microbatches_share_a_buffer",
        controls.FUSED,
        _sharing_one_buffer,
        r"\[two forwards before backward\] grad_weight",
        check="state",
    ),
    Mutant(
        "main_grad_overwritten",
        controls.ACCUMULATING,
        _overwriting_main_grad,
        "to be added to its main_grad",
        check="fallback",
    ),
)
