"""Planted faults for the named fallbacks, and for the state that modules keep."""

import dataclasses
import warnings

import pytest
import torch
from torch._dynamo.comptime import comptime

from quantcheck.reference_impl import fallback
from quantcheck.reference_impl.quantizers.delayed import DelayedQuantizer
from quantcheck.suites.mutants.plain import linears
from quantcheck.suites.subjects import reference
from suites.unit.helpers import (
    assert_passes,
    check,
    failed_checks,
    failures,
    judge,
    only,
)


def cell(builder, name, op="linear", mode="aot_eager"):
    return judge(builder, op, mode=mode, shapes="static", fallback=name)


def hooked(**changes):
    """The reference, with some of its hooks replaced by change(hooks, case)."""

    def build(case):
        hooks = reference.module(case)
        return dataclasses.replace(hooks, **{k: f(hooks, case) for k, f in changes.items()})

    return build


@pytest.mark.parametrize("name", ["debug", "fp8_output", "fuse_wgrad_accumulation"])
@only("graph_breaks", "fallback", "numerics")
def test_the_reference_falls_back_openly(name):
    row = cell(reference.module, name)
    assert_passes(row)
    assert check(row, "fallback").outcome == "passed"
    assert check(row, "graph_breaks").outcome == "skipped"


@only("fallback")
def test_a_checkpoint_must_save_memory():
    def pretending(case):
        return reference.module(dataclasses.replace(case, fallback="none"))

    real, pretended = (
        cell(builder, "checkpoint", "layernorm_mlp", "eager")
        for builder in (reference.module, pretending)
    )
    assert check(real, "fallback").outcome == "passed"
    assert "expected the forward pass to hold less than" in failures(pretended)["fallback"]


def test_a_declared_fallback_that_compiles():
    row = cell(linears.fused(), "cpu_offload")
    assert failed_checks(row) == {"fallback"}
    assert "but it compiled" in failures(row)["fallback"]


@pytest.mark.parametrize("name", ["fsdp_group", "debug"])
@only("graph_breaks", "fallback")
def test_an_error_that_gives_another_reason(name, monkeypatch):
    monkeypatch.setattr(fallback, "graph_break", lambda _: torch._dynamo.graph_break(msg="no"))
    row = cell(reference.module, name)
    assert failed_checks(row) == {"fallback"}
    assert f"expected an error under fullgraph=True that matches /{name[:4]}" in row.reason


@pytest.mark.parametrize(
    ("count", "problem"),
    [
        (0, "expected a warning that matches /offload/, saw none"),
        (2, "expected at most one warning that matches /offload/ in a call that traces nothing"),
    ],
)
@only("graph_breaks", "fallback")
def test_a_named_fallback_that_is_silent_or_warns_twice_in_every_call(count, problem, monkeypatch):
    warn = fallback._warn
    monkeypatch.setattr(fallback, "_warn", lambda text: [warn(text) for _ in range(count)])
    assert failures(cell(reference.module, "cpu_offload"))["fallback"].startswith(problem)


@only("graph_breaks", "fallback")
def test_a_fallback_may_warn_each_time_that_it_is_traced():
    traced = []

    def warn(context):
        traced.append(context)
        warnings.warn("offloading is not compiled", stacklevel=1)

    def builder(case):
        layer = torch.compiler.disable(linears.fused()(case))

        def call(x):
            if torch.compiler.is_compiling():
                comptime(warn)
                torch._dynamo.graph_break(msg="offloading is not compiled")
            return layer(x)

        return call

    with warnings.catch_warnings(action="ignore"):
        row = cell(builder, "cpu_offload")
    assert check(row, "fallback").outcome == "passed"
    assert len(traced) > 2  # one is under fullgraph=True


@only("graph_breaks", "fallback")
def test_a_warning_without_a_graph_break(monkeypatch):
    monkeypatch.setattr("quantcheck.harness.compat.compiler.graph_break_count", lambda: 0)
    assert "expected a graph break" in cell(reference.module, "cpu_offload").reason


@only("fallback")
def test_a_weight_gradient_that_is_not_put_off():
    assert "wait for after_backward" in cell(linears.fused(), "delayed_wgrad", mode="eager").reason


@only("numerics")
def test_a_weight_gradient_that_never_arrives():
    row = cell(hooked(after_backward=lambda *_: None), "delayed_wgrad", mode="eager")
    assert "saw None" in failures(row)["numerics (grad_weight)"]


@only("numerics")
def test_a_gradient_that_misses_main_grad():
    row = cell(linears.fused(), "fuse_wgrad_accumulation", mode="eager")
    assert "numerics (grad_weight)" in failures(row)


@only("fallback")
def test_a_buffer_that_stays_unwritten():
    def around(hooks, case):
        return lambda call, *args, out, dgrad_out: hooks.around(call, *args, out=out)

    row = cell(hooked(around=around), "output_buffers", "grouped_linear", "eager")
    assert failures(row) == {
        "fallback": "expected grad_input in the buffer dgrad_out, saw other values there"
    }


@only("fallback")
def test_debug_hooks_that_miss_the_backward_pass():
    builder = hooked(operands_seen=lambda hooks, case: lambda: hooks.operands_seen()[:2])
    assert "see 6 GEMM operands, saw 2" in cell(builder, "debug", mode="eager").reason


@only("fallback")
def test_debug_hooks_that_see_something_else():
    builder = hooked(operands_seen=lambda *_: lambda: [torch.zeros(1)] * 6)
    assert "see weight as an operand" in cell(builder, "debug", mode="eager").reason


@only("numerics", "state")
def test_an_fp8_output_that_is_not_quantised():
    assert list(failures(cell(linears.fused(), "fp8_output", mode="eager"))) == [
        "numerics (output)",
        "state",
    ]


def with_flag(change):
    def around(hooks, case):
        calls = []

        def call(inner, x, is_first_microbatch):
            calls.append(is_first_microbatch)
            return hooks.around(inner, x, is_first_microbatch=change(calls))

        return call

    return judge(hooked(around=around), shapes="static", variant="weight_caching")


@pytest.mark.slow
def test_cached_weights_compile_within_their_budget():
    row = judge(reference.module, mode="aot_eager", shapes="dynamic", variant="weight_caching")
    assert_passes(row)
    assert check(row, "recompiles").limit == 3


@only("state")
def test_a_cache_that_is_not_refreshed_after_an_optimiser_step():
    row = with_flag(lambda calls: calls[-1] and all(calls))
    assert failed_checks(row) == {"state"}
    assert failures(row)["state"].startswith("[step_2] output")


@only("state")
def test_a_cache_that_is_never_used():
    row = with_flag(lambda calls: True)
    assert failed_checks(row) == {"state"}
    assert failures(row)["state"].startswith("[cached weights, after the parameters changed]")


@only("state")
def test_a_recomputation_that_quantises_differently():
    """As when it runs outside the context that turned quantisation on."""

    def builder(case):
        layer = linears.fused()(case)
        return lambda x: layer(x if torch._C._current_graph_task_id() < 0 else x * 1.03)

    row = judge(builder)
    assert failed_checks(row) == {"state"}
    assert failures(row)["state"].startswith("[torch.utils.checkpoint] grad_weight")


@only("numerics", "state")
def test_a_checkpoint_under_delayed_scaling_keeps_the_history(monkeypatch):
    options = {"recipe": "fp8_delayed", "shapes": "static", "variant": "activation_checkpoint"}
    row = judge(reference.module, **options)
    assert_passes(row)
    assert "the amax history of each" in check(row, "state").detail

    update = DelayedQuantizer.update

    def twice(quantizer):
        amax = quantizer.amax_history[0].clone()
        update(quantizer)
        quantizer.amax_history[0] = amax
        update(quantizer)

    monkeypatch.setattr(DelayedQuantizer, "update", twice)
    row = judge(reference.module, **options)
    assert failed_checks(row) == {"state"}
    assert "[step_1] expected the amax history of input to hold" in row.reason


@only("state")
def test_a_history_under_another_name_is_not_passed_over():
    row = judge(hooked(amax_histories=lambda *_: dict), recipe="fp8_delayed")
    assert row.reason == "state: expected amax_histories to have 'input', saw []"


@pytest.mark.parametrize("variant", ["return_bias", "fp8_weights", "autocast", "inference"])
@pytest.mark.slow
def test_variants_that_change_the_call(variant):
    assert_passes(judge(reference.module, mode="aot_eager", shapes="static", variant=variant))


@only("numerics")
def test_a_returned_bias_that_has_been_added():
    def builder(case):
        layer = linears.fused()(case)
        return lambda x: (layer(x), case.params["bias"])

    assert "numerics (output)" in failures(judge(builder, variant="return_bias"))
    assert (
        "must return output, returned_bias" in judge(linears.fused(), variant="return_bias").reason
    )
