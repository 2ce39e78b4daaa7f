"""Planted faults for `graph_breaks`, `fallback`, `recompiles` and `capture`."""

import gc
import itertools
import warnings
import weakref

import pytest
import torch

import quantcheck
from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.tape import Replay
from quantcheck.reference_impl import fallback
from quantcheck.reference_impl.kernels import tuning
from quantcheck.suites.mutants.plain import schemes
from quantcheck.suites.mutants.plain.linears import after
from quantcheck.suites.subjects import reference
from suites.unit.helpers import (
    ON_GPU,
    assert_passes,
    check,
    config_of,
    entry,
    failed_checks,
    failures,
    judge,
    needs_gpu,
    only,
)


def bfloat16(case):
    weight, bias = case.params["weight"], case.params["bias"]
    return lambda x: torch.nn.functional.linear(x, weight, bias)


def planted(change, mode="aot_eager", shapes="static"):
    return judge(after(change, bfloat16), recipe="bf16", mode=mode, shapes=shapes)


@torch.library.custom_op("quantcheck_tests::through", mutates_args=())
def through(value: torch.Tensor, fault: str) -> torch.Tensor:
    return BODIES[fault](value)


through.register_fake(lambda value, fault: torch.empty_like(value))
through.register_autograd(lambda ctx, gradient: (gradient, None))


def reads_item(value):
    assert not value.isinf().any().item()
    return value.clone()


def reads_list(value):
    value[0, :1].tolist()
    return value.clone()


def builds_on_host(value):
    return value * torch.tensor([1.0], dtype=value.dtype, device=value.device)


def builds_a_scalar(value):
    return value * torch.tensor(1.0, device=value.device)


BODIES = {f.__name__: f for f in (reads_item, reads_list, builds_on_host, builds_a_scalar)}


@pytest.mark.parametrize(("shapes", "graphs"), [("static", 1), ("dynamic", 1), ("auto", 2)])
@only("graph_breaks", "numerics", "recompiles")
def test_a_correct_subject_uses_exactly_its_budget(shapes, graphs):
    row = planted(lambda y, x, case: y, shapes=shapes)
    assert_passes(row)
    assert (check(row, "recompiles").value, check(row, "recompiles").limit) == (graphs, graphs)


def test_a_graph_break_is_named_and_numerics_still_run():
    def breaks(y, x, case):
        print(end="")
        return y

    row = planted(breaks)
    assert failed_checks(row) == {"graph_breaks"}
    assert failures(row)["graph_breaks"].endswith('print(end="")')
    assert "Hint" not in failures(row)["graph_breaks"]
    assert check(row, "numerics", "output").outcome == "passed"


@pytest.mark.parametrize(
    "condition",
    [lambda x: len(x) > 256, lambda x: not torch.is_grad_enabled()],
    ids=["big", "eval"],
)
@only("graph_breaks", "numerics", "state")
def test_a_break_that_only_later_calls_reach(condition):
    def breaks(y, x, case):
        if condition(x):
            print(end="")
        return y

    assert failed_checks(planted(breaks, shapes="auto")) - {"recompiles"} == {"graph_breaks"}


@only("numerics")
def test_skipping_graph_breaks_lets_the_other_checks_judge():
    skip = entry("skip", "graph_breaks")
    builder = after(lambda y, x, case: print(end="") or y, bfloat16)
    assert_passes(judge(builder, recipe="bf16", mode="aot_eager", entries=[skip]))


@only("graph_breaks")
def test_a_subject_that_opts_out_of_compiling_fails():
    row = judge(
        lambda case: torch.compiler.disable(bfloat16(case)), recipe="bf16", mode="aot_eager"
    )
    assert failed_checks(row) == {"graph_breaks"}


@only("graph_breaks", "recompiles")
def test_a_frame_that_silently_stays_eager_fails():
    with torch.compiler.set_stance("force_eager"):
        row = planted(lambda y, x, case: y)
    assert failed_checks(row) == {"graph_breaks", "recompiles"}
    assert "stayed eager" in failures(row)["graph_breaks"]


def test_what_runs_eagerly_must_compile(monkeypatch):
    def broken(*args, **kwargs):
        raise RuntimeError("no lowering")

    monkeypatch.setattr("quantcheck.harness.compat.compiler.compile_graph", broken)
    row = planted(lambda y, x, case: y)
    assert failed_checks(row) == {"graph_breaks"}
    assert "no lowering" in failures(row)["graph_breaks"]
    assert check(row, "numerics").outcome == "skipped"


@pytest.mark.parametrize("shapes", ["dynamic", "auto"])
@only("graph_breaks", "numerics", "recompiles")
def test_specialising_on_the_token_count_names_the_guard(shapes):
    def specialises(y, x, case):
        for _ in range(x.shape[0] // 64):
            y = y.clone()
        return y

    row = planted(specialises, shapes=shapes)
    assert failed_checks(row) == {"recompiles"}
    assert check(row, "recompiles").value == 3
    assert "args[0]" in failures(row)["recompiles"]


@only("graph_breaks", "recompiles")
def test_a_python_counter_recompiles_and_names_the_guard():
    class Counting(torch.nn.Module):
        def __init__(self, case):
            super().__init__()
            self.layer, self.calls = bfloat16(case), 0

        def forward(self, x):
            self.calls = self.calls + 1
            return self.layer(x)

    row = judge(Counting, recipe="bf16", mode="aot_eager", shapes="static")
    assert failed_checks(row) == {"recompiles"}
    assert ".calls == " in failures(row)["recompiles"]


class SetsItselfUp(torch.nn.Module):
    """Each of its first calls takes one step of that."""

    def __init__(self, case, steps):
        super().__init__()
        self.layer, self.left = bfloat16(case), ["step"] * steps

    def forward(self, x):
        if self.left:
            self.left = self.left[1:]
        return self.layer(x)


@pytest.mark.parametrize(("shapes", "graphs"), [("static", 2), ("dynamic", 2), ("auto", 3)])
@pytest.mark.parametrize("checks", [(), ("numerics",)], ids=["alone", "after_numerics"])
def test_a_first_call_may_set_the_subject_up(shapes, graphs, checks):
    with only("graph_breaks", "recompiles", *checks):
        row = judge(lambda c: SetsItselfUp(c, 1), recipe="bf16", mode="aot_eager", shapes=shapes)
    found = check(row, "recompiles")
    assert (found.outcome, found.value, found.limit) == ("passed", graphs, graphs)
    assert "set the subject up" in found.detail


@only("graph_breaks", "recompiles")
def test_setting_up_may_not_take_a_second_call():
    row = judge(lambda c: SetsItselfUp(c, 2), recipe="bf16", mode="aot_eager", shapes="static")
    assert "expected at most 2 graph(s)" in failures(row)["recompiles"]


@only("graph_breaks", "recompiles")
def test_one_more_graph_for_other_inputs_is_not_taken_for_setting_up():
    first = config_of(bfloat16, "linear", "bf16").setting.token_counts[0]
    row = planted(lambda y, x, case: y.clone() if len(x) > first else y, shapes="dynamic")
    assert "expected at most 1 graph(s)" in failures(row)["recompiles"]


# With quantised weights, the reference does not compile delayed scaling.
DECLINED = {"recipe": "fp8_delayed", "mode": "aot_eager", "variant": "fp8_weights"}


@only("graph_breaks", "fallback", "numerics")
def test_delayed_scaling_falls_back_with_its_reason():
    row = judge(reference.module, **DECLINED)
    assert_passes(row)
    assert check(row, "fallback").outcome == "passed"
    assert check(row, "graph_breaks").outcome == "skipped"


@only("graph_breaks", "fallback")
def test_a_fallback_may_be_silent_like_upstreams_but_not_repeat_itself(monkeypatch):
    warn = fallback._warn
    monkeypatch.setattr(fallback, "_warn", lambda message: None)
    row = judge(reference.module, **DECLINED, shapes="static")
    assert check(row, "fallback").outcome == "passed"
    monkeypatch.setattr(fallback, "_warn", lambda message: (warn(message), warn(message)))
    row = judge(reference.module, **DECLINED, shapes="static")
    assert failures(row) == {
        "fallback": "expected at most one warning that matches /delayed/ in a call that traces "
        "nothing, saw 2"
    }


@only("graph_breaks", "fallback")
def test_a_fallback_that_differs_from_eager():
    builder = after(lambda y, x, case: y * (1 + torch.compiler.is_compiling()), reference.module)
    row = judge(builder, **DECLINED, shapes="static")
    assert "output: expected the bits of eager mode" in failures(row)["fallback"]


@only("graph_breaks")
def test_a_fallback_without_a_reason_is_a_graph_break(monkeypatch):
    monkeypatch.setattr(fallback, "graph_break", lambda message: torch._dynamo.graph_break())
    with warnings.catch_warnings(action="ignore"):
        row = judge(reference.module, **DECLINED)
    assert failed_checks(row) == {"graph_breaks"}


@only("capture")
def test_capture_passes_and_says_what_kind_of_evidence_it_has():
    row = judge(reference.module, recipe="nvfp4", mode="reduce-overhead", shapes="static")
    assert check(row, "capture").outcome == "passed"
    assert check(row, "capture").evidence == ("gpu" if ON_GPU else "offline")
    assert row.evidence == ("gpu" if ON_GPU else "cpu")


@pytest.mark.parametrize(
    ("fault", "line"),
    [("reads_item", ".any().item()"), ("reads_list", ".tolist()"), ("builds_on_host", "[1.0]")],
)
@only("capture")
def test_a_host_exchange_inside_a_custom_op_is_named_by_its_line(fault, line):
    row = planted(lambda y, x, case: through(y, fault), mode="reduce-overhead")
    assert failed_checks(row) == {"capture"}
    assert "test_compile_checks.py" in failures(row)["capture"]
    assert line in failures(row)["capture"]


@only("capture")
def test_a_host_read_in_traced_code_is_named_by_its_line():
    def reads(y, x, case):
        return y * x.isnan().sum().clamp(1, 1).item()

    row = planted(reads, mode="reduce-overhead")
    assert "clamp(1, 1).item()" in failures(row)["capture"]


@only("capture")
def test_a_weight_cache_that_python_refreshes_is_stale_on_replay(monkeypatch):
    """Right when called, since it sees the weight's version change. A replay runs no Python."""
    cache = {}

    def cached(weight):
        key = weight.data_ptr(), weight._version
        if key not in cache:
            cache[key] = weight, weight.clone()
        return cache[key][1].clone()

    def builder(case):
        weight, bias = case.params["weight"], case.params["bias"]
        return lambda x: torch.nn.functional.linear(x, through(weight, "cached"), bias)

    monkeypatch.setitem(BODIES, "cached", cached)
    row = judge(builder, recipe="bf16", mode="reduce-overhead", shapes="static")
    assert failed_checks(row) == {"capture"}
    assert ON_GPU or "[replay on step_1] output" in failures(row)["capture"]


@only("capture")
def test_stochastic_rounding_seeded_on_the_host_repeats_on_replay(monkeypatch):
    pool, turn = {}, itertools.count()

    def from_a_pool(values):
        """Fresh on every call, but the offset is a Python number that a graph bakes in."""
        start = next(turn) * 7919 % 2**20
        return pool["noise"][start : start + values.numel()].view(values.shape).clone()

    pool["noise"] = torch.rand(2**21, device="cuda" if ON_GPU else "cpu")
    monkeypatch.setattr(torch, "rand_like", from_a_pool)
    monkeypatch.setattr(tuning, "TUNINGS", {})  # the kernels draw their own
    row = judge(reference.quantize, "quantize", "nvfp4", "reduce-overhead", "static", "grad_output")
    assert failed_checks(row) == {"capture"}
    assert "[replay on gaussian] output: the mean of 24 calls" in failures(row)["capture"]


@only("capture", "numerics")
def test_a_fault_that_compiling_brings_is_not_the_replays():
    row = planted(
        lambda y, x, case: y * (1 + torch.compiler.is_compiling()), mode="reduce-overhead"
    )
    assert (failed_checks(row), check(row, "capture").outcome) == ({"numerics"}, "passed")


@needs_gpu
def test_zero_skips_is_no_proof_of_capture():
    with torch._inductor.config.patch({"triton.force_cudagraphs_warmup": True}):
        row = planted(lambda y, x, case: y, mode="reduce-overhead")
    assert failed_checks(row) == {"capture"}
    assert "saw no capture" in failures(row)["capture"]


@pytest.mark.parametrize("inside", [False, True])
def test_a_host_scalar_around_the_call_is_no_exchange(inside):
    def builder(case):
        call = after(lambda y, x, case: through(y, "builds_a_scalar") if inside else y, bfloat16)
        return quantcheck.Hooked(call(case), around=lambda call, x: call(x) * torch.tensor(1.0))

    config = config_of(builder, "linear", "bf16", mode="aot_eager")
    assert bool(Replay(Instances(config).traced, config.inputs).tape.hazards) == inside


@only("graph_breaks")
def test_pytest_captures_no_structured_trace(caplog):
    planted(lambda y, x, case: y)
    assert not [record for record in caplog.records if record.name == "torch.__trace"]


@only("graph_breaks", "numerics", "state")
def test_a_reset_frees_the_symbolic_shapes_of_a_cell():
    earlier = set(compiler._shape_envs)
    assert_passes(judge(schemes.quantizer(), "quantize", "mxfp8", "aot_eager", "dynamic"))
    traced = [weakref.ref(each) for each in set(compiler._shape_envs) - earlier]
    compiler.reset_compiler()
    for _ in range(2):  # the first frees the tensors that hold the rest from C++
        gc.collect()
    # torch's tracker of random numbers keeps the last one.
    assert sum(each() is not None for each in traced) <= 1 < len(traced)
