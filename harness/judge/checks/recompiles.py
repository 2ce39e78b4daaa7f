"""`recompiles`: a fixed budget of graphs and Triton builds as values and sizes change."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from quantcheck.harness.execution.compiled import CallLog, Logged
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.launches import running_kernels
from quantcheck.harness.judge.checks.base import Check, CheckResult, Finding, skipped
from quantcheck.harness.ops.inputs.families import STEPS
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.spec.errors import shorten_paths

_GUARDS_SHOWN = 3
_STEPS_THAT_BUILD = 2


def applies(config: CellConfig, instances: Instances) -> bool:
    return config.mode.compiled or bool(instances.kernels)


def run(config: CellConfig, instances: Instances) -> CheckResult:
    if not instances.policy.fullgraph:
        return skipped("the call is not one graph, so there is no budget to hold it to")
    counts = (
        config.setting.token_counts if config.shapes.varies else config.setting.token_counts[:1]
    )
    if config.mode.compiled and len(_calls(instances)) == 1:
        instances.main.run(config.inputs)  # so that setting up is not taken for a change of inputs
    first_needed: dict[str, dict[str, int]] = defaultdict(dict)  # by kernel and build: the step
    for index, family in enumerate(STEPS):
        tokens = counts[index % len(counts)] if index % len(counts) else None
        inputs = replace(config.inputs, family=family, tokens=tokens)

        def note(launch: Any, compiled: Any, step: int = index) -> None:
            first_needed[launch.name].setdefault(launch.request, step)

        with running_kernels(config.device, note):
            earlier = instances.main.run(inputs).earlier
            if config.caches_weights:
                instances.main.run(replace(inputs, cached=True))
    graphs = [_graphs(config, instances, counts, earlier)] if config.mode.compiled else []
    builds = [_builds(name, set(at.values()), counts) for name, at in first_needed.items()]
    return CheckResult(graphs + builds)


def _builds(kernel: str, steps: set[int], counts: Sequence[int]) -> Finding:
    """Dynamo cannot see these. A tile or an alignment may change once, but not with every size."""
    budget = _STEPS_THAT_BUILD
    sequence = f"{len(STEPS)} steps with {', '.join(map(str, counts))} tokens"
    problem = f"expected a Triton build in at most {budget} of {sequence}, saw one in {len(steps)}"
    problems = [problem] if len(steps) > budget else []
    return Finding(tensor=kernel, problems=problems, value=len(steps), limit=budget, note=sequence)


def _calls(instances: Instances) -> list[CallLog]:
    """Earlier checks called this instance too, and their values count as well."""
    assert isinstance(instances.main.call, Logged)
    return instances.main.call.calls


def _graphs(
    config: CellConfig, instances: Instances, counts: Sequence[int], given: Sequence[Inputs]
) -> Finding:
    calls = _calls(instances)
    built = sum(call.graphs_built for call in calls)
    # A dimension of one block has size 1, on which Dynamo always specialises.
    budget = config.shapes.graph_budget + (
        config.setting.variant.one_block and config.shapes.marked
    )
    # One for each value of the flag, and one for the call that makes the cache.
    if config.caches_weights:
        budget = 2 * budget + 1
    sequence = f"{len(calls)} calls with {', '.join(map(str, counts))} tokens"
    note = sequence
    # The inputs were the same, so what changed is state that the first call made.
    if calls[1].graphs_built and given[0] == given[1] and not config.caches_weights:
        budget += 1
        note += "; the second call compiled again, after the first had set the subject up"
    problems = []
    if built > budget:
        guards = failed_guards(calls)
        problems.append(f"expected at most {budget} graph(s) for {sequence}, saw {built}; {guards}")
    if eager := sum(not call.graphs_run for call in calls):
        problems.append(f"expected a compiled graph to run every time, but {eager} calls ran none")
    return Finding(problems=problems, value=built, limit=budget, note=note)


def failed_guards(calls: list[CallLog]) -> str:
    reasons = dict.fromkeys(
        " ".join(shorten_paths(re.split(r"\n|\(HINT", guard)[0]).split(": ", 1)[-1].split())
        for call in calls
        for guard in call.failed_guards
        if guard
    )
    return "guards that failed: " + ("; ".join(list(reasons)[:_GUARDS_SHOWN]) or "none recorded")


RECOMPILES = Check("recompiles", run, applies, watches_graphs=True)
