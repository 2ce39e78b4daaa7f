"""`train_step` under FSDP: the reference's sharding, and planted faults between the ranks."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from quantcheck import Hooked, reference
from quantcheck.harness.compat import compiler
from quantcheck.harness.ops import OPS
from quantcheck.harness.ops.base import Probed
from quantcheck.harness.oracle.stochastic import compare_draws
from quantcheck.reference_impl.collectives import gather_rows, gathered, scatter_rows, summed
from quantcheck.reference_impl.passes.training import sharding
from quantcheck.suites.subjects.reference_passes import llama, train_step
from suites.unit.helpers import assert_passes, config_of, failures, only
from suites.unit.llamas import CASTS, LAYERS, drop
from suites.unit.test_ranks import on_ranks

OP = "train_step"
PARAMS = [
    *("embedding", "norm", "head"),
    *(f"layers.0.{name}" for name in ("attention_norm", "mlp_norm", *LAYERS)),
]
EVERY_GRADIENT = {f"numerics (grad_{name}.weight)" for name in PARAMS}


def judged(builder, *checks, recipe="fp8_current", **options):
    """On the usual inputs, and with no search for a cause."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(only(*checks))
        stack.enter_context(mock.patch.object(OPS[OP], "families", OPS[OP].families[:1]))
        stack.enter_context(mock.patch("quantcheck.harness.judge.cell.diagnosed", lambda r, *_: r))
        return on_ranks(builder, "fsdp", recipe, OP, **options)


def reducing_by(reduce):
    return mock.patch.object(sharding, "_own_rows_of_the_mean", reduce)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_each_rank_has_whole_sequences_and_the_results_join(ranks):
    inputs = replace(config_of(None, OP, "fp8_current", "fsdp"), rank_count=ranks).inputs
    whole, shares = inputs.sample, [replace(inputs, rank=rank).given for rank in range(ranks)]
    assert {share.args[0].shape for share in shares} == {(len(whole.args[0]) / ranks, 64)}
    results = [
        {"output": torch.tensor(float(rank)), "layer": Probed(*share.args, share.args[0], None)}
        | {f"grad_{name}": param / ranks for name, param in share.params.items()}
        for rank, share in enumerate(shares)
    ]
    expected = {
        "output": torch.arange(float(ranks)),
        "layer": Probed(*whole.args, whole.args[0], None),
    } | {f"grad_{name}": param for name, param in whole.params.items()}
    for joined in inputs.sharding.joined(whole, results):
        torch.testing.assert_close(joined, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("noise", "shift", "is_legal"), [(1, 0, True), (0.5, 0, False), (1, 1, False)]
)
def test_one_stochastic_result_must_lie_as_far_off_as_the_oracle_s_own(noise, shift, is_legal):
    draws = torch.randn(9, 64, 64, generator=torch.Generator().manual_seed(0)).double()
    verdict = compare_draws(draws[:1] * noise + shift, draws[1:], slack=0, offset=0, unit=1)
    assert (verdict.problem is None) == is_legal


def test_rows_that_cannot_be_shared_are_refused_before_any_is_cut():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3))
    with pytest.raises(ValueError, match=r"2 ranks cannot share the rows of 1\.weight"):
        reference.fully_shard(model, SimpleNamespace(size=lambda: 2))
    assert model[0].weight.shape == (4, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "collectives"), [("regional", 0), ("full", 2 * len(PARAMS))])
def test_a_sharded_step_passes_and_only_a_whole_graph_holds_its_collectives(mode, collectives):
    def builder(case):
        model, group = llama(case), case.mesh.get_group()
        for param in model.parameters():
            param.data = gathered(param.data, group.group_name)
        reference.fully_shard(model, group)
        return train_step(replace(case, mesh=None), model)

    def counting(graph, *args, **kwargs):
        names = [str(node.target) for node in graph.graph.nodes]
        assert sum("gather_rows" in name or "scatter_rows" in name for name in names) == collectives
        return graph

    with mock.patch.object(compiler, "compile_graph", counting):
        assert_passes(judged(builder, "numerics", "structure", mode=mode))


@pytest.mark.slow
def test_gradients_that_are_summed_and_not_averaged_fail():
    with reducing_by(scatter_rows):
        assert failures(judged(train_step, "numerics")).keys() == EVERY_GRADIENT


@pytest.mark.slow
def test_a_gradient_that_is_not_reduced_fails_alone():
    mean, skipped = sharding._own_rows_of_the_mean, {(64, 128), (64,)}

    def reduce(gradient, group):
        own = gradient.chunk(dist.get_world_size())[dist.get_rank()].clone()
        return own if gradient.shape in skipped else mean(gradient, group)

    with reducing_by(reduce):
        wrong = failures(judged(train_step, "numerics")).keys()
    assert wrong == {name for name in EVERY_GRADIENT if "norm" in name or "down" in name}


@pytest.mark.slow
def test_a_mean_over_four_ranks_may_be_taken_in_float32():
    with reducing_by(lambda g, group: scatter_rows(g.float() / 4, group).to(g.dtype)):
        assert_passes(judged(train_step, "numerics", ranks=4))


@pytest.mark.slow
def test_a_loss_that_is_not_the_rank_s_own_fails():
    def builder(case):
        call, group = train_step(case).call, case.mesh.get_group().group_name

        def averaged(*batch):
            loss = call(*batch)
            return loss + (summed(loss.detach().clone(), group) / 2 - loss.detach())

        return averaged

    ((name, detail),) = failures(judged(builder, "numerics")).items()
    assert name == "numerics (output)"
    assert "the loss on rank 0" in detail


def in_one_bucket(case, model):
    """As FSDP2 gathers, after which no flow tells one weight from another."""
    case.probe(dict(model.named_modules()))
    group, shares = case.mesh.get_group().group_name, case.params

    def call(tokens, targets):
        bucket = torch.cat([share.flatten() for share in shares.values()])
        parts = gather_rows(bucket[None], group).split([s.numel() for s in shares.values()], 1)
        whole = {
            name: part.reshape(-1, *share.shape[1:]).clone()
            for (name, share), part in zip(shares.items(), parts, strict=True)
        }
        return reference.cross_entropy(torch.func.functional_call(model, whole, tokens), targets)

    return Hooked(call)


@pytest.mark.slow
@pytest.mark.parametrize("build", [train_step, in_one_bucket])
def test_structure_names_just_the_gemms_that_fall_back_behind_a_gather(build):
    dropped = dict(zip((f"layers.0.{name}" for name in LAYERS), CASTS, strict=False))

    def builder(case):
        model = llama(case)
        for layer, gemm in dropped.items():
            drop(model.get_submodule(layer), gemm)
        return build(case, model)

    assert failures(judged(builder, "structure"))["structure"].splitlines() == [
        f"expected the {gemm} GEMM of {layer} in FP8, saw an operand in torch.bfloat16"
        for layer, gemm in dropped.items()
    ]
