"""A training step with checkpoints or in NVFP4: the reference, and the faults that must fail."""

import contextlib
import dataclasses
import functools

import pytest
import torch
from torch import nn

from quantcheck import reference
from quantcheck.harness.compat import compiler
from quantcheck.harness.judge.checks import structure
from quantcheck.harness.oracle.gemm import GemmExpectation
from quantcheck.harness.oracle.operand import Operand
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.instructions import FLOAT32_SUM
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.reference import TrainStep, checkpoint_each, cross_entropy
from quantcheck.reference_impl.llama import nvfp4
from quantcheck.reference_impl.passes import compat
from quantcheck.reference_impl.passes.training import tracing
from quantcheck.reference_impl.quantizers.nvfp4 import NVFP4Quantizer
from quantcheck.suites.subjects import reference_passes
from quantcheck.suites.subjects.reference_passes import train_step
from suites.unit import llamas
from suites.unit.helpers import ON_CPU, assert_passes, config_of, findings_of, judge, wrong_tensors

OP, CHECKPOINT = "train_step", "activation_checkpoint"
LAST = "layers.0.mlp.down"


@pytest.fixture(autouse=True)
def without_inductor(request, monkeypatch):
    if not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(compiler, "compile_graph", lambda graph, *args, **kwargs: graph)


def problems(builder, variant=CHECKPOINT, recipe="fp8_current", check=structure, **options):
    config = config_of(builder, OP, recipe, variant, **options, **ON_CPU)
    return [problem for finding in findings_of(check, config) for problem in finding.problems]


def changed(change):
    def builder(case):
        change(model := reference_passes.llama(case))
        return train_step(case, model)

    return builder


def assert_same_step(model, step, batch):
    torch.manual_seed(0)
    expected = llamas.eagerly(model, *batch)
    torch.manual_seed(0)
    torch.testing.assert_close((step(*batch), llamas.gradients(model)), expected, rtol=0, atol=0)


# Checkpoints


@pytest.mark.parametrize(
    ("recipe", "mode"), [("fp8_current", "eager"), ("fp8_current", "full"), ("nvfp4", "regional")]
)
def test_the_reference_recomputes(recipe, mode):
    assert problems(train_step, recipe=recipe, mode=mode) == []


@pytest.mark.slow
@pytest.mark.parametrize("keeps_roundings", [True, False])
def test_inductor_may_fuse_a_recomputation_in_its_own_way(keeps_roundings, monkeypatch):
    if not keeps_roundings:
        monkeypatch.setattr(compat, "keeping_roundings", contextlib.nullcontext)
    assert_passes(judge(train_step, OP, mode="full", shapes="static", variant=CHECKPOINT))


def test_a_step_that_ignores_the_variant_fails(monkeypatch):
    monkeypatch.setattr(
        reference_passes, "checkpoint_each", lambda first, second: checkpoint_each(first)
    )
    (problem,) = problems(train_step)
    assert "recompute the input of layers.1.attention.qkv, layers.1.attention.out," in problem
    assert "layers.0" not in problem


def test_a_trace_that_drops_the_checkpoints_fails(monkeypatch):
    monkeypatch.setattr(tracing, "recompute", lambda graph: False)
    (problem,) = problems(train_step, mode="regional")
    assert problem.startswith("expected the backward pass to recompute the input of layers.0.")


def test_a_recomputation_with_other_bits_fails():
    def drifting(model):
        calls = iter(range(10**6))
        norm = model.layers["1"].mlp_norm
        norm.register_forward_hook(lambda _, args, y: y * (1 + 2.0**-7 * (next(calls) % 2)))

    found = problems(changed(drifting))
    assert found
    assert all("expected the recomputed input of layers.1.mlp.gate_up to be" in p for p in found)


def test_a_checkpoint_that_frees_nothing_fails():
    def logging(model):
        kept = []
        mlp = model.layers["0"].mlp
        mlp.down.register_forward_pre_hook(lambda _, args: kept.append(args[0].detach().float()))

    (problem,) = problems(changed(logging))
    assert problem.startswith("expected the checkpoint from layers.0.attention.qkv to layers.0.mlp")


def test_a_recomputation_outside_the_recipe_is_named(monkeypatch):
    def forgetful(block):
        """As when the context that turns FP8 on has been left before the backward pass."""
        layer, calls = block.mlp.gate_up, iter(range(10**6))
        quantized = layer.forward

        def forward(x):
            wide = (
                nn.functional.linear(x.detach(), layer.weight.detach()) if next(calls) % 2 else None
            )
            y = quantized(x)
            return y if wide is None else y + (wide - y.detach())

        layer.forward = forward

    found = problems(changed(lambda model: forgetful(model.layers["0"])))
    assert found[0].startswith(
        "expected the recomputed forward GEMM of layers.0.mlp.gate_up in FP8"
    )
    assert "the recomputed output of layers.0.mlp.gate_up" in found[1]


@pytest.mark.parametrize(("recipe", "name"), [("fp8_rowwise", "tiny"), ("mxfp8", "tiny_moe")])
def test_checkpoints_change_no_bit_of_a_traced_step(recipe, name):
    model, plain = (llamas.llama(recipe, name, device="cpu") for _ in range(2))
    checkpoint_each(*model.layers.values())
    step, batch = (
        TrainStep(model, cross_entropy, backend=llamas.Recorder()),
        llamas.text(device="cpu"),
    )
    seen = step(*batch), llamas.gradients(model)
    torch.testing.assert_close(seen, llamas.eagerly(plain, *batch), rtol=0, atol=0)


def test_a_checkpoint_keeps_its_random_draws_and_its_keywords():
    class Noisy(nn.Module):
        def forward(self, x, *, debug):  # a name that torch's checkpoint has itself
            return (x * torch.rand_like(x) * debug).square()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.noisy = llamas.float8_linear(), Noisy()

        def forward(self, x):
            return self.noisy(self.layer(x), debug=2)

    checkpoint_each((model := Model()).noisy)
    step = TrainStep(model, lambda y, _: y.sum(), backend=llamas.Recorder())
    x = torch.randn(16, 32, dtype=torch.bfloat16)
    torch.manual_seed(0)
    model(x).sum().backward()
    expected = llamas.gradients(model)
    torch.manual_seed(0)
    step(x, x)
    torch.testing.assert_close(llamas.gradients(model), expected, rtol=0, atol=0)


def test_a_pipeline_stage_takes_checkpoints():
    model, batch = llamas.llama(layers=2, device="cpu"), llamas.text(device="cpu")
    checkpoint_each(*model.layers.values())
    (first, last), settings = model.stages(2), {"backend": llamas.Recorder()}
    stages = [
        reference.PipelineStage(first, **settings),
        reference.PipelineStage(last, cross_entropy, **settings),
    ]
    assert_same_step(model, functools.partial(reference.pipeline_step, stages), batch)


def test_a_ready_configuration_trains_in_nvfp4_with_checkpoints():
    config = reference.TrainingConfig(
        model=reference.LLAMAS["tiny"], recipe="nvfp4", mode="eager", batch=2, length=32
    )
    config = dataclasses.replace(config, activation_checkpoint=True, learning_rate=1e-2)
    (model, first), *_, (_, last) = reference.train(config)
    assert isinstance(model.layers["0"].mlp.down, nvfp4.NVFP4Linear)
    assert last < first


# NVFP4


@pytest.mark.parametrize("variant", ["base", "nearest_rounding", "frozen_weight"])
def test_the_reference_is_right_in_nvfp4(variant):
    assert wrong_tensors(train_step, OP, "nvfp4", variant) == {}


def test_a_traced_step_draws_as_eager_mode_does_for_any_number_of_rows():
    model, compiled = llamas.llama("nvfp4", device="cpu"), llamas.Recorder()
    step = TrainStep(model, cross_entropy, mode="full", dynamic=True, backend=compiled)
    for rows in (2, 3):
        assert_same_step(model, step, llamas.text(rows, device="cpu"))
    assert len(compiled) == 1


def with_quantizer(role, **changes):
    def change(model):
        layer = model.get_submodule(LAST)
        quantizer = dataclasses.replace(getattr(layer.quantizers, role), **changes)
        layer.quantizers = layer.quantizers._replace(**{role: quantizer})

    return changed(change)


def test_gradients_that_are_rounded_to_nearest_fail():
    wrong = wrong_tensors(with_quantizer("grad_output", stochastic=False), OP, "nvfp4")
    assert wrong.keys() == {LAST, f"grad_{LAST}.weight"}
    assert all("from the expectation of stochastic rounding" in v.problem for v in wrong.values())
    assert all(verdict.value < verdict.limit for verdict in wrong.values())


def test_a_rotation_of_one_operand_only_fails():
    wrong = wrong_tensors(with_quantizer("input", hadamard=False), OP, "nvfp4")
    assert wrong.keys() == {f"grad_{LAST}.weight"}


def test_weights_in_rows_of_16_fail():
    wrong = wrong_tensors(with_quantizer("weight", block=(1, 16)), OP, "nvfp4")
    assert wrong[LAST].problem.startswith("the forward GEMM")


def test_a_gradient_that_is_six_percent_small_fails():
    def shrinking(model):
        model.get_submodule(LAST).weight.register_hook(lambda grad: 0.94 * grad)

    ((name, verdict),) = wrong_tensors(changed(shrinking), OP, "nvfp4").items()
    assert name == f"grad_{LAST}.weight"
    assert "of its size, saw -6." in verdict.problem


def test_a_saved_operand_that_was_never_cast_fails():
    """Its distance from the mean is about that of stochastic rounding itself."""
    rng, recipe = torch.Generator().manual_seed(0), RECIPES["nvfp4"]
    gradient, weight = (torch.randn(rows, 64, generator=rng).bfloat16() for rows in (192, 128))
    a, b = Operand(gradient, recipe.grad_output), Operand(weight, recipe.weight)
    expected = GemmExpectation(a, b, torch.Size((192, 128)), FLOAT32, FLOAT32_SUM)
    drawn = next(a.legal()).drawn(rng).values
    assert not expected.judge([drawn @ next(b.legal()).values.t()]).problem
    for first in (drawn, a.unquantised):
        assert (
            "an unquantised second operand" in expected.judge([first @ b.unquantised.t()]).problem
        )


def test_a_frozen_seed_fails():
    def frozen(model):
        model.register_forward_pre_hook(lambda *_: torch.manual_seed(0) and None)

    wrong = wrong_tensors(changed(frozen), OP, "nvfp4")
    assert {LAST, f"grad_{LAST}.weight"} <= wrong.keys()
    assert all(v.problem.endswith("saw two calls agree") for v in wrong.values())


def left_in_bfloat16(model):
    layer = model.get_submodule(LAST)
    layer.forward = lambda x: nn.functional.linear(x, layer.weight)


def test_a_layer_that_is_not_in_fp4_is_named():
    assert problems(changed(left_in_bfloat16), "base", "nvfp4") == [
        f"expected the {gemm} GEMM of {LAST} in FP4, saw an operand in torch.bfloat16"
        for gemm in llamas.CASTS
    ]
    left_in_bfloat16(model := llamas.llama("nvfp4"))
    with pytest.raises(ValueError, match="its first operand is never cast to FP4"):
        TrainStep(model, cross_entropy)(*llamas.text())


def test_a_rotations_float32_sum_may_lose_a_tiny_term():
    """The rest of a run often adds up to a tie of bfloat16, which the tiny term would decide."""
    x = torch.randn(16, 16384, generator=torch.Generator().manual_seed(0)).bfloat16()
    x[8] *= 2.0**-30
    operand = Operand(x, RECIPES["nvfp4"].input, columnwise=True)
    exact = next(operand.legal())
    ours = NVFP4Quantizer(hadamard=True).columnwise(x).dequantize().double()
    forms = operand.with_other_ties(exact)
    *by_scales, _, _ = fits = [torch.isclose(form, ours) for form in forms]
    assert not torch.stack(by_scales).any(dim=0).all()
    assert torch.stack(fits).any(dim=0).all()

    x[8] = 0  # and an exact sum has no such freedom
    operand = Operand(x.where(x.abs() > 2.0**-8, 0), RECIPES["nvfp4"].input, columnwise=True)
    exact, *_, above, below = operand.with_other_ties(next(operand.legal()))
    assert torch.equal(above, exact)
    assert torch.equal(below, exact)
