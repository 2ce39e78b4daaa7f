"""`--shape`: a user's own sizes are judged, or the run says why they were not."""

import dataclasses
import runpy

import pytest

import quantcheck
from quantcheck import UsageError
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.ops.user_shapes import call_at
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.spec.shapes import Shape, parse_shape
from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.catalogue import SUBJECTS
from suites.unit.helpers import (
    ON_CPU,
    assert_passes,
    check,
    command,
    config_of,
    failures,
    only,
    rows_in,
    slow,
    write,
)

SUBJECT = """
    import quantcheck
    from quantcheck.suites.mutants.plain import schemes

    subject = quantcheck.Subject("mine")

    @subject.implements("quantize", recipes=["w8a8_fp8"])
    def build(case):
        right = schemes.quantizer()(case)
        return lambda x: right(x) * (1.5 if x.shape == (7, 7168) else 1)
"""


def judged(control, shape, change=lambda result: result, **options):
    def build(case):
        right = control.build(case)
        return lambda *args: change(right(*args))

    options = {"variant": control.variant, "fixed_weights": control.weights == "fixed"} | options
    config = config_of(build, control.op, control.recipe, **options)
    with only("numerics"):
        return run_cell(dataclasses.replace(config, own_shapes=[parse_shape(shape)])).row


@pytest.mark.parametrize("text", ["4096x7168", "4096 X 7168", "4096×7168", "4096, 7168"])
def test_the_spellings_of_one_shape(text):
    assert parse_shape(text) == Shape((4096, 7168))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "sizes from 1 on"),
        ("0x128", "sizes from 1 on"),
        ("128x-1", "sizes from 1 on"),
        ("4k", "sizes from 1 on"),
        ("tokens=8x128", "sizes from 1 on"),
        ("4,096", "one size or several"),
        ("dynamic", "Did you mean --shapes dynamic"),
        ("tokens=8,tokens=9", "twice"),
        ("65536x65536", "more than 2³¹"),
        ("8x32x32x32", "linear takes only 3 sizes"),
        ("rows=8", "the dimensions of linear are named tokens, input_features, output_features"),
    ],
)
def test_a_bad_shape_is_refused_before_anything_runs(text, words):
    with pytest.raises(UsageError, match=words):
        Planner(Request(axes={"op": ["linear"]}, own_shapes=[text]), [SUBJECTS.fused_linear])


@pytest.mark.parametrize(
    ("control", "shape", "output"),
    [
        (controls.NORM_QUANT, "3x2880", (3, 2880)),
        slow(controls.ACTIVATION_QUANT, "1001x1408", (1001, 1408)),
        (controls.PAGED, "tokens=21,slots=300,heads=8,key_value_heads=2", (21, 8, 64)),
        (controls.MOE, "tokens=5,features=2880,experts=7", (5, 2880)),
    ],
    ids=lambda each: getattr(each, "op", ""),
)
def test_the_call_has_exactly_those_sizes_and_its_last_value_counts(control, shape, output):
    def spoil(result):
        first = result[0] if isinstance(result, tuple) else result
        if first.shape == output:
            first[(-1,) * first.dim()] += 4 * first.abs().max()
        return result

    assert_passes(judged(control, shape))
    assert list(failures(judged(control, shape, spoil))) == ["numerics (output)"]


@pytest.mark.parametrize(
    ("control", "shape", "variant", "words"),
    [
        (controls.MOE, "8x100", "base", "a multiple of 16 features"),
        (controls.MERGED, "8x128", "merged", "has sizes of its own"),
        (controls.NORM_QUANT, "1000000x2048", "residual", "needs a GPU"),
        (controls.PAGED, "tokens=64,slots=1024", "prefill", "no sequence has more slots"),
        (controls.PAGED, "heads=8,key_value_heads=3", "base", "cannot serve 8 heads"),
        (controls.PAGED, "slots=1000000,heads=128", "base", "too large for the oracle"),
    ],
    ids=lambda each: getattr(each, "op", None),
)
def test_a_cell_says_why_it_was_not_judged_at_a_shape(control, shape, variant, words):
    left_out = check(
        judged(control, shape, variant=variant, **ON_CPU), "numerics", f"shape {shape}"
    )
    assert left_out.outcome == "skipped"
    assert words in left_out.detail


@pytest.mark.parametrize(
    ("variant", "shape", "counts", "longest"),
    [
        ("prefill", "tokens=1024,slots=1024", [1024], 1024),
        ("base", "tokens=300,slots=200", [64, 36, 200], 200),
        ("base", "tokens=3,slots=1", [1, 1, 1], 1),
        ("base", "tokens=512", [512], 662),
        ("mixed", "tokens=204,slots=900", [1, 1, 1, 1, 200], 900),
        ("padded", "tokens=45,slots=16", [16, 8, 0, 16], 16),
    ],
)
def test_a_paged_batch_has_the_sequences_that_were_asked_for(variant, shape, counts, longest):
    config = config_of(None, "paged_attention", "bf16", variant)
    inputs = config.inputs.at(call_at(config.op, config.setting, parse_shape(shape)))
    starts, lengths, slots = inputs.given.args[-3:]
    assert (starts.diff().tolist(), lengths.max()) == (counts, longest)
    assert (slots < 0).any() == (variant == "padded")


@pytest.mark.slow
def test_a_shape_that_no_cell_takes_is_no_success(tmp_path):
    write(tmp_path / "mine.py", SUBJECT)
    selection = "--subject", "mine.py", "--mode", "eager", "--shapes", "static", "--target", "none"
    status, output = command("run", *selection, "--shape", "8x100", cwd=tmp_path)
    assert status == 2, output
    assert "no cell was judged at --shape 8x100" in output


@pytest.mark.slow
def test_a_fault_at_one_shape_fails_the_run_the_repro_and_the_assertion(tmp_path):
    file = write(tmp_path / "mine.py", SUBJECT)
    cell = "mine/quantize/w8a8_fp8/eager/static/none/base"
    run = "run", "--subject", "mine.py", "--cell", cell, "--target", "none", "--out", "out"
    assert command(*run, cwd=tmp_path)[0] == 0
    status, output = command(*run, "--shape", "7x7168", cwd=tmp_path)
    assert status == 1, output
    assert "--shape 7x7168" in output  # in the command that runs it again
    assert rows_in(tmp_path / "out")[cell]["outcome"] == "failed"

    status, output = command("run", "--resume", "--out", "out", "--shape", "8", cwd=tmp_path)
    assert (status, "another selection" in output) == (2, True), output

    status, output = command("repro", "out", cell, "--out", "small", cwd=tmp_path)
    assert status == 0, output
    with pytest.raises(SystemExit, match="values are wrong"):
        runpy.run_path(str(tmp_path / "small/repro.py"), run_name="__main__")

    selection = {"mode": "eager", "shapes": "static", "target": "none"}
    with pytest.raises(AssertionError, match="7,168"):
        quantcheck.assert_conforms(file, shape="7x7168", **selection)
    with pytest.raises(AssertionError, match="not judged at the shape 8x100"):
        quantcheck.assert_conforms(file, shape="8x100", **selection)
