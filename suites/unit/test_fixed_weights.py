"""Layers that read their weights once, when they are built."""

import pytest
import torch

import quantcheck
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.suites.mutants.plain import linears, serving
from suites.unit.helpers import assert_passes, command, failures, judge, only, rows_in, slow, write


def quantising_once(case):
    weight, bias = linears.per_tensor(case.params["weight"].detach(), "weight"), case.params["bias"]
    return lambda x: (linears.product(linears.per_tensor(x, "x"), weight) + bias).to(x.dtype)


@pytest.mark.parametrize("mode", ["eager", slow("reduce-overhead")])
def test_it_passes_if_its_weights_are_declared_fixed(mode):
    assert_passes(judge(quantising_once, mode=mode, shapes="static", fixed_weights=True))


@only("numerics")
def test_each_family_keeps_its_own_weights():
    def without_nan(case):
        case.params["weight"].data.nan_to_num_()
        return quantising_once(case)

    problem = failures(judge(without_nan, shapes="static", fixed_weights=True))["numerics (output)"]
    assert problem.startswith("[nan_weight]")


@only("numerics")
@pytest.mark.parametrize("merge", [serving.with_own_scales, serving.requantised])
def test_merged_layers_may_keep_their_scales_or_be_quantised_again(merge):
    scales = []

    def noting(parts):
        scales.append([float(part.scales) for part in parts])
        return merge(parts)

    assert_passes(judge(serving.loading(noting), variant="merged", fixed_weights=True))
    assert torch.tensor(scales[0]).argsort().tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"weights": "frozen"}, "unknown value of `weights` 'frozen'"),
        ({"op": "gemm"}, 'gemm does not take weights="fixed"'),
        ({"recipes": ["fp8_delayed"]}, "the recipe fp8_delayed is for training"),
        ({"variants": ["frozen_weight"]}, "the variant frozen_weight is for training"),
        ({"variants": ["merged"], "weights": "updated"}, 'merged needs weights="fixed"'),
    ],
)
def test_a_bad_declaration(changes, words):
    def plan():
        subject = quantcheck.Subject("mine")
        usual = {"op": "linear", "recipes": ["fp8_current"], "weights": "fixed"}
        subject.implements(**usual | changes)(print)
        Planner(Request(), [subject])

    with pytest.raises(quantcheck.UsageError, match=words):
        plan()


@pytest.mark.slow
def test_bench_times_it_and_refuses_one_that_remembers_its_result(tmp_path):
    write(
        tmp_path / "mine.py",
        """
        import quantcheck
        from quantcheck.suites.mutants.plain import serving

        def remembering(case):
            call, known = serving.loading()(case), []
            return lambda x: (known or known.append(call(x)) or known)[0].clone()

        subject, lazy = quantcheck.Subject("mine"), quantcheck.Subject("lazy")
        fixed = {"recipes": ["fp8_current"], "weights": "fixed", "emulates": True}
        subject.implements("linear", **fixed)(serving.loading())
        lazy.implements("linear", **fixed)(remembering)
        """,
    )
    subjects = "--subject", "mine.py", "--subject", "mine.py:lazy"
    flags = "--recipe", "fp8_current", "--shape", "256x256x256", "--out", "out"
    _, output = command("bench", *subjects, *flags, cwd=tmp_path)
    rows = [row for row in rows_in(tmp_path / "out").values() if row["recipe"] == "fp8_current"]
    judged = {row["subject"]: row["outcome"] for row in rows if row["outcome"] != "skipped"}
    assert judged == {"mine": "passed", "lazy": "failed"}, output
