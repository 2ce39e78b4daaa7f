"""What the matrix does not reach of the reference's tensor parallelism, on two ranks."""

import copy

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as through_torch

from quantcheck import reference
from quantcheck.harness.runner.ranks import Plan, messages_from_ranks
from suites.unit.helpers import ON_CPU

PLACED = {"params_dtype": torch.bfloat16, "device": "cpu"}


def on_two_ranks(work, *given):
    assert list(messages_from_ranks(Plan.here(2, ON_CPU["device"], 120), _run, work, given)) == [1]


def _run(send, ranks, work, given):
    torch.manual_seed(ranks.index)
    work(ranks.mesh.get_group(), torch.randn(32, 64).bfloat16() * 8**ranks.index, *given)
    send(1)


def of_all_ranks(part, group):
    dist.all_gather(parts := [torch.empty_like(part) for _ in range(2)], part, group)
    return torch.cat(parts)


def layer_of(mode, group, **options):
    split = {"parallel_mode": mode, "sequence_parallel": True, "tp_group": group}
    return reference.Linear(64 * (1 + (mode == "row")), 64, **split, **PLACED, **options)


def _gathers_under_one_scale(group, x):
    alone = [dist.new_group([rank]) for rank in range(2)][group.rank()]
    current = reference.Float8CurrentScaling()
    for recipe, given in ((current, reference.quantize(x, current)), ("fp8_delayed", x)):
        layer = layer_of("column", group)
        for _ in range(2):
            with reference.autocast(recipe=recipe, amax_reduction_group=alone):
                y = layer(given).float()
        exact = of_all_ranks(x, group).float() @ layer.weight.float().t()
        assert ((y - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.1


def test_gathered_tokens_share_a_scale_whatever_the_input_and_the_amax_group():
    on_two_ranks(_gathers_under_one_scale)


def _sums_a_returned_bias(group, x):
    layer = layer_of("row", group, return_bias=True)
    layer(x)[1].backward(x[0])
    assert torch.equal(layer.bias.grad, of_all_ranks(x[:1], group).sum(dim=0))


def test_a_returned_bias_gets_the_gradient_of_all_ranks_tokens():
    on_two_ranks(_sums_a_returned_bias)


def _resumes_each_share(group, x, folder):
    saved, plain, other = (torch.nn.Sequential(layer_of("column", group)) for _ in range(3))
    with reference.autocast(recipe="fp8_delayed"):
        saved(x)
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    dcp.load(state := plain.state_dict(), checkpoint_id=folder)
    plain.load_state_dict(state)
    dcp.load(state := through_torch.get_model_state_dict(other), checkpoint_id=folder)
    through_torch.set_model_state_dict(other, state)
    for resumed in (plain, other, copy.deepcopy(saved)):
        torch.testing.assert_close(resumed.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_distributed_checkpoint_keeps_every_rank_s_share(tmp_path):
    on_two_ranks(_resumes_each_share, tmp_path)
