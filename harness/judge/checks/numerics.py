"""`numerics`: the output and every gradient, on every family of inputs, against the oracle."""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import torch

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks import real_sizes
from quantcheck.harness.judge.checks.base import Check, CheckResult, Finding, skipped
from quantcheck.harness.judge.verdicts import (
    Draws,
    Judged,
    call_repeatedly,
    confirmed,
    judge_steps,
)
from quantcheck.harness.ops.inputs.layouts import PLAIN
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.spec.errors import Unsupported, describe

_Labelled = list[tuple[str, Verdict]]  # each with the label of its inputs

_REFUSALS = (AssertionError, RuntimeError, ValueError)
_REPEATS = 2  # of the call on the usual inputs
_EXPERTS_SHOWN = 4  # tensors that only the call with many experts has


def run(config: CellConfig, instances: Instances) -> CheckResult:
    try:
        return _judge_all(config, instances)
    except Unsupported as reason:
        return skipped(str(reason))


def _judge_all(config: CellConfig, instances: Instances) -> CheckResult:
    judged: list[tuple[Inputs, list[Judged]]] = []
    note, always_wrong = "", set[str]()
    for inputs in _all_inputs(config):
        if refusal := _refusal(instances, inputs):
            note += f"; refuses {inputs.label} inputs ({refusal})"
            continue
        is_usual = inputs == config.inputs
        calls = judged_on(config, instances, inputs, always_wrong, _REPEATS * is_usual)
        judged.append((inputs, calls))
        if config.stops_early and any(v.problem for call in calls for v in call.verdicts.values()):
            return CheckResult([_summarise(*each, note) for each in _by_tensor(judged).items()])
        always_wrong.update(*(confirmed(call.verdicts) for call in calls if is_usual))
    small = _by_tensor(judged)
    # Real sizes are for the tensors that are right on the usual inputs.
    wrong = {name for name, verdicts in small.items() if verdicts[0][1].problem}
    at_a_real_size, shapes = functools.partial(judged_on, config, instances, leave_out=wrong), []
    if wrong != small.keys():
        judged += real_sizes.judged(config, instances, at_a_real_size)
    for shape in config.own_shapes:
        try:
            if wrong == small.keys():
                raise Unsupported("it is wrong at the usual sizes")
            with real_sizes.uncounted(config, instances):
                inputs = real_sizes.at_shape(config, instances, shape)
                judged.append((inputs, at_a_real_size(inputs)))
        except Unsupported as reason:
            shapes.append(Finding(tensor=shape.title, skipped=True, note=str(reason)))
    note += instances.retries.note
    return CheckResult(
        [_summarise(name, verdicts, note) for name, verdicts in _by_tensor(judged).items()]
        + shapes,
        calls=[call for _, calls in judged for call in calls if call.draws],
        largest=real_sizes.largest(config, [inputs for inputs, _ in judged]),
    )


def _by_tensor(judged: Sequence[tuple[Inputs, list[Judged]]]) -> dict[str, _Labelled]:
    found: dict[str, _Labelled] = defaultdict(list)
    room = _EXPERTS_SHOWN
    for inputs, calls in judged:
        for draws, verdicts in calls:
            for name, verdict in verdicts.items():
                if inputs.real_size and name not in found:
                    if not (verdict.problem and room):
                        continue
                    room -= 1
                if verdict.problem and draws:
                    verdict = replace(verdict, problem=verdict.problem + draws[0].places)
                found[name].append((inputs.label, verdict))
    return found


def _all_inputs(config: CellConfig) -> Iterator[Inputs]:
    for family in config.inputs.families:
        yield replace(config.inputs, family=family)
    if config.shapes.varies:
        for tokens in config.setting.token_counts[1:]:
            yield replace(config.inputs, tokens=tokens)
    elif config.mode.thorough and config.is_plain:
        for layout in config.op.layouts:
            yield replace(config.inputs, layout=layout)


def _refusal(instances: Instances, inputs: Inputs) -> str | None:
    """A deliberate error is an honest answer to a strided view. A wrong result is not."""
    if inputs.layout is PLAIN:
        return None
    try:
        instances.eager(inputs).run(inputs)
    except Exception as error:
        if isinstance(error, Unsupported) or (
            inputs.layout.strided and isinstance(error, _REFUSALS)
        ):
            return describe(error).splitlines()[0]
    return None


def judged_on(
    config: CellConfig,
    instances: Instances,
    inputs: Inputs,
    leave_out: Collection[str] = (),
    repeats: int = 0,
) -> list[Judged]:
    stateful = config.setting.recipe.stateful

    def record(seeded: Inputs) -> list[Draws]:
        # With a history, one family's amax would leave the next only zeros or clipped values.
        own = stateful or seeded.layout is not PLAIN or real_sizes.needs_an_instance(config, seeded)
        if config.fixed_weights and replace(seeded, tokens=None) != config.inputs:
            seeded, own = replace(seeded, rebuilt=True), True
        instance = instances.build(seeded) if own else instances.main
        return [call_repeatedly(instance.run, seeded) for _ in range(2 if stateful else 1)]

    try:
        return list(
            judge_steps(record, inputs, leave_out, repeats=repeats, retries=instances.retries)
        )
    except Exception as error:
        if instances.policy.fullgraph and compiler.is_graph_break(error):
            raise
        if inputs.real_size and isinstance(error, Unsupported):
            raise
        asked_for = config.setting.variant.past_int32 or (
            inputs.real_size and inputs.real_size.shape
        )
        if asked_for and isinstance(error, torch.OutOfMemoryError):
            raise Unsupported(f"the GPU has too little memory for {inputs.label}") from None
        problem = f"expected a result, saw {describe(error)}"
        return [Judged((), {OUTPUT: Verdict(None, None, problem)})]


def _summarise(tensor: str, verdicts: _Labelled, note: str) -> Finding:
    failures = [(label, verdict) for label, verdict in verdicts if verdict.problem]
    if failures:
        shown = failures[0][1]
        problems = list(dict.fromkeys(f"[{label}] {v.problem}" for label, v in failures))
        return Finding(tensor=tensor, problems=problems, value=shown.value, limit=shown.limit)
    # The figure is for the usual inputs, so that it can be compared between cells and runs.
    usual = verdicts[0][1]
    share, label = max((verdict.share, label) for label, verdict in verdicts)
    note = f"{len(verdicts)} sets of inputs, at most {share:.0%} of their limit ({label}){note}"
    return Finding(tensor=tensor, value=usual.value, limit=usual.limit, note=note)


NUMERICS = Check("numerics", run, locates_layer=True, simulated=True)
