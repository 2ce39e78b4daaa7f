"""Each dimension at the sizes of real use: the stretched call, and what is judged of it."""

import re

import pytest
import torch

import quantcheck
from quantcheck.harness.judge.checks import real_sizes
from quantcheck.harness.ops import OPS, dimensions
from quantcheck.harness.ops.real_sizes import sampled
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.plan.tiers import full_tier, quick_tier
from quantcheck.harness.runner.replay import as_saved, replay
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.suites.mutants.catalogue import SUBJECTS
from quantcheck.suites.mutants.controls import PAGED
from quantcheck.suites.mutants.plain import schemes
from quantcheck.suites.subjects import reference
from suites.unit.helpers import ON_CPU, assert_passes, config_of, failures, judge


def quantized(builder, recipe="fp8_current", **options):
    return judge(builder, "quantize", recipe, shapes="static", **options)


def changing(change):
    def build(case):
        right = schemes.quantizer()(case)
        return lambda x: change(right(x))

    return build


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_op_passes_the_thresholds_and_leaves_a_short_last_tile(op):
    config = config_of(None, op.name, "fp8_static" if "attention" in op.name else "fp8_current")
    sizes = {d.name: d.size for real in op.real_sizes(config.setting) for d in real.dimensions}
    assert sizes["tokens"] > 65_536
    assert len(sizes) > 1
    assert all(size > 16_384 for name, size in sizes.items() if "features" in name)
    assert ("grouped" in op.name or op.name == "moe") == (sizes.get("experts", 0) > 256)
    assert all(size % 128 for size in sizes.values())


@pytest.mark.parametrize("variant", ["base", "ragged"])
def test_the_stretched_call_has_the_judged_problem_s_results(variant):
    def step(sample):
        x, dy = sample.args[0].double(), sample.grads["output"].double()
        weight = sample.params["weight"].double()
        return {"output": x @ weight.t(), "grad_input": dy @ weight, "grad_weight": dy.t() @ x}

    config = config_of(None, "linear", variant=variant)
    for real in config.op.real_sizes(config.setting):
        inputs = config.inputs.at(real)
        assert real.dimensions[0].size in (
            *inputs.given.args[0].shape,
            len(inputs.given.params["bias"]),
        )
        kept, _ = sampled(real, inputs.signature, step(inputs.given))
        torch.testing.assert_close(kept, step(inputs.sample))


@pytest.mark.parametrize("row", [64, 130, 16_383, 40_000, 65_535, 65_599])
def test_one_wrong_value_in_any_block_fails(row):
    def spoil(values):
        values[row : row + 1, 5] += 1 if len(values) > 65_536 else 0
        return values

    (problem,) = failures(quantized(changing(spoil))).values()
    assert problem.startswith("[65,600 tokens]")
    assert str(row // 64 * 64) in re.findall(r"\d+", problem.partition("at each of")[2])


def test_a_result_that_is_cut_short_is_named():
    (problem,) = failures(quantized(changing(lambda values: values[:65_536]))).values()
    assert "output of shape (65536, 64) lacks 65,600 tokens" in problem


@pytest.mark.parametrize("recipe", ["fp8_rowwise", "mxfp8"])
def test_scales_may_come_flattened(recipe):
    def build(case):
        right = reference.quantize(case).call
        return lambda x: (q := right(x))._replace(scales=q.scales.flatten())

    assert_passes(quantized(build, recipe))


def test_a_subject_that_declines_a_size_is_judged_as_far_as_it_goes():
    def up_to_5000_rows(values):
        if len(values) > 5000:
            raise quantcheck.Unsupported("too many rows")
        return values

    row = quantized(changing(up_to_5000_rows))
    assert_passes(row)
    assert row.largest == {"tokens": 4160, "features": 16_448}


def test_a_cell_without_real_sizes_states_its_own():
    assert quantized(schemes.quantizer(), variant="float32").largest == {
        "tokens": 192,
        "features": 128,
    }


def test_an_interpreted_kernel_goes_as_far_as_its_budget(monkeypatch):
    pytest.importorskip("triton")
    from quantcheck.suites.mutants.controls import launching

    monkeypatch.setattr(real_sizes, "_INTERPRETED_WORK", 0)
    row = quantized(launching(), **ON_CPU)
    assert_passes(row)
    assert row.largest == {"tokens": 640, "features": 640}


def test_a_failure_at_a_real_size_can_be_replayed():
    config = config_of(None, "quantize", "fp8_rowwise")
    calls = [as_saved(config.inputs.at(config.op.real_sizes(config.setting)[0]))]
    for name, wrong in (("rows_in_16_bits", {"output"}), ("row_bytes", set())):
        cell = config.cell._replace(subject=name)
        assert replay(getattr(SUBJECTS, name), Request(cells=[cell.id]), calls)[1].keys() == wrong


def test_the_variant_past_int32_runs_only_where_it_is_named_and_on_a_gpu():
    subject, named = SUBJECTS.fused_linear, {"variant": ["past_int32"]}
    for tier in (quick_tier, full_tier):
        assert "past_int32" not in {cell.variant for cell in tier(subject, {}, on_gpu=True)}
    cell = Cell(subject.name, "linear", "fp8_current", "eager", "static", "none", "past_int32")
    assert cell in full_tier(subject, named, on_gpu=True)
    planner = Planner(Request(), [subject])
    assert planner.plan(cell, GENERATIONS["sm90"]).skip is None
    assert "need a GPU" in planner.plan(cell, GENERATIONS["cpu"]).skip


@pytest.mark.parametrize("op", [op for op in OPS.values() if "past_int32" in op.variants])
def test_the_variant_past_int32_makes_such_a_tensor(op):
    config = config_of(None, op.name, "fp8_static", "past_int32")
    for real in op.real_sizes(config.setting):
        rows, *columns = (each.size for each in real.dimensions)
        if not columns:
            sample = config.inputs.at(real).sample
            paged = sample.params.get("key_cache")
            columns = [(sample.args[1][:, 0] if paged is None else paged[0]).numel()]
        assert rows * columns[0] > 2**31


@pytest.mark.parametrize("bits", [22, 23])
def test_the_variant_past_int32_sees_an_offset_that_wraps(monkeypatch, bits):
    """With 2²¹ elements in place of 2³¹, so that it runs on a CPU."""
    monkeypatch.setattr(dimensions, "_PAST_INT32", (2**11, 2**10))

    def wrapping(values):
        offsets = torch.arange(values.numel(), device=values.device) % 2 ** (bits - 1)
        return values.flatten()[offsets].view(values.shape)

    row = quantized(changing(wrapping), variant="past_int32")
    assert row.largest == {"tokens": 2112, "features": 1088}
    assert row.outcome == {22: "failed", 23: "passed"}[bits]


@pytest.mark.slow
def test_a_paged_cache_states_its_longest_chunk_apart_from_its_tokens():
    row = judge(PAGED.build, "paged_attention", "fp8_static", "eager", "static", "prefill")
    assert row.largest == {"tokens": 65_537, "new tokens in a sequence": 1025}


def test_a_gpu_with_too_little_memory_for_that_variant_is_no_failure(monkeypatch):
    monkeypatch.setattr(dimensions, "_PAST_INT32", (2**10, 2**10))

    def exhausting(values):
        if values.numel() > 2**20:
            raise torch.OutOfMemoryError
        return values

    row = quantized(changing(exhausting), variant="past_int32")
    assert (row.outcome, row.reason[:29]) == ("skipped", "the GPU has too little memory")
