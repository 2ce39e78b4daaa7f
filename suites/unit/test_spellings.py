"""Activations that are written out in several 16-bit operators, and the search's budget."""

import math

import pytest
import torch
import torch.nn.functional as F

from quantcheck.harness.execution.elementwise import ElementwiseWatcher
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.verdicts import judge_calls
from quantcheck.harness.oracle.chain import descent, own_spelling
from quantcheck.harness.oracle.chain.activations import ACTIVATIONS
from quantcheck.harness.oracle.chain.operators import Tape
from quantcheck.harness.spec.formats import BFLOAT16, FLOAT32
from quantcheck.suites.mutants.plain import linears, modules
from suites.unit.helpers import config_of, slow, wrong_tensors

C = math.sqrt(2 / math.pi)


def gpt_oss(u, v):
    u, v = torch.where(u <= 7, u, 7.0), torch.where(v.abs() <= 7, v, v.clamp(-7, 7))
    return (v + 1) * (u * torch.sigmoid(u * 1.702))


def new_gelu(u):
    return 0.5 * u * (1.0 + torch.tanh(C * (u + 0.044715 * torch.pow(u, 3.0))))


def fast_gelu(u):
    return u * 0.5 * (1.0 + torch.tanh(0.79788456 * u * (1 + 0.044715 * u * u)))


WRITTEN_OUT = [
    ("qgelu", modules.quick_gelu),
    ("qgelu", lambda u: F.silu(1.702 * u) / 1.702),
    ("qgelu", lambda u: u * torch.sigmoid(1.702 * u.float()).to(u.dtype)),
    ("qgeglu", lambda u, v: modules.quick_gelu(u) * v),
    ("silu", lambda u: u * torch.sigmoid(u)),
    ("silu", lambda u: u / (1 + torch.exp(-u))),
    ("silu", lambda u: u * (1 / (1 + torch.exp(-u)))),
    ("swiglu", lambda u, v: v * u * torch.sigmoid(u)),
    ("glu", lambda u, v: torch.sigmoid(u) * v),
    ("sreglu", lambda u, v: (r := F.relu(u)) * v * r),
    ("clamped_swiglu", gpt_oss),
    ("gelu", new_gelu),
    ("gelu", fast_gelu),
    ("geglu", lambda u, v: new_gelu(u) * v),
]


@pytest.mark.parametrize(("name", "function"), WRITTEN_OUT)
def test_a_spelling_has_the_bits_of_eager_pytorch_forward_and_backward(name, function):
    activation, rng = ACTIVATIONS[name], torch.Generator().manual_seed(0)
    grad, *halves = (3 * torch.randn(1 + activation.parts, 2000, generator=rng)).bfloat16()
    halves = [half.requires_grad_() for half in halves]
    result = function(*halves)
    theirs = torch.stack([result, *torch.autograd.grad(result, halves, grad)]).detach()

    def share_that_differs(spelling):
        tape = Tape(BFLOAT16)
        values = [tape.value(half.detach().double()) for half in halves]
        ours = activation.written_out(spelling, *values)
        ours = torch.stack([ours.data, *tape.gradients(ours, grad.double(), *values)])
        return (ours != theirs).double().mean()

    assert min(map(share_that_differs, activation.spellings)) < 0.002


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_spelling_is_its_activation(name):
    activation = ACTIVATIONS[name]
    u, v = torch.randn(2, 500, generator=torch.Generator().manual_seed(0)).mul(4).double()
    halves = (u, v)[: activation.parts]
    exact = modules.ACTIVATIONS[name](torch.cat(halves))
    for spelling in activation.spellings:
        result = activation.written_out(spelling, *map(Tape(FLOAT32).value, halves))
        torch.testing.assert_close(result.data, exact, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "function"), [WRITTEN_OUT[0], *(slow(*each) for each in WRITTEN_OUT[1:])]
)
def test_an_mlp_with_a_written_out_activation_passes(name, function):
    activation = modules.gated(function) if ACTIVATIONS[name].gate else function
    variant = "base" if name == "gelu" else name
    assert not wrong_tensors(modules.mlp(activation=activation), "layernorm_mlp", variant=variant)


def distributed_gelu(u):
    return 0.5 * u + 0.5 * u * torch.tanh(C * u + C * 0.044715 * u**3)


@pytest.mark.parametrize(
    ("variant", "function"),
    [
        ("base", distributed_gelu),
        ("swiglu", modules.swiglu_by_hand),
        slow("silu", lambda u: u * torch.exp(-F.softplus(-u))),
        slow("qgelu", lambda u: u * torch.sigmoid((0.702 * u).add_(u))),
    ],
)
def test_a_form_that_no_list_has_is_learned_from_the_subject(variant, function):
    assert not wrong_tensors(modules.mlp(activation=function), "layernorm_mlp", variant=variant)


def learned(function):
    u, watcher = torch.randn(64).bfloat16(), ElementwiseWatcher(torch.device("cpu"))
    with watcher:
        function(u)
    return own_spelling.find(ACTIVATIONS["silu"], BFLOAT16, watcher.instructions)


@pytest.mark.parametrize(
    "function",
    [
        lambda u: u * (0.5 * torch.tanh(0.5 * u) + 0.5),
        lambda u: (u + 64) * (gate := torch.sigmoid(u)) - 64 * gate,
        lambda u: u * torch.sigmoid(1.01 * u),
    ],
)
def test_another_function_or_a_form_that_cancels_is_not_learned(function):
    assert not any(learned(function).programs)


def test_a_learned_form_counts_only_where_it_is_the_activation():
    own = learned(lambda u: u.clamp(max=12) * torch.sigmoid(u))
    u = torch.tensor([1.0, 20.0], dtype=torch.float64)
    result = ACTIVATIONS["silu"].evaluate(BFLOAT16, own, [u], u)[0]
    assert result.tolist() == [0.73046875, pytest.approx(20)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "function"),
    [("qgelu", modules.quick_gelu), ("base", new_gelu), ("base", distributed_gelu)],
)
def test_it_passes_under_inductor_which_stores_one_factor(variant, function):
    config = config_of(
        modules.mlp(activation=function), "layernorm_mlp", variant=variant, mode="default"
    )
    instances = Instances(config)
    instances.run_eagerly()
    assert not any(v.problem for v in judge_calls(instances.main.run, config.inputs).values())


def test_a_search_that_spends_its_budget_says_so_and_keeps_its_verdict(monkeypatch):
    monkeypatch.setattr(descent, "MOST_TRIALS", 20)
    monkeypatch.setattr("quantcheck.harness.judge.memo.remember", lambda key, value: value)
    builder = linears.after(lambda y, x, case: y * 1.015, modules.norm_linear())
    problem = wrong_tensors(builder, "layernorm_linear", only=["output"])["output"].problem
    assert problem.startswith("expected at most")
    assert "the search stopped at its budget" in problem
