"""Cells with several ranks: their shares, their oracle, and ranks that die, hang or disagree."""

import os
import signal
import time
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import quantcheck
from quantcheck.harness.judge.checks import resuming
from quantcheck.harness.ops import OPS
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.cells import judge_cell
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.simulations import in_this_process
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.recipes import RECIPES, AmaxOver
from quantcheck.suites.mutants.plain import parallel
from suites.unit.helpers import (
    DEVICE,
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

MODULES = [op for op in OPS if not OPS[op].model]  # a whole step's shares have a test of their own
ON_RANKS = [(op, v) for op in MODULES for v, each in OPS[op].variants.items() if each.parallelism]


def on_ranks(builder, variant, recipe="fp8_current", op="linear", mode="eager", **request):
    if isinstance(subject := builder, str):
        name = subject
    else:
        subject = quantcheck.Subject(name := "mine")
        subject.implements(op, recipes=[recipe], variants=[variant], emulates=True)(builder)
    planner = Planner(Request(bench=False, **request), [subject])
    cell = Cell(name, op, getattr(recipe, "name", recipe), mode, "static", "none", variant)
    generation = GENERATIONS[detect().generation]
    row = judge_cell(planner, cell, DEVICE, generation, in_this_process(planner))
    if "a GPU each" in row.reason:
        pytest.skip(row.reason)
    return row


def first_family():
    return mock.patch.object(OPS["linear"], "families", OPS["linear"].families[:1])


@pytest.mark.parametrize("ranks", [2, 4, 8])
@pytest.mark.parametrize(("op", "variant"), ON_RANKS)
def test_the_shares_are_unlike_and_join_into_the_whole(op, variant, ranks):
    inputs = replace(config_of(None, op, "mxfp8", variant), rank_count=ranks).inputs
    whole, shares = inputs.sample, [replace(inputs, rank=rank).given for rank in range(ranks)]

    def named(sample, gain=1):
        params = {f"grad_{name}": each / gain for name, each in sample.params.items()}
        return {"grad_input": sample.args[0], **sample.grads, **params}

    gain = ranks if variant in ("fsdp", "resumed") else 1
    for joined in inputs.sharding.joined(whole, [named(share, gain) for share in shares]):
        torch.testing.assert_close(joined, named(whole), rtol=0, atol=0)
    sizes = [{name: each.float().std() for name, each in named(s).items()} for s in shares[:2]]
    assert any(not 0.5 < sizes[0][name] / sizes[1][name] < 2 for name in sizes[0])
    assert len({tuple(each.shape for each in named(share).values()) for share in shares}) == 1


@pytest.mark.slow
@only("numerics")
def test_an_amax_is_each_rank_s_own_only_where_the_recipe_says_so():
    builder = parallel.tensor_parallel(own_amaxes=("x", "weight", "dy"))
    with first_family():
        row = on_ranks(builder, "row_parallel")
        found = next(each.diagnosis for each in row.checks if each.outcome == "failed")
        assert found.detail == "the amax of input and weight is each rank's own"
        declared = eval(found.declaration, {"quantcheck": quantcheck})
        assert_passes(on_ranks(builder, "row_parallel", declared))
        assert on_ranks(parallel.tensor_parallel(), "row_parallel", declared).outcome == "failed"


@only("numerics")
@pytest.mark.parametrize("reduce", [parallel.summed, parallel.summed_in_float32])
def test_the_order_and_the_dtype_of_a_sum_over_four_ranks_are_free(reduce):
    with first_family():
        assert_passes(on_ranks(parallel.tensor_parallel(reduce=reduce), "row_parallel", ranks=4))


def spoilt_on_rank_1(spoil):
    def build(case):
        call = parallel.tensor_parallel()(case).call
        return lambda x: spoil(call, x) if dist.get_rank() == 1 else call(x)

    return build


@only("numerics")
def test_a_copy_that_is_wrong_on_one_rank_names_it():
    with first_family():
        row = on_ranks(spoilt_on_rank_1(lambda call, x: call(x) * 1.05), "row_parallel")
    assert "this is rank 1's" in failures(row)["numerics (output)"]


@only("numerics", "contract")
def test_every_rank_is_held_to_the_contract():
    def overwrite(call, x):
        y = call(x)
        x.data.zero_()
        return y

    with first_family():
        row = on_ranks(spoilt_on_rank_1(overwrite), "row_parallel")
    assert "but the call wrote to it (on rank 1)" in failures(row)["contract"]


@only("numerics", "collectives")
@pytest.mark.parametrize("as_bytes", [False, True])
def test_collectives_are_counted_and_a_promise_of_codes_is_held(as_bytes):
    def build(case):
        hooks = parallel.tensor_parallel()(case)

        def call(x):
            if as_bytes:
                parallel.gathered((2 * x).detach().view(torch.uint8), case.mesh.get_group())
            return hooks.call(x)

        return replace(hooks, call=call)

    with first_family():
        found = check(on_ranks(build, "sequence_parallel"), "collectives")
    counts = "3 all-reduce of float32, 1 all-gather of float8_e4m3fn, 1 all-reduce of bfloat16"
    assert found.value == 5 + as_bytes
    assert (
        "an unquantised operand in one all-gather of uint8" if as_bytes else counts
    ) in found.detail


@only("numerics", "collectives")
def test_a_layer_must_use_its_own_group():
    with first_family():
        row = on_ranks(parallel.tensor_parallel(group=None), "row_parallel")
    assert [*failures(row)] == ["collectives"]
    assert "all-reduce of bfloat16 on the default group" in row.reason


@only("numerics", "state")
def test_a_gradient_that_is_summed_again_with_each_microbatch_fails():
    def build(case):
        """Each rank adds half of the bias's gradient, and a hook sums what has built up."""
        bias, group = case.params["bias"], case.mesh.get_group()
        bias.register_hook(lambda gradient: gradient / 2)
        bias.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad, group=group))
        return parallel.tensor_parallel()(case)

    with first_family():
        found = failures(on_ranks(build, "row_parallel"))
    assert [*found] == ["state"]
    assert found["state"].startswith("[two microbatches] grad_bias")


def die(call, x):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(call, x):
    time.sleep(600)


def skip_the_collective(call, x):
    return x.new_zeros(len(x), 256)


def refuse(call, x):
    raise ValueError("not on this rank")


@pytest.mark.parametrize(
    ("spoil", "outcome", "words"),
    [
        (die, "crashed", ["rank 1 died"]),
        slow(hang, "timeout", ["rank 1 was at", "in hang"]),
        slow(skip_the_collective, "timeout", ["rank 1 had finished the forward", "in all_reduce"]),
        slow(refuse, "crashed", ["rank 1 raised", "not on this rank", "rank 0 was at"]),
    ],
)
def test_a_rank_that_stops_is_named_and_leaves_no_process(spoil, outcome, words, tmp_path):
    def build(case):
        (tmp_path / str(os.getpid())).touch()
        return spoilt_on_rank_1(spoil)(case)

    row = on_ranks(build, "row_parallel", timeout=20)
    assert (row.outcome, [each for each in words if each not in row.reason]) == (outcome, [])
    for pid in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid.name), 0)
    assert len(list(tmp_path.iterdir())) == 2


def test_too_few_gpus_is_a_skip_that_says_so():
    planner = Planner(Request(ranks=4), ["reference"])
    cell = Cell.from_id("reference/linear/fp8_current/eager/static/none/fsdp")
    for gpus, skip in ((2, "its 4 ranks need a GPU each, and 2 are visible"), (4, None)):
        with mock.patch("torch.cuda.device_count", return_value=gpus):
            planned = planner.plan(cell, GENERATIONS["sm90"])
        assert (planned.skip, planned.lacks_hardware) == (skip, False)
    with pytest.raises(UsageError, match="--ranks"):
        Planner(Request(ranks=3), ["reference"])


@pytest.mark.slow
def test_a_dead_rank_costs_one_cell_and_a_failure_can_be_reproduced(tmp_path):
    source = """
        import os, quantcheck
        from quantcheck.suites.mutants.plain.parallel import tensor_parallel

        subject = quantcheck.Subject("mine")

        @subject.implements("linear", recipes=["fp8_current"], variants=["fsdp", "row_parallel"])
        def linear(case):
            if case.variant == "fsdp" and case.mesh.get_local_rank() == 1:
                os.abort()
            return tensor_parallel(adds_bias=lambda rank: True)(case)
    """
    cells = [f"mine/linear/fp8_current/eager/static/none/{v}" for v in ("fsdp", "row_parallel")]
    flags = "--subject", write(tmp_path / "mine.py", source), *(f"--cell={c}" for c in cells)
    assert command("run", *flags, "--workers=1", "--out=run", cwd=tmp_path)[0] == 1
    died, wrong = map(rows_in(tmp_path / "run").get, cells)
    assert ("rank 1 died" in died["reason"], wrong["outcome"]) == (True, "failed")
    status, output = command("repro", "run", cells[1], "--out=bug", cwd=tmp_path)
    assert status == 0, output
    status, output = command(cwd=tmp_path / "bug", module="repro")
    assert (status, "nearest legal result" in output) == (1, True), output


@pytest.mark.parametrize(
    ("subject", "op", "recipe", "variant", "mode"),
    [
        ("reference", "linear", "fp8_current", "sequence_parallel", "aot_eager"),
        slow("reference", "layernorm_mlp", "mxfp8", "sequence_parallel", "aot_eager"),
        slow("reference", "grouped_linear", "fp8_current", "expert_parallel", "aot_eager"),
        slow("reference", "linear", "fp8_delayed", "resumed", "aot_eager"),
        slow("reference", "linear", "fp8_current", "fsdp", "reduce-overhead"),
        slow("reference", "linear", "nvfp4", "sequence_parallel", "eager"),
        ("torchao", "linear", "fp8_current", "resumed", "eager"),
    ],
)
def test_real_modules_pass(subject, op, recipe, variant, mode):
    with first_family() if recipe != "nvfp4" else mock.MagicMock():
        assert_passes(on_ranks(subject, variant, recipe, op, mode))


@pytest.mark.parametrize(
    ("over", "is_halved"), [(AmaxOver.WORLD, True), (AmaxOver.RANK, False)], ids=["shared", "own"]
)
def test_a_row_claims_half_the_ranks_only_for_a_history_that_they_share(over, is_halved):
    recipe = RECIPES["fp8_delayed"]
    casts = {role: replace(cast, amax_over=over) for role, cast in recipe.casts.items()}
    assert ("half the ranks" in resuming.note(replace(recipe, **casts))) == is_halved
