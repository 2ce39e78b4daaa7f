"""`capture`: the call is recorded as a CUDA graph, and its replays are right.

On a CPU, a tape of the compiled graph, run op by op, stands in for it, as offline evidence.
"""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.cuda_graph import GraphReplay
from quantcheck.harness.execution.instance import Instance, Observation
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.tape import Replay, Tape
from quantcheck.harness.judge.checks import hidden_memory
from quantcheck.harness.judge.checks.base import (
    Check,
    CheckResult,
    counted,
    skipped,
)
from quantcheck.harness.judge.verdicts import Judged, judge_calls, judged_calls, problems
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.results.records import Evidence
from quantcheck.harness.spec.errors import describe

REPLAY = "graph replay"
_CALLS_UNTIL_REPLAY = 4  # make a weight cache, warm up, record, replay
_SIMULATED = (
    "simulated: the graph was taped op by op, then replayed on new inputs and weights; only a GPU "
    "shows Inductor's kernels and its skips, .to('cpu'), and launches outside torch and Triton"
)
_FREES = (
    "it frees memory in place, as FSDP does, and only a GPU shows if the addresses stay the same"
)


def run(config: CellConfig, instances: Instances) -> CheckResult:
    on_gpu = config.device.type == "cuda"
    evidence = Evidence.GPU if on_gpu else Evidence.OFFLINE
    if instances.policy.refusal is not None:
        return skipped("it falls back to eager, so there is no graph to capture", evidence)

    freed = list(hidden_memory.problems(config, instances))  # before a tape holds on to it
    # On a GPU too: a capture that fails names no line, and leaves the CUDA context unusable.
    replay = Replay(instances.traced, config.inputs)
    found = host_reads(replay.tape, lambda: Replay(instances.eager(), config.inputs).tape)
    found = config.ranks.pooled("host reads", found)
    calls, note, policy = list[Judged](), "", instances.policy
    if found:
        pass
    elif not on_gpu and any(config.ranks.gathered("capture", replay.tape.has_lost_memory)):
        if not config.ranks.pooled("capture", freed):
            return skipped(_FREES, evidence)
    elif not on_gpu:
        (found, calls), note = _judge_replays(config, instances, replay.run), _SIMULATED
    elif config.mode.traces:
        graph = GraphReplay(instances.main, config.inputs)
        found, calls = _judge_replays(config, instances, graph.run)
        note = "the whole step was recorded once, then replayed on new inputs and weights"
    else:
        policy = replace(policy, cuda_graphs=True)
        found, calls = _on_gpu(config, instances.under(policy))
        note = "recorded once, then replayed on new inputs and weights"
    found = config.ranks.pooled("capture", found + freed)
    if found and on_gpu:
        policy = replace(policy, cuda_graphs=False)
    return replace(counted(found, note, evidence), calls=calls, policy=policy)


def host_reads(tape: Tape, eager_tape: Callable[[], Tape]) -> list[str]:
    hazards = list(tape.hazards)
    if any(place is None for _, place in hazards):
        # A traced graph has lost the subject's lines, which an eager call still has.
        hazards = list(eager_tape().hazards) or hazards
    return [
        f"expected no exchange with the host, saw {what} at {place or 'an unknown line'}"
        for what, place in hazards
    ]


def _judge_replays(
    config: CellConfig, instances: Instances, replay: Callable[[Inputs], Observation]
) -> tuple[list[str], list[Judged]]:
    """Only what the replay gets wrong: a call that is wrong without one fails `numerics`."""
    found, calls = [], []
    uncaptured = instances.under(replace(instances.policy, cuda_graphs=False))
    for family in (*STEPS[:2], config.inputs.family):
        inputs = replace(config.inputs, family=family, seed=config.inputs.seed + 1)
        draws, verdicts = judged_calls(replay, inputs)
        for build in (instances.eager, uncaptured.build):
            if any(verdict.problem for verdict in verdicts.values()):
                direct = judge_calls(build().run, inputs)
                verdicts = {name: v for name, v in verdicts.items() if not direct[name].problem}
        found += problems(verdicts, f"replay on {inputs.label}")
        calls.append(Judged(draws, verdicts))
    return found, calls


def _on_gpu(config: CellConfig, instances: Instances) -> tuple[list[str], list[Judged]]:
    instance = instances.main
    phases = ["forward", "backward"] if config.inputs.sample.grads else ["forward"]
    found, calls = list[str](), list[Judged]()
    # The call that makes a weight cache has been compiled by now, and need not be captured.
    caches = config.caches_weights
    excused = {
        name: compiler.inductor_counter(name) if caches else 0 for name in compiler.NOT_CAPTURED
    }
    with _counting_graphs() as events:

        def call(inputs: Inputs) -> tuple[Observation, dict[str, Counter[str]]]:
            return _call_counting(instance, inputs, events)

        def replay(inputs: Inputs) -> Observation:
            observation, seen = call(inputs)
            found.extend(
                f"expected the {phase} pass to replay one CUDA graph and record none, saw "
                f"{seen[phase]['replay']} replayed and {seen[phase]['capture_end']} recorded"
                for phase in phases
                if seen[phase] != Counter(replay=1)
            )
            return observation

        try:
            settling = [call(config.inputs)[1] for _ in range(_CALLS_UNTIL_REPLAY)]
            found += [
                f"expected the {phase} pass to be recorded, saw no capture"
                for phase in phases
                if not any(seen[phase]["capture_end"] for seen in settling)
            ]
            wrong, calls = _judge_replays(config, instances, replay)
            found += wrong
        except Exception as error:
            found.append(f"expected capture and replay to succeed, saw {describe(error)}")
    for counter in compiler.NOT_CAPTURED:
        if count := compiler.inductor_counter(counter) - excused[counter]:
            found.append(f"expected one whole graph, but Inductor counts {count} {counter}")
    return found, calls


def _call_counting(
    instance: Instance, inputs: Inputs, events: Counter[str]
) -> tuple[Observation, dict[str, Counter[str]]]:
    staged = instance.stage(inputs)
    start = events.copy()
    outputs = instance.forward(staged)
    middle = events.copy()
    results = instance.backward(staged, outputs)
    seen = {"forward": middle - start, "backward": events - middle}
    return instance.observe(inputs, results), seen


@contextlib.contextmanager
def _counting_graphs() -> Iterator[Counter[str]]:
    events: Counter[str] = Counter()

    def counting(name: str) -> Callable[..., Any]:
        real = getattr(torch.cuda.CUDAGraph, name)

        def method(*args: Any, **kwargs: Any) -> Any:
            events[name] += 1
            return real(*args, **kwargs)

        return method

    methods: dict[str, Any] = {name: counting(name) for name in ("capture_end", "replay")}
    with mock.patch.multiple(torch.cuda.CUDAGraph, **methods):
        yield events


CAPTURE = Check(
    "capture",
    run,
    lambda config, instances: config.mode.cuda_graphs or config.mode.traces,
    if_skipped=lambda policy: replace(policy, cuda_graphs=False),
    layer=REPLAY,
    watches_graphs=True,
)
