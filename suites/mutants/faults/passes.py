"""Faults in a graph pass, and in a model's conversion to FP8."""

from typing import Any

import torch
from torch import fx, nn

from quantcheck import Case
from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.mutant import Control, Mutant
from quantcheck.suites.mutants.plain import hidden
from quantcheck.suites.mutants.plain.fusion import aten, fusing, is_no_op
from quantcheck.suites.subjects.reference_passes import llama, train_step


def _without_reshape(node: fx.Node) -> bool:
    """As when a new torch spells a reshape with another operator."""
    return is_no_op(node) and node.target is not aten.reshape.default


def _minus_one_is_the_end(node: fx.Node) -> bool:
    return is_no_op(node) or (node.target is aten.slice.Tensor and node.args[2:] == (0, -1))


def _one_layer_unconverted(case: Case) -> Any:
    model = llama(case)
    mlp: Any = model.get_submodule("layers.0.mlp")
    plain = nn.Linear(1, 1, bias=False)
    plain.weight, mlp.down = mlp.down.weight, plain
    return train_step(case, model)


def _pass(name: str, build: Any, variant: str, matches: int, report: str = "") -> Mutant:
    shows = rf"expected {1 - matches} match\(es\), saw {matches}"
    where: dict[str, Any] = {"mode": "default", "shapes": "dynamic", "variant": variant}
    return Mutant(name, controls.FUSION, build, shows, check="structure", report=report, **where)


def _hidden(name: str, over: Control, gemm: str, shows: str, *unquantised: str) -> Mutant:
    shows = f"{gemm} GEMM of {hidden.LAYER} in FP8, saw a result that fits best with {shows} unq"
    return Mutant(name, over, hidden.step(*unquantised), shows, check="structure")


MUTANTS = (
    _pass(
        "pass_misses_a_spelling",
        fusing(skips=_without_reshape),
        "base",
        0,
        "pytorch/pytorch#190886",
    ),
    _pass(
        "pass_fuses_another_dtype",
        fusing(dtypes=(torch.float8_e4m3fn, torch.float8_e5m2)),
        "other_dtype",
        1,
        "vllm-project/vllm#48330",
    ),
    _pass(
        "pass_drops_a_real_slice",
        fusing(skips=_minus_one_is_the_end),
        "all_but_the_last_token",
        1,
        "vllm-project/vllm#24880",
    ),
    Mutant(
        "one_layer_never_converted",
        controls.STEP,
        _one_layer_unconverted,
        "GEMM of layers.0.mlp.down in FP8",
        check="structure",
    ),
    _hidden(
        "hidden_gemm_unquantised",
        controls.HIDDEN_STEP,
        "forward",
        "input and weight",
        "x",
        "weight",
    ),
    _hidden("hidden_operand_unquantised", controls.HIDDEN_STEP, "weight gradient", "input", "x_t"),
    _hidden(
        "hidden_experts_unquantised",
        controls.HIDDEN_EXPERTS,
        "weight gradient",
        "grad_output and input",
        "dy_t",
        "x_t",
    ),
    _hidden(
        "hidden_expert_operand_unquantised",
        controls.HIDDEN_EXPERTS,
        "input gradient",
        "weight",
        "weight_t",
    ),
)
