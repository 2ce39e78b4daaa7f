"""`recompiles`: a fixed budget of graphs over changing values and token counts."""

from dataclasses import replace

from harness.checks.base import Finding, skipped
from harness.errors import shorten_paths
from harness.execution.compiled import CallLog, Compiled
from harness.execution.trial import Trial
from harness.ops.families import STEPS

_GUARDS_SHOWN = 3


def run(trial: Trial) -> list[Finding]:
    if not trial.fullgraph:
        return skipped("the call is not one graph, so there is no budget to hold it to")
    instance = trial.main
    assert isinstance(instance.call, Compiled)
    counts = trial.setting.token_counts if trial.shapes.varies else trial.setting.token_counts[:1]
    caches = trial.op.options(trial.setting).get("weight_caching")
    for index, family in enumerate(STEPS):
        inputs = replace(trial.inputs, family=family, tokens=counts[index % len(counts)])
        instance.run(inputs)
        if caches:
            instance.run(replace(inputs, cached=True))

    # Earlier checks called this instance too, and their values count as well.
    calls = instance.call.calls
    built = sum(call.graphs_built for call in calls)
    # A dimension of one block has size 1, on which Dynamo always specialises.
    budget = trial.shapes.graph_budget + (trial.setting.variant.one_block and trial.shapes.marked)
    if caches:  # one for each value of the flag, and one for the call that makes the cache
        budget = 2 * budget + 1
    sequence = f"{len(calls)} calls with {', '.join(map(str, counts))} tokens"
    problems = []
    if built > budget:
        problems.append(
            f"expected at most {budget} graph(s) for {sequence}, saw {built}; {_guards(calls)}"
        )
    if eager := sum(not call.graphs_run for call in calls):
        problems.append(f"expected a compiled graph to run every time, but {eager} calls ran none")
    return [Finding(problems=problems, value=built, limit=budget, note=sequence)]


def _guards(calls: list[CallLog]) -> str:
    reasons = dict.fromkeys(
        shorten_paths(guard.splitlines()[0]).split(": ", 1)[-1].strip()
        for call in calls
        for guard in call.failed_guards
        if guard
    )
    return "guards that failed: " + ("; ".join(list(reasons)[:_GUARDS_SHOWN]) or "none recorded")
