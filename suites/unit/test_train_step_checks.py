"""Planted faults in a training step, and the checks that must catch them."""

import dataclasses
import functools

import pytest
import torch
from torch import nn

from quantcheck import Hooked
from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks import capture, recompiles, structure
from quantcheck.harness.judge.verdicts import judge_calls
from quantcheck.reference import TrainStep, cross_entropy
from quantcheck.reference_impl.llama import feed_forward
from quantcheck.reference_impl.llama import model as llama_model
from quantcheck.reference_impl.passes.training import regions, step
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul
from quantcheck.suites.subjects.reference_passes import llama, train_step
from suites.unit.helpers import (
    ON_CPU,
    assert_passes,
    config_of,
    failures,
    findings_of,
    judge,
    only,
    wrong_tensors,
)
from suites.unit.llamas import CASTS, LAYERS, drop

OP = "train_step"


@pytest.fixture
def without_inductor(monkeypatch):
    monkeypatch.setattr(compiler, "compile_graph", lambda graph, *args, **kwargs: graph)


def changed(change):
    def builder(case):
        change(model := llama(case))
        return train_step(case, model)

    return builder


def problems(check, builder, variant="base", mode="eager", recipe="fp8_current"):
    config = config_of(builder, OP, recipe, variant, mode=mode, **ON_CPU)
    return [problem for finding in findings_of(check, config) for problem in finding.problems]


@pytest.mark.slow
def test_the_reference_passes_in_regions_under_inductor():
    row = judge(train_step, OP, mode="regional", shapes="static", variant="pipeline")
    assert_passes(row)
    names = {"graph_breaks", "capture", "numerics", "recompiles", "structure", "state", "contract"}
    assert {check.name for check in row.checks if check.outcome == "passed"} == names


@pytest.mark.slow
def test_the_reference_passes_with_experts():
    assert_passes(judge(train_step, OP, "mxfp8", shapes="static", variant="experts"))


@pytest.mark.parametrize("gemm", CASTS)
@pytest.mark.parametrize("layer", [f"layers.0.{name}" for name in LAYERS])
def test_one_gemm_in_bfloat16_is_named_by_two_checks(layer, gemm):
    builder = changed(lambda model: drop(model.get_submodule(layer), gemm))
    assert problems(structure, builder, "unprobed") == [
        f"expected the {gemm} GEMM of {layer} in FP8, saw an operand in torch.bfloat16"
    ]
    ((name, verdict),) = wrong_tensors(builder, OP).items()
    assert name == (f"grad_{layer}.weight" if gemm == "weight gradient" else layer)
    assert gemm == "weight gradient" or verdict.problem.startswith(f"the {gemm} GEMM")
    assert verdict.value > 0.9


def test_a_layer_that_was_never_converted_is_named():
    def restore(model):
        plain = nn.Linear(1, 1, bias=False)
        plain.weight = model.layers["0"].mlp.down.weight
        model.layers["0"].mlp.down = plain

    assert [p.partition(" in FP8")[0] for p in problems(structure, changed(restore))] == [
        f"expected the {gemm} GEMM of layers.0.mlp.down" for gemm in CASTS
    ]


def set_config(**changes):
    return lambda model: setattr(model, "config", dataclasses.replace(model.config, **changes))


def scale_gradient(name, factor):
    return lambda model: model.get_parameter(name).register_hook(lambda grad: grad * factor)


@pytest.mark.parametrize(
    ("change", "tensor"),
    [
        (set_config(rope_scaling=None), "layers.0.attention.out"),
        (set_config(rope_theta=450_000.0), "layers.0.attention.out"),
        (lambda model: setattr(model.layers["0"].mlp_norm, "eps", 0.2), "layers.0.mlp.gate_up"),
        (scale_gradient("embedding.weight", 1.03), "grad_embedding.weight"),
        (scale_gradient("norm.weight", 0.97), "grad_norm.weight"),
    ],
)
def test_a_fault_between_the_layers_is_found_where_it_is(change, tensor):
    assert tensor in wrong_tensors(changed(change), OP)


@pytest.mark.slow
def test_the_embeddings_gradient_is_judged_at_many_tokens():
    def losing_the_last_sequence(model):
        def hook(module, args, output):
            output.register_hook(lambda grad: torch.cat([grad[:-1], 0 * grad[-1:]]))

        model.embedding.register_forward_hook(hook)

    def wrong(builder):
        config = config_of(builder, OP)
        inputs = config.inputs.at(config.op.real_sizes(config.setting)[0])
        verdicts = judge_calls(Instances(config).build(inputs).run, inputs)
        return {name for name, verdict in verdicts.items() if verdict.problem}

    assert wrong(train_step) == set()
    assert wrong(changed(losing_the_last_sequence)) == {"grad_embedding.weight"}


def test_a_loss_that_is_one_percent_off():
    def builder(case):
        call = train_step(case).call
        return lambda *args: (loss := call(*args)) + 0.01 * loss.detach()

    assert wrong_tensors(builder, OP).keys() == {"output"}


def test_without_probes_a_gross_fault_still_fails(monkeypatch):
    monkeypatch.setattr(llama_model, "rotate", lambda heads, *angles: heads)
    assert "grad_layers.0.attention.qkv.weight" in wrong_tensors(train_step, OP, variant="unprobed")


def test_experts_whose_scales_span_two_groups_fail(monkeypatch):
    monkeypatch.setattr(feed_forward, "ALIGNMENT", 16)
    assert "layers.0.mlp.gate_up" in wrong_tensors(train_step, OP, "mxfp8", "experts")


def test_a_subject_that_forgets_its_probes_is_told():
    def builder(case):
        model = llama(case)
        return lambda tokens, targets: cross_entropy(model(tokens), targets)

    assert "call case.probe(...)" in wrong_tensors(builder, OP)["output"].problem


def test_hoppers_accumulator_raises_no_alarm(monkeypatch):
    def on_hopper(a, b, scale_a, scale_b, out_dtype, **unused):
        return (truncating_matmul(a, b.t()) * scale_a * scale_b).to(out_dtype)

    monkeypatch.setattr(torch, "_scaled_mm", on_hopper)

    def builder(case):
        return train_step(dataclasses.replace(case, native=True))

    assert not wrong_tensors(builder, OP, device=torch.device("cpu"), generation="sm90")


def test_a_region_that_stays_eager_is_named(monkeypatch, without_inductor):
    find = regions.find_regions
    monkeypatch.setattr(regions, "find_regions", lambda graph: find(graph)[1:])
    assert problems(structure, train_step, mode="regional") == [
        "expected the forward GEMM of layers.0.attention.qkv in a compiled region, but it ran "
        "eagerly"
    ]


def test_regions_are_not_a_full_compilation(monkeypatch, without_inductor):
    monkeypatch.setitem(step._COMPILERS, "full", regions.compile_regions)
    assert problems(structure, train_step, mode="full") == [
        "expected the whole step to be compiled, but 3 GEMM(s) ran eagerly"
    ]


def with_trace(make_step):
    def builder(case):
        model = llama(case)
        trace = functools.partial(make_step, model)
        return dataclasses.replace(train_step(case, model), trace=trace)

    return builder


def test_a_step_that_runs_its_python_again_fails_recompiles(without_inductor):
    def peeking(model, **settings):
        real = TrainStep(model, cross_entropy, **settings)
        return lambda tokens, targets: (model(tokens), real(tokens, targets))[1]

    (problem,) = problems(recompiles, with_trace(peeking), mode="regional")
    assert problem.startswith("expected at most 1 graph(s) for 5 calls")


def test_a_step_that_reads_its_loss_fails_capture(without_inductor):
    def logging(model, **settings):
        real = TrainStep(model, cross_entropy, **settings)
        return lambda *args: (loss := real(*args), loss.item())[0]

    assert ".item()" in problems(capture, with_trace(logging), mode="full")[0]


def test_a_step_that_bypasses_the_backend_gets_one_message():
    def by_itself(model, *, backend, **settings):
        return TrainStep(model, cross_entropy, backend=lambda graph, inputs: graph, **settings)

    with only("graph_breaks", "recompiles", "structure", "capture"):
        row = judge(with_trace(by_itself), OP, mode="full", shapes="static")
    (problem,) = failures(row).values()
    assert problem.startswith("the step did not call backend")
    skipped = [c.name for c in row.checks if c.detail == "the step did not call backend"]
    assert sorted(skipped) == ["capture", "recompiles", "structure"]


def test_a_subject_that_cannot_trace_is_skipped_and_one_that_raises_fails():
    row = judge(lambda case: Hooked(train_step(case).call), OP, mode="full")
    assert (row.outcome, row.reason) == ("skipped", "mode full needs Hooked(..., trace=...)")
    builder = changed(lambda model: drop(model.layers["0"].attention.out, "input gradient"))
    detail = failures(judge(builder, OP, mode="regional"))["graph_breaks"]
    assert "layers.0.attention.out (float8_linear): its input gradient GEMM falls back" in detail
