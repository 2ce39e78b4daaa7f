"""The traced step: its regions, its partition for a pipeline, and ten steps of training."""

import dataclasses
import functools
import os
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.llama_training import LIMIT, follow
from quantcheck import reference
from quantcheck.reference import PipelineStage, TrainStep, cross_entropy, pipeline_step
from quantcheck.reference_impl.passes.compat import name_of
from quantcheck.reference_impl.passes.graphs import placeholders, tensors_of
from quantcheck.reference_impl.passes.training.partition import partition
from quantcheck.reference_impl.passes.training.regions import compile_regions
from quantcheck.reference_impl.passes.training.tracing import trace
from quantcheck.reference_impl.passes.training.validation import is_fp8_compute, validate
from suites.unit.helpers import DEVICE, assert_two_ranks_check
from suites.unit.llamas import Recorder, drop, eagerly, float8_linear, gradients, llama, text

CPU = torch.device("cpu")


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def is_fp8(node):
    return any(t.is_floating_point() and t.itemsize == 1 for t in tensors_of(node))


@pytest.mark.slow
def test_routing_changes_without_a_retrace():
    model, compiled, routings = llama("mxfp8", "tiny_moe", device=CPU), Recorder(), set()
    step, mlp = TrainStep(model, cross_entropy, backend=compiled), model.layers["0"].mlp
    counts = []
    for seed in range(3):
        batch = text(seed=seed, device=CPU)
        with mlp.down.register_forward_pre_hook(lambda _, a: routings.add(tuple(a[1].tolist()))):
            expected = eagerly(model, *batch)
        assert_equal((step(*batch), gradients(model)), expected)
        counts.append(len(compiled))
        mlp.router.weight.data.normal_(std=4.0**seed).mul_(torch.arange(4.0)[:, None] > seed)
    assert len(routings) > 1
    assert len(set(counts)) == 1


@pytest.mark.parametrize(("dynamic", "traces"), [(False, 3), (None, 2), (True, 1)])
def test_how_often_a_changing_batch_is_traced(dynamic, traces):
    model, compiled = nn.Sequential(float8_linear()), Recorder()
    loss = nn.functional.mse_loss
    step = TrainStep(model, loss, mode="full", dynamic=dynamic, backend=compiled)
    for rows in (32, 48, 64, 32):
        x, target = torch.randn(rows, 32).bfloat16(), torch.randn(rows, 64).bfloat16()
        loss(model(x), target).backward()
        expected = gradients(model)
        step(x, target)
        assert_equal(gradients(model), expected)
    assert len(compiled) == traces


def test_what_a_trace_assumed_is_checked_on_each_call():
    class Branching(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[0] > 40 else 1)

    model, loss = Branching(float8_linear()), nn.functional.mse_loss
    step = TrainStep(model, loss, dynamic=True, backend=Recorder())
    for rows, trained in ((32, True), (48, True), (48, False), (1, True)):
        model[0].bias.requires_grad_(trained)
        x, target = torch.randn(rows, 32).bfloat16(), torch.randn(rows, 64).bfloat16()
        for _ in range(2):  # gradients add up
            loss(model(x), target).backward()
        expected = gradients(model)
        step(x, target), step(x, target)
        assert_equal(gradients(model), expected)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.wide = float8_linear(), nn.Linear(64, 64)
        self.factor, self.offset = 2.0, torch.zeros(64)

    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.wide(self.layer(x).float() * self.factor + self.offset)


def test_a_step_does_what_backward_would_as_the_model_changes():
    model, target = Tempered(), torch.randn(16, 64)
    model.layer.weight.register_hook(lambda grad: grad / 2)
    x = torch.randn(32, 16).bfloat16().T.requires_grad_()

    def loss(y, target):
        return (y - target).square().mean() + model.layer.bias.float().square().sum()

    def taken():
        grad, x.grad = x.grad, None
        return grad, gradients(model)

    step = TrainStep(model, loss, backend=Recorder())
    for name, value in (("factor", 2.0), ("factor", 3.0), ("offset", torch.ones(64))):
        setattr(model, name, value)
        with torch.autocast("cpu"):
            step(x, target)
            got, eager = taken(), loss(model(x), target)
        eager.backward()
        assert_equal(got, taken())


def test_a_step_sees_a_change_to_a_container_or_a_hook():
    class Gains(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * self.gains["of"][0] * self._options.gain

    model, loss = Gains(float8_linear()), nn.functional.mse_loss
    model.gains, model._options = {"of": [2]}, types.SimpleNamespace(gain=1)
    x, target = torch.randn(16, 32).bfloat16(), torch.randn(16, 64).bfloat16()
    step = TrainStep(model, loss, mode="full", backend=(compiled := Recorder()))
    for change in (
        lambda: None,
        lambda: None,
        lambda: model.gains["of"].insert(0, 4),
        lambda: setattr(model._options, "gain", 2),
        lambda: model[0].register_forward_hook(lambda module, args, y: -y),
    ):
        change()
        assert_equal(step(x, target), loss(model(x), target).detach())
    assert len(compiled) == 4


def test_a_frozen_first_stage():
    model, batch = llama(layers=2, device=CPU), text(device=CPU)
    first, last = model.stages(2)
    first.requires_grad_(False)
    stages = [
        PipelineStage(*args, backend=Recorder()) for args in ((first,), (last, cross_entropy))
    ]
    assert_equal((pipeline_step(stages, *batch), gradients(model)), eagerly(model, *batch))


def test_a_pass_takes_the_right_gradient_and_runs_once():
    stage = PipelineStage(nn.Sequential(float8_linear()), backend=Recorder())
    output, input_pass = stage.forward(torch.ones(16, 32, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="expected output gradients of shapes"):
        input_pass(output[0])
    gradient, weight_pass = input_pass(output)
    weight_pass()
    assert (gradient, stage.module[0].weight.grad.shape) == (None, (64, 32))
    with pytest.raises(RuntimeError, match="has run already"):
        weight_pass()


@pytest.mark.parametrize(
    ("recipe", "name", "emulate"),
    [("fp8_current", "tiny", False), ("fp8_current", "tiny", True), ("mxfp8", "tiny_moe", True)],
)
def test_after_partitioning_every_fp8_gemm_is_in_a_region(recipe, name, emulate):
    stage = llama(recipe, name, layers=2, device=CPU, emulate=emulate).stages(2)[1]
    x = torch.ones(2, 32, 64, dtype=torch.bfloat16, requires_grad=True)
    validate(joint := trace(stage, cross_entropy, [x, text(device=CPU)[1]]))
    parts = partition(joint)
    # With one scale for a tensor, the input gradient's casts serve the weight gradient too.
    assert any(map(is_fp8, placeholders(parts.weight_gradient))) == (recipe == "fp8_current")
    for part, role in zip(parts, ("forward", "input gradient", "weight gradient"), strict=True):
        compile_regions(part, regions := Recorder())
        inside = [node for region in regions for node in region.graph.nodes]
        assert [node.meta["fp8_compute"] for node in filter(is_fp8_compute, inside)] == [role] * 4
        assert not [n for n in part.graph.nodes if is_fp8_compute(n) or "scaled_mm" in name_of(n)]
        assert not [node for node in inside if "attention" in name_of(node)]


def test_a_cast_whose_gemm_is_elsewhere_stays_eager():
    x = torch.ones(16, 32, dtype=torch.bfloat16, requires_grad=True)
    validate(joint := trace(nn.Sequential(float8_linear()), None, [x]))
    part = partition(joint).forward
    gemm = next(filter(is_fp8_compute, part.graph.nodes))
    with part.graph.inserting_before(gemm):
        stranded = part.graph.call_function(
            torch.ops.aten._to_copy.default, (placeholders(part)[2],), {"dtype": torch.float8_e5m2}
        )
    stranded.meta["custom"] = gemm.meta["custom"]
    compile_regions(part, regions := Recorder())
    assert len(regions) == 1
    assert stranded in list(part.graph.nodes)


@pytest.mark.slow
def test_the_same_region_is_compiled_once_for_all_layers_and_batch_sizes():
    model, compiled = llama(layers=2, device=CPU), Recorder()
    step = TrainStep(model, cross_entropy, dynamic=True, backend=compiled)
    for batch in (text(3, device=CPU), text(5, device=CPU)):
        assert_equal((step(*batch), gradients(model)), eagerly(model, *batch))
        assert len(compiled) == 8


def test_a_fallback_stops_the_step_before_anything_is_compiled():
    model, compiled = llama(), Recorder()
    drop(model.layers["0"].mlp.down, "weight gradient")
    with pytest.raises(ValueError, match=r"layers.0.mlp.down .* weight gradient GEMM falls back"):
        PipelineStage(model, cross_entropy, backend=compiled).forward(*text())
    assert not compiled


def test_bad_input_is_named():
    model, (tokens, targets) = llama(), text()
    counting = nn.Sequential(float8_linear(), nn.BatchNorm1d(64, dtype=torch.bfloat16))
    x = torch.ones(16, 32, dtype=torch.bfloat16)
    layer, stray = nn.Sequential(float8_linear()), torch.ones((), requires_grad=True)
    recomputing = functools.partial(checkpoint, nn.functional.dropout, use_reentrant=False)
    tied = llama(layers=2)
    tied.head.weight = tied.embedding.weight
    for call, message in [
        (lambda: TrainStep(layer, lambda y, _: y.sum() * stray)(x, x), "would get none"),
        (lambda: TrainStep(layer, lambda y, _: recomputing(y).sum())(x, x), "checkpointing"),
        (lambda: pipeline_step([], tokens, targets), "each rank needs a stage"),
        (lambda: pipeline_step([PipelineStage(model)], tokens, targets), "has a loss"),
        (lambda: tied.stages(2), "tied to the embedding"),
        (lambda: reference.Decoder(model, 8, amaxes={}), "magnitude for layers.0.attention.qkv"),
        (lambda: TrainStep(model, cross_entropy, mode="default"), "'regional' or 'full'"),
        (lambda: TrainStep(model, cross_entropy)(tokens, targets[:1]), "2 rows, and the targets 1"),
        (lambda: TrainStep(counting, lambda y, _: y.sum())(x, x), "changes 1.running_mean"),
        (lambda: pipeline_step([], tokens, targets, microbatches=3), "2 rows cannot make 3"),
        (lambda: model.stages(2), "1 layers cannot make 2 stages"),
        (lambda: llama("fp8_block"), "recipe must be one of"),
        (lambda: llama("nvfp4", "tiny_moe"), "no grouped GEMM in NVFP4"),
        (lambda: llama("nvfp4")(tokens[:, :5]), "whole blocks of 16"),
        (lambda: llama("fp8_current", "tiny_moe"), "no grouped GEMM"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.slow
def test_ten_steps_follow_eager_and_the_loss_falls():
    sizes = dataclasses.replace(reference.LLAMAS["tiny"], layers=1)
    ready = reference.TRAINING_CONFIGS["llama3_debug_full"]
    config = dataclasses.replace(ready, model=sizes, length=32, learning_rate=4e-3)
    steps = list(follow(config, str(DEVICE)))
    assert len(steps) == 10
    assert max(max(step.loss_drift, step.weight_drift) for step in steps) < LIMIT
    assert steps[-1].loss < steps[0].loss - 0.5


@pytest.mark.slow
def test_two_stages_in_two_processes(tmp_path):
    assert_two_ranks_check(__name__, tmp_path)


def check_one_rank(group):
    model, rank = llama(layers=2, device=CPU), group.rank()
    tokens, targets = text(4, device=CPU)
    halves = list(zip(tokens.chunk(2), targets.chunk(2), strict=True))
    losses = [cross_entropy(model(x), y) for x, y in halves]
    for loss in losses:
        loss.backward()
    expected = gradients(model)
    own = model.stages(2)[rank]
    stage = PipelineStage(own, cross_entropy if rank else None, backend=Recorder())
    loss = pipeline_step([stage], tokens, targets, microbatches=2, group=group)
    assert_equal(loss, sum(losses).detach() if rank else None)
    got = gradients(own)
    assert len(got) == (8 if rank else 7)
    assert_equal(got, {name: expected[name] for name in got})


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    store = dist.FileStore(sys.argv[2], 2)
    dist.init_process_group("gloo", store=store, rank=int(sys.argv[1]), world_size=2)
    check_one_rank(dist.group.WORLD)
    dist.destroy_process_group()
    print("checked")
