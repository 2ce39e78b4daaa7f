"""`state`: evaluation and training steps in turn, with weight updates, against the oracle."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instance import Instance, Observation, copy_to_cpu
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks import amax_histories, resuming
from quantcheck.harness.judge.checks.base import Check, CheckResult, counted
from quantcheck.harness.judge.verdicts import (
    Draws,
    Judged,
    Run,
    call_repeatedly,
    confirmed,
    judge_steps,
    problems,
)
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.results.records import Evidence

_MOST_INTERPRETED_STEPS = 32  # a step takes seconds in Triton's interpreter


@dataclass
class _Sequence:
    """The calls made to one fresh instance."""

    instance: Instance
    labels: list[str] = field(default_factory=list)
    draws: list[Draws] = field(default_factory=list)
    histories: list[amax_histories.Shown] = field(default_factory=list)

    def call(self, label: str, inputs: Inputs, run: Run | None = None) -> None:
        self.labels.append(label)
        self.draws.append(call_repeatedly(run or self.instance.run, inputs))
        shown = self.instance.hooks.amax_histories
        if shown and inputs.setting.recipe.stateful and inputs.trains and run is None:
            histories = copy_to_cpu(dict(shown()))
            self.histories.append(amax_histories.Shown(label, self.draws[-1][0], histories))


def run(config: CellConfig, instances: Instances) -> CheckResult:
    sequences: list[_Sequence] = []

    def record(inputs: Inputs) -> Sequence[Draws]:
        sequences.append(_record(config, instances, inputs))
        return sequences[-1].draws

    found, calls = _judge(instances, record, lambda index: sequences[0].labels[index])
    shown = sequences[0].histories
    found += config.ranks.pooled("histories", list(amax_histories.problems(shown)))
    note = f"{len(sequences[0].draws)} calls over {len(STEPS)} steps with new values"
    note += ", and the amax history of each" * bool(shown)
    is_due = not found and config.is_plain and not config.mode.compiled
    if is_due and (length := amax_histories.window(shown)):
        if instances.evidence is Evidence.OFFLINE and length > _MOST_INTERPRETED_STEPS:
            note += f"; without a GPU, its window of {length} steps is too long to cross"
        else:
            labels = [f"{where} a history of {length}" for where in ("within", "beyond")]
            crossing = functools.partial(amax_histories.across_the_window, instances, length)
            found, last = _judge(instances, crossing, labels.__getitem__)
            note, calls = f"{note}; both sides of its window of {length} steps", calls + last
    if config.setting.variant.resumes and not found:
        found, note = [*resuming.found(config, instances)], note + resuming.note(config.recipe)
    return replace(counted(found, note + instances.retries.note), calls=calls)


def _judge(
    instances: Instances, record: Callable[[Inputs], Sequence[Draws]], label: Callable[[int], str]
) -> tuple[list[str], list[Judged]]:
    found, calls, wrong = list[str](), list[Judged](), set[str]()
    steps = judge_steps(record, instances.config.inputs, wrong, retries=instances.retries)
    for index, call in enumerate(steps):
        calls.append(call)
        found += problems(call.verdicts, label(index))
        wrong |= confirmed(call.verdicts)
    return found, calls


def _record(config: CellConfig, instances: Instances, usual: Inputs) -> _Sequence:
    # Tracing a step again takes long, and its recipes have no state to start afresh.
    sequence = _Sequence(instance := instances.main if config.mode.traces else instances.build())
    trains = bool(usual.sample.grads) and not config.op.model
    caches = config.caches_weights
    for index, family in enumerate(STEPS):
        step = replace(usual, family=family)
        # Evaluating the very values that are trained on next keeps the verdict independent of
        # whether a library counts an evaluation's amax.
        if trains and index % 2 == 0:
            evaluation = replace(step, evaluate=True)
            sequence.call(evaluation.label, evaluation)
        sequence.call(step.label, step)
        if caches:
            later = replace(step, microbatch=2, cached=True)
            sequence.call(f"{step.label}, cached weights", later)
    if caches and config.setting.recipe.quantizes:
        stale = functools.partial(_with_other_weights, instance)
        sequence.call("cached weights, after the parameters changed", later, stale)
    # A CUDA graph has one set of buffers, so it holds one microbatch at a time.
    if trains and not instances.uses_cuda_graphs:
        # Only a subject's own checkpoint can restore its state, or repeat its side effects.
        if config.is_plain and not config.setting.recipe.stateful:
            sequence.call("torch.utils.checkpoint", step, functools.partial(_recomputed, instance))
        overlapping = functools.partial(_overlapping, instance)
        sequence.call("two forwards before backward", step, overlapping)
        if config.ranks.mesh and not (config.recipe.stateful or config.inputs.is_stochastic):
            sequence.call("two microbatches", step, functools.partial(_accumulated, instance))
    return sequence


def _with_other_weights(instance: Instance, inputs: Inputs) -> Observation:
    """Shows that the cache is used at all."""
    staged = instance.stage(inputs)
    with torch.no_grad():
        for name in inputs.signature.weights:
            instance.case.params[name].neg_()
    return instance.observe(inputs, instance.step(staged))


def _recomputed(instance: Instance, inputs: Inputs) -> Observation:
    staged = instance.stage(inputs)
    outputs = instance.forward(staged, checkpointed=True)
    return instance.observe(inputs, instance.backward(staged, outputs))


def _overlapping(instance: Instance, inputs: Inputs) -> Observation:
    """As in a pipeline: a second forward pass must leave the first one's saved tensors alone."""
    microbatches = inputs, replace(inputs, microbatch=1, cached=True)
    staged = [instance.stage(microbatch) for microbatch in microbatches]
    first = instance.forward(staged[0])
    kept = copy_to_cpu(first)  # `contract` reports an output that is overwritten
    second = instance.forward(staged[1])
    observation = instance.observe(inputs, instance.backward(staged[0], first) | kept)
    instance.backward(staged[1], second)
    return observation


def _accumulated(instance: Instance, inputs: Inputs) -> Observation:
    """The same microbatch twice. What has been summed over the ranks must not be summed again."""
    staged = [instance.stage(inputs) for _ in range(2)]
    outputs = [instance.forward(each) for each in staged]
    for each in zip(staged, outputs, strict=True):
        instance.differentiate(*each)
    results = outputs[1] | instance.gradients(staged[1])
    for name in (f"grad_{name}" for name in instance.case.params):
        results[name] = None if results.get(name) is None else results[name] / 2
    return instance.observe(inputs, results)


STATE = Check("state", run, locates_layer=True, simulated=True)
