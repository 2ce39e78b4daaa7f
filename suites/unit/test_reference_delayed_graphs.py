"""Delayed scaling inside a compiled graph, which must leave eager mode's histories."""

import contextlib
import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from quantcheck import reference
from quantcheck.harness.execution.tape import Tape
from suites.unit.helpers import DEVICE, slow

RECIPE = reference.DelayedScaling(amax_history_len=8)
PLACED = {"params_dtype": torch.bfloat16, "device": DEVICE}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def batch(step):
    rng = torch.Generator().manual_seed(step)
    values = torch.randn(2, 32, 32, generator=rng) * 2.0 ** (step * 7 % 5 - 2)
    return values.to(DEVICE, torch.bfloat16).unbind()


def twins(module):
    module.init_scaling_state(RECIPE)
    return module, copy.deepcopy(module)


def assert_same_state(a, b):
    assert all(history.any() for history in a.amax_histories().values())
    torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def recorded(step):
    """A CUDA graph, or without a GPU a tape of the operators. Either replays no Python."""
    if DEVICE.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()  # a capture runs nothing
        return graph.replay
    with (tape := Tape(DEVICE)).recording():
        step()
    assert not tape.hazards
    return tape.replay


def test_an_mlp_trains_for_20_steps_as_one_captured_graph():
    eager, captured = twins(reference.LayerNormMLP(32, 64, **PLACED))
    x, target = (each.clone() for each in batch(0))
    counter = CompileCounterWithBackend("aot_eager")

    def loss(mlp):
        with reference.autocast(recipe=RECIPE):
            return (mlp(x).float() - target).square().mean()

    def step(mlp, loss):
        gradients = torch.autograd.grad(loss(mlp), list(mlp.parameters()))
        with torch.no_grad():
            for parameter, gradient in zip(mlp.parameters(), gradients, strict=True):
                parameter.sub_(gradient, alpha=0.5)

    compiled, replay = torch.compile(loss, backend=counter, fullgraph=True), None
    before = eager.fc2_weight.clone()
    for index in range(22):
        for buffer, values in zip((x, target), batch(index), strict=True):
            buffer.copy_(values)
        step(eager, loss)
        if index == 0:
            step(captured, compiled)
        elif replay is None:
            replay = recorded(lambda: step(captured, compiled))
        else:
            replay()
        assert_same_state(eager, captured)
    assert (counter.frame_count, torch.equal(before, eager.fc2_weight)) == (1, False)


@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
@pytest.mark.parametrize("inside", [True, False])
def test_an_earlier_call_in_the_region_that_gets_no_gradient_changes_nothing(inside, backend):
    eager, compiled = twins(reference.Linear(32, 32, **PLACED))

    def region(wanted):
        return reference.autocast(recipe=RECIPE) if wanted else contextlib.nullcontext()

    def twice(layer, x):
        with region(inside):
            return layer(layer(x).detach())

    calls = twice, torch.compile(twice, backend=backend, fullgraph=True)
    for index in range(4):
        x, gradient = batch(index)
        for layer, call in zip((eager, compiled), calls, strict=True):
            with region(not inside):
                y = call(layer, x)
            y.backward(gradient)
        assert_same_state(eager, compiled)


@pytest.mark.filterwarnings("ignore:Falling back")
def test_a_compiled_module_inside_a_checkpoint_recomputes_with_the_same_scales():
    eager, compiled = twins(reference.Linear(32, 32, **PLACED))
    for index in range(3):
        x, gradient = batch(index)
        for call in (eager, torch.compile(compiled, backend="aot_eager")):
            with reference.autocast(recipe=RECIPE):
                y = reference.checkpoint(call, x)
            y.backward(gradient)
    assert_same_state(eager, compiled)
    assert torch.equal(eager.weight.grad, compiled.weight.grad)


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    pairs = [twins(reference.Linear(32, 32, **PLACED)) for _ in range(10)]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda layer, x: layer(x), backend=counter, fullgraph=True)
    for index in range(2):
        for side, call in enumerate((lambda layer, x: layer(x), compiled)):
            with reference.autocast(recipe=RECIPE):
                total = sum(call(pair[side], batch(index)[0]) for pair in pairs)
            total.backward(batch(index)[1])
    assert counter.frame_count == 1
    for pair in pairs:
        assert_same_state(*pair)


def test_a_first_call_without_histories_says_what_to_do_or_runs_eagerly():
    layer, counter = reference.Linear(32, 32, **PLACED), CompileCounterWithBackend("aot_eager")
    with reference.autocast(recipe=RECIPE):
        with pytest.raises(Exception, match="call init_scaling_state first"):
            torch.compile(layer, backend="aot_eager", fullgraph=True)(batch(0)[0])
        with pytest.warns(UserWarning, match="init_scaling_state"):
            torch.compile(layer, backend=counter)(batch(0)[0])
        torch.compile(layer, backend=counter)(batch(1)[0])
    assert "quantcheck.advance" in counter.graphs[-1].code


def test_a_step_of_zeros_forgets_nothing():
    layer = reference.Linear(32, 32, **PLACED)
    for x in (batch(0)[0], *[torch.zeros_like(batch(0)[0])] * 9):
        with reference.autocast(recipe=RECIPE):
            layer(x)
    assert layer.amax_histories()["input"][-1] == batch(0)[0].abs().max()
