"""Running checks in turn, each with what the earlier ones have learned."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances, Retries
from quantcheck.harness.execution.ranks import Ranks
from quantcheck.harness.execution.targets.meta_device import META
from quantcheck.harness.judge.checks.base import (
    Check,
    CheckResult,
    Finding,
    Findings,
    failed,
    skipped,
    unfinished,
)
from quantcheck.harness.judge.checks.graph_breaks import GRAPH_BREAKS, broke
from quantcheck.harness.judge.checks.numerics import NUMERICS
from quantcheck.harness.judge.repeats import without_repeated_error
from quantcheck.harness.results.expectations import Entry
from quantcheck.harness.results.records import Evidence
from quantcheck.harness.spec.errors import Unsupported, describe
from quantcheck.harness.spec.generations import Generation

Results = dict[str, CheckResult]  # by check


def findings_of(results: Results) -> Findings:
    return [(name, finding) for name, result in results.items() for finding in result.findings]


def run_checks(
    checks: Sequence[Check], instances: Instances, entries: Sequence[Entry] = ()
) -> tuple[Instances, Results]:
    """On the device, each under the policy that the last one left. Gives the final policy too."""
    config, results = instances.config, Results()
    target = config.generation.name if config.simulated else None
    instances = replace(instances, retries=Retries(any(entry.kind == "xfail" for entry in entries)))
    with instances.interpreting(), contextlib.ExitStack() as stack:
        if problem := _first_call(instances):
            return instances, {NUMERICS.name: failed(problem)}
        instances = instances.for_its_launches()
        stack.enter_context(instances.tracing_launches())
        for check in checks:
            if not check.per_target and check.applies(config, instances):
                while check.name not in results:
                    name, result = _attempt(check, instances, _skip(entries, check, target))
                    results[name] = _of_all_ranks(config.ranks, name, result)
                    instances = instances.under(result.policy or instances.policy)
            has_failed = any(finding.problems for _, finding in findings_of(results))
            if config.stops_early and has_failed and NUMERICS.name in results:
                break
    return instances, results


def _of_all_ranks(ranks: Ranks, name: str, result: CheckResult) -> CheckResult:
    """A finding that only a later rank has, such as one for a kernel, comes after the first's."""
    each = ranks.gathered(name, {finding.tensor: finding for finding in result.findings})
    if len(each) == 1:
        return result
    findings = []
    for tensor in dict.fromkeys(tensor for own in each for tensor in own):
        own = [problem for f in result.findings if f.tensor == tensor for problem in f.problems]
        worst = max((r[tensor] for r in each if tensor in r), key=lambda f: len(f.problems))
        findings.append(replace(worst, problems=ranks.pooled(name, own)))
    return replace(result, findings=findings)


def _first_call(instances: Instances) -> str | None:
    """Its problem, after which no check could say more."""
    try:
        instances.run_eagerly()
    except Unsupported:
        raise
    except (Exception, SystemExit) as error:
        return f"expected a result in eager mode, saw {describe(error)}"
    return None


def _attempt(check: Check, instances: Instances, skip: str | None) -> tuple[str, CheckResult]:
    """A graph break that it meets gives a result for `graph_breaks`, and none of its own yet."""
    config, policy = instances.config, instances.policy
    if check.watches_graphs and not policy.uses_backend:
        skip = skip or "the step did not call backend"
    if skip or not policy.compiles:
        result = skipped(skip or "it does not compile")
        return check.name, replace(result, policy=check.if_skipped(policy))
    try:
        return check.name, check.run(config, instances)
    except (Exception, SystemExit) as error:
        if isinstance(error, Exception) and policy.fullgraph and compiler.is_graph_break(error):
            return GRAPH_BREAKS.name, broke(config, instances, error)
        return check.name, unfinished(error)


def run_for_targets(
    checks: Sequence[Check], own: CellConfig, entries: Sequence[Entry], earlier: Results
) -> Results:
    def findings(check: Check, target: Generation) -> Iterator[Finding]:
        config, skip = own.standing_in(target, META), _skip(entries, check, target.name)
        try:
            result = skipped(skip) if skip else check.run(config, Instances(config))
        except Exception as error:
            result = unfinished(error)
        for finding in result.findings:
            finding = without_repeated_error(finding, findings_of(earlier))
            yield replace(finding, target=target.name, evidence=Evidence.OFFLINE)

    return {
        check.name: CheckResult([f for target in own.targets for f in findings(check, target)])
        for check in checks
        if check.per_target
    }


def _skip(entries: Sequence[Entry], check: Check, target: str | None = None) -> str | None:
    skips = (e for e in entries if e.kind == "skip" and e.covers(check.name, target))
    return next((entry.reason for entry in skips), None)
