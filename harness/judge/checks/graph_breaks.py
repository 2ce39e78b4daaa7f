"""`graph_breaks`: what runs eagerly must compile as one graph, and that graph must run."""

import time
from dataclasses import replace

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.compiled import Logged
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.traced_step import TracedStep
from quantcheck.harness.judge.checks.base import Check, CheckResult, Finding, failed, skipped
from quantcheck.harness.judge.checks.fallback import names_its_reason
from quantcheck.harness.spec.axes import NO_FALLBACK
from quantcheck.harness.spec.errors import describe

_BYPASSED = (
    "the step did not call backend, so quantcheck cannot see what it compiles. Where it would call "
    "Inductor, call the backend(graph, example_inputs) that `trace` is given"
)


def run(config: CellConfig, instances: Instances) -> CheckResult:
    started = time.perf_counter()
    try:
        instances.main.run(config.inputs)
    except Exception as error:
        if not compiler.is_graph_break(error):
            return _does_not_compile(config, instances, error)
        return broke(config, instances, error)
    seconds = round(time.perf_counter() - started, 3)
    assert isinstance(instances.main.call, Logged)
    if isinstance(instances.main.call, TracedStep) and not instances.main.call.regions:
        return replace(failed(_BYPASSED), policy=replace(instances.policy, uses_backend=False))
    how = "for the whole step" if config.mode.traces else "under fullgraph=True"
    how += ", and it ran" + ", op by op: Inductor needs a GPU for a launch" * (
        not instances.policy.inductor
    )
    finding = Finding(value=0, limit=0, note=f"one graph {how}")
    if not instances.main.call.calls[-1].graphs_run:
        problem = "expected a compiled graph to run, but the call stayed eager"
        finding = Finding(problems=[problem], limit=0)
    return CheckResult([finding], policy=instances.policy, compile_seconds=seconds)


def broke(config: CellConfig, instances: Instances, error: Exception) -> CheckResult:
    """Also for a break that only a later check's inputs reach."""
    policy = replace(instances.policy, fullgraph=False)
    if config.cell.fallback != NO_FALLBACK or names_its_reason(config, str(error)):
        result = skipped("falls back to eager, as this cell may: see the fallback check")
        return replace(result, policy=replace(policy, refusal=error))
    before, instances = compiler.graph_break_count(), instances.under(policy)
    try:
        instances.main.run(config.inputs)
    except Exception as second:
        return _does_not_compile(config, instances, second)
    breaks = max(compiler.graph_break_count() - before, 1)
    problem = f"expected one graph under fullgraph=True, saw {describe(error)}"
    return CheckResult([Finding(problems=[problem], value=breaks, limit=0)], policy=policy)


def _does_not_compile(config: CellConfig, instances: Instances, error: Exception) -> CheckResult:
    if instances.uses_cuda_graphs:
        # If they were the cause, that is for the capture check to report.
        return run(config, instances.under(replace(instances.policy, cuda_graphs=False)))
    problem = f"it runs eagerly, but compiled it raises {describe(error)}"
    policy = replace(instances.policy, compiles=False)
    return CheckResult([Finding(problems=[problem], limit=0)], policy=policy)


GRAPH_BREAKS = Check(
    "graph_breaks",
    run,
    lambda config, instances: config.mode.compiled,
    if_skipped=lambda policy: replace(policy, fullgraph=False),
    locates_layer=True,
    judges_compiling=True,
)
