"""The part of `numerics` that takes each dimension in turn to the sizes of real use."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch

from quantcheck.harness.compat.triton.accesses import remembered
from quantcheck.harness.execution.compiled import Logged
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.verdicts import Judged
from quantcheck.harness.ops.dimensions import RealSize
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.user_shapes import call_at
from quantcheck.harness.spec.axes import MODES, NO_FALLBACK
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.shapes import Shape

# For each dimension, in the interpreter's units. It is work and not seconds, so that a busy
# machine judges the same sizes. It takes about three seconds.
_INTERPRETED_WORK = 4_000
_INTERPRETED_WORK_AT_A_SHAPE = 20 * _INTERPRETED_WORK
_SIMULATED_FLOPS = 2**37  # about twenty seconds for a forward pass
_MOST_ON_A_CPU = 2**28  # elements. Too little memory there kills the process, and raises nothing

Judge = Callable[[Inputs], list[Judged]]


def judged(
    config: CellConfig, instances: Instances, judge: Judge
) -> Iterator[tuple[Inputs, list[Judged]]]:
    """Each dimension's calls."""
    for real in _calls(config):
        with uncounted(config, instances):
            reached = list(_climb(config, instances, real.ladder(), judge))
        yield from reached


def at_shape(config: CellConfig, instances: Instances, shape: Shape) -> Inputs:
    """Raises `Unsupported` with the reason, if the cell cannot be judged at it."""
    if config.cell.fallback != NO_FALLBACK:
        raise Unsupported("a fallback is judged only at its usual sizes")
    inputs = config.inputs.at(call_at(config.op, config.setting, shape))
    assert inputs.real_size is not None
    sizes, usual = inputs.real_size.sizes(call=True), config.inputs.sizes
    is_on_a_cpu = config.device.type == "cpu" or config.simulated
    if is_on_a_cpu and _largest_tensor(inputs.real_size) > _MOST_ON_A_CPU:
        raise Unsupported("a tensor of more than 2²⁸ elements needs a GPU")
    growth = math.prod(max(size / usual.get(key, size), 1) for key, size in sizes.items())
    if config.device.type == "cpu" and instances.kernels:
        before = remembered.work
        instances.eager().run(config.inputs)
        if (remembered.work - before) * growth > _INTERPRETED_WORK_AT_A_SHAPE:
            raise Unsupported("too large for Triton's interpreter, so it needs a GPU")
    if config.simulated and config.op.has_gemm:
        work = config.op.work(config.setting, usual, config.inputs.sample)
        if work.forward_flops * growth > _SIMULATED_FLOPS:
            raise Unsupported("too large for simulated tensor cores, so it needs a GPU")
    return inputs


def _largest_tensor(call: RealSize) -> int:
    """An activation, or the weights of all experts."""
    sides = sorted(each.size for each in call.dimensions if each.usual)
    weights = (each.size for each in call.dimensions if each.key != "tokens")
    return max(math.prod(sides[-2:]), math.prod(weights) if sides else 0)


def largest(config: CellConfig, judged: Sequence[Inputs]) -> dict[str, int]:
    """By the name of each dimension that has a real size."""
    dimensions = [each for real in config.op.real_sizes(config.setting) for each in real.dimensions]
    found: dict[str, int] = {}
    names = {each.key: each.name for each in reversed(dimensions)}
    for each, inputs in itertools.product(dimensions, judged):
        # A second dimension with the same key is reached only in a call of its own.
        own = inputs.real_size.dimensions if inputs.real_size else ()
        if each.name in (names[each.key], *(dimension.name for dimension in own)):
            found[each.name] = max(inputs.given_sizes[each.key], found.get(each.name, 0))
    return found


def needs_an_instance(config: CellConfig, inputs: Inputs) -> bool:
    """Only a change of the tokens alone suits the cell's own, and only under dynamic shapes."""
    if (real := inputs.real_size) is None:
        return False
    only_tokens = [each.key for each in real.dimensions] == ["tokens"] and not real.options
    return not (config.shapes.varies and only_tokens and real.others == config.inputs.sizes)


def named(config: CellConfig, label: str | None) -> RealSize | None:
    known = {rung.label: rung for real in _calls(config) for rung in real.ladder()}
    return None if label is None else known[label]


def _calls(config: CellConfig) -> list[RealSize]:
    # By the cell's own mode, so that a diagnosis meets the same calls in each layer of the stack.
    mode, variant = MODES[config.cell.mode], config.setting.variant
    if config.cell.fallback != NO_FALLBACK or not variant.reaches_real_sizes:
        return []
    calls = config.op.real_sizes(config.setting)
    if variant.past_int32:
        return calls
    calls = [real for real in calls if mode.thorough and (real.compiled or not mode.compiled)]
    if config.shapes.name == variant.shapes:
        return calls
    # A graph that was compiled for few tokens gets many, as it does in use.
    tokens = calls[:1] if mode.compiled else []
    return [real if real.options else replace(real, others=config.inputs.sizes) for real in tokens]


def _climb(
    config: CellConfig, instances: Instances, ladder: list[RealSize], judge: Judge
) -> Iterator[tuple[Inputs, list[Judged]]]:
    """The largest size that the subject accepts, and that the interpreter has time for."""
    if config.device.type == "cpu" and instances.kernels:
        before = remembered.work
        if not (first := _attempt(config, ladder[0], judge)):
            return
        yield first
        each = (remembered.work - before) / ladder[0].dimensions[0].size
        ladder = [r for r in ladder[1:] if each * r.dimensions[0].size <= _INTERPRETED_WORK]
    if largest := next(filter(None, (_attempt(config, r, judge) for r in reversed(ladder))), None):
        yield largest


def _attempt(
    config: CellConfig, real: RealSize, judge: Judge
) -> tuple[Inputs, list[Judged]] | None:
    inputs = config.inputs.at(real)
    try:
        return inputs, judge(inputs)
    except Unsupported:
        if config.setting.variant.past_int32:
            raise
        return None


@contextlib.contextmanager
def uncounted(config: CellConfig, instances: Instances) -> Iterator[None]:
    """A compiler may well want another graph for such a size, so `recompiles` does not see it."""
    call = instances.main.call if config.mode.compiled else None
    before = len(call.calls) if isinstance(call, Logged) else 0
    try:
        yield
    finally:
        if isinstance(call, Logged):
            del call.calls[before:]
        if config.device.type == "cuda":
            torch.cuda.empty_cache()
