"""An op that is none of the built-in ones gets the checks from its declaration alone."""

import pytest
import torch
import torch.nn.functional as F

import quantcheck
from quantcheck import Quantized, UsageError, declare_op, declare_recipe
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.ops.declared import DeclaredOp
from quantcheck.harness.report.messages import explain
from quantcheck.suites.mutants.plain import schemes
from suites.unit.helpers import (
    assert_passes,
    command,
    config_of,
    failures,
    judge,
    only,
    write,
    wrong_tensors,
)

ROWS = "tokens features"
KEYS = {"dims": ROWS, "args": {"x": ROWS}, "params": {"gain": "features"}, "results": ROWS}


def unit_rows(casts, x, gain):
    return casts.quantize(x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() * gain)


UNIT_ROWS = declare_op("unit_rows", unit_rows, **KEYS)


def builder(most_features=None, quantizer=None):
    def build(case):
        quantize = quantizer or schemes.scheme_of(case, "input", columnwise=False)

        def call(x):
            squares = x[:, :most_features].float().square().sum(dim=1, keepdim=True)
            return quantize(x.float() * (squares + 1e-6).rsqrt() * case.params["gain"])

        return call

    return build


def by_row(floor=2.0**-116, largest=448):
    def quantize(y):
        scales = y.abs().amax(dim=1, keepdim=True).clamp(min=floor) / largest
        return Quantized((y / scales).to(torch.float8_e4m3fn), scales)

    return quantize


def test_a_right_subject_passes_up_to_real_sizes():
    row = judge(builder(), UNIT_ROWS, "mxfp8", shapes="static")
    assert_passes(row)
    assert row.largest == {"tokens": 65_600, "features": 16_448}


def test_a_sum_that_misses_the_later_features_fails_at_a_real_size():
    row = judge(builder(most_features=1024), UNIT_ROWS, "mxfp8", shapes="static")
    (problem,) = failures(row).values()
    assert problem.startswith("[16,448 features]")


@pytest.mark.parametrize(("largest", "wrong"), [(448, set()), (240, {"output"})])
def test_a_result_may_come_as_codes_and_scales(largest, wrong):
    build = builder(quantizer=by_row(largest=largest))
    assert wrong_tensors(build, UNIT_ROWS, "w8a8_fp8").keys() == wrong


def test_a_rounding_passes_only_where_it_is_marked():
    def build(case):
        return lambda x: x + 64 - 64

    marked = declare_op("a", lambda casts, x, gain: casts.may_round(x + 64) - 64, **KEYS)
    unmarked = declare_op("a", lambda x, gain: x + 64 - 64, **KEYS)
    assert not wrong_tensors(build, marked, "bf16")
    assert wrong_tensors(build, unmarked, "bf16")


@pytest.mark.parametrize("quantises_weight", [True, False])
def test_a_linear_layer_in_the_maths_must_quantise_both_operands(quantises_weight):
    op = declare_op(
        "linear_relu",
        lambda casts, x, weight: casts.linear(x, weight).relu(),
        dims="tokens inner outer",
        args={"x": "tokens inner"},
        weights={"weight": "outer inner"},
        results="tokens outer",
    )

    def build(case):
        first, second = (schemes.scheme_of(case, r, columnwise=False) for r in ("input", "weight"))
        second = second if quantises_weight else torch.Tensor.float
        return lambda x: F.linear(first(x), second(case.params["weight"])).relu().to(x.dtype)

    assert bool(wrong_tensors(build, op, "w8a8_fp8")) != quantises_weight


@pytest.mark.parametrize(("floor", "outcome"), [(1e-4, "passed"), (2.0**-116, "failed")])
def test_a_declared_floor_is_held_to(floor, outcome):
    row = {"format": "e4m3", "scale": "amax", "block": "row"}
    recipe = declare_recipe("floored", input=row | {"amax_floor": 1e-4}, weight=row)
    with only("numerics"):
        assert judge(builder(quantizer=by_row(floor)), UNIT_ROWS, recipe).outcome == outcome


def test_a_failure_writes_the_declaration():
    config = config_of(builder(quantizer=by_row(largest=240)), UNIT_ROWS, "w8a8_fp8")
    with only("numerics"):
        assert '"amax_to": 240' in "\n".join(explain(run_cell(config, timeout=600).row))


def test_tokens_that_depend_on_each_other_are_judged_whole():
    op = declare_op("running", lambda x, gain: x.cumsum(0) * gain, **KEYS)

    def build(case):
        return lambda x: (x.double().cumsum(0) * case.params["gain"]).to(x.dtype)

    assert_passes(row := judge(build, op, "bf16", shapes="static"))
    assert row.largest["tokens"] == 16_448


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dims": "features tokens"}, "`dims`"),
        ({"dims": "tokens features depth"}, "`dims`: depth"),
        ({"args": {"x": "tokens feature"}}, "`args`: x: .*'feature'"),
        ({"args": ["x"]}, "`args`"),
        ({"params": {"gain": "tokens"}}, "`params`: gain"),
        ({"params": {"gain": 3}}, "`params`: gain"),
        ({"results": {"y": ROWS}}, "`results`"),
        ({"results": "features tokens"}, "`results` says"),
        ({"options": {"eps": [1]}}, "`options`: eps"),
        ({"variants": {"wide": {"width": 2}}}, "`variants`: wide: .*'width'"),
        ({"variants": {"float16": {}}}, "`variants`: .*float16"),
        ({"maths": lambda x, gian: x}, "`maths`: .*'gian'"),
        ({"maths": lambda x: x.float()}, "`maths`: .*float64"),
        ({"maths": lambda x: x.mul_(2)}, "`maths`: .*mul_"),
        ({"maths": lambda x: x * x.max().item()}, "`maths`: .*torch.where"),
        ({"maths": lambda x: x.log()}, "`maths`: .*not finite"),
        ({"maths": lambda x: (x, x)}, "`maths`: .*2 tensor"),
        ({"maths": lambda x: x @ x}, "`maths`: it raised RuntimeError"),
        ({"maths": lambda casts, x: casts.quantize(x, "weights")}, "`maths`: .*'weights'"),
    ],
)
def test_a_bad_declaration_names_its_key(changes, words):
    with pytest.raises(UsageError, match=f"^op mine: .*{words}"):
        DeclaredOp(declare_op("mine", **{"maths": unit_rows, **KEYS} | changes)).check()


@pytest.mark.parametrize(
    ("name", "maths", "words"),
    [("mine", "x.half()", "op mine: `maths`: it works in float64"), ("gemm", "x", "gemm")],
)
def test_a_bad_declaration_ends_a_run_with_one_message(tmp_path, name, maths, words):
    source = f"""
        import quantcheck
        op = quantcheck.declare_op(
            "{name}", lambda x: {maths}, dims="tokens", args={{"x": "tokens"}}, results="tokens"
        )
        subject = quantcheck.Subject("mine")
        subject.implements(op, recipes=["bf16"])(lambda case: abs)
    """
    status, output = command("run", "--subject", write(tmp_path / "s.py", source), cwd=tmp_path)
    assert (status, len(output.strip().splitlines())) == (2, 1), output
    assert words in output


def test_it_runs_from_a_users_own_tests():
    subject = quantcheck.Subject("mine")
    subject.implements(UNIT_ROWS, recipes=["mxfp8"])(builder(most_features=64))
    with pytest.raises(AssertionError, match="numerics"):
        quantcheck.assert_conforms(subject, op="unit_rows", mode="eager", shapes="static")


def test_an_axis_may_have_one_entry():
    args = {"x": ROWS, "s": "tokens 1"}
    op = declare_op("scaled", lambda x, s: x * s, dims=ROWS, args=args, results=ROWS)
    with only("numerics"):
        assert_passes(judge(lambda case: torch.mul, op, "bf16"))


@pytest.mark.parametrize(
    ("maths", "axes", "words"),
    [
        (lambda x: x * torch.rand_like(x), ROWS, "differs between two calls"),
        (lambda x: x, "tokens 100000000*features", "more than 2²⁶ values"),
    ],
)
def test_maths_that_cannot_be_an_oracle_is_refused(maths, axes, words):
    with pytest.raises(UsageError, match=words):
        DeclaredOp(declare_op("odd", maths, dims=ROWS, args={"x": axes}, results=axes)).check()
