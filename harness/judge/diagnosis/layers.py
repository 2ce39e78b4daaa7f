"""The first layer of the stack in which a failure shows, by running its check in each."""

import functools
import time
from dataclasses import replace

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.instances import CompilePolicy, Instances
from quantcheck.harness.judge.checks import CHECKS
from quantcheck.harness.judge.checks.base import Check, CheckResult, unfinished
from quantcheck.harness.judge.checks.capture import REPLAY
from quantcheck.harness.judge.diagnosis.refit import OutOfTimeError
from quantcheck.harness.judge.outcomes import symptom
from quantcheck.harness.results.records import CheckRecord
from quantcheck.harness.spec.axes import Mode

EAGER, DYNAMO, AUTOGRAD, INDUCTOR = "eager", "Dynamo", "AOTAutograd", "Inductor"
TRACED = "the traced step"


def layers_up_to(own: Mode, *, cuda_graphs: bool) -> dict[str, Mode]:
    below = replace(own, cuda_graphs=False)
    plain = replace(below, inductor=False, traces=False, whole=False)
    layers = {EAGER: replace(plain, compiled=False)}
    if own.traces:
        return layers | {TRACED: own}
    if own.compiled:
        layers |= {DYNAMO: replace(plain, autograd=False), AUTOGRAD: plain}
    layers |= {INDUCTOR: below} if own.inductor else {}
    return layers | ({REPLAY: own} if own.cuda_graphs and cuda_graphs else {})


class Stack:
    def __init__(self, instances: Instances, deadline: float) -> None:
        self._config, self._policy, self._deadline = instances.config, instances.policy, deadline
        self._instances = instances
        self._layers = layers_up_to(self._config.mode, cuda_graphs=instances.uses_cuda_graphs)
        self._symptoms = functools.cache(self._rerun)

    def first_to_fail(self, record: CheckRecord) -> str | None:
        check = next(check for check in CHECKS if check.name == record.name)
        if not check.locates_layer:
            return check.layer
        *lower, own = self._layers
        for layer in lower:
            seen = self._symptoms(check, layer).get(record.tensor, set())
            # Each layer words a compiler's error in its own way.
            if seen & set(record.symptoms or ()) or (seen and check.judges_compiling):
                return layer
        return own

    def _rerun(self, check: Check, layer: str) -> dict[str | None, set[str]]:
        """By tensor."""
        config = replace(self._config, part_of_stack=self._layers[layer], targets=())
        fullgraph = self._policy.fullgraph or check.judges_compiling
        policy = CompilePolicy(fullgraph, cuda_graphs=False, inductor=self._policy.inductor)
        result = rerun(check, self._instances.afresh(config, policy), self._deadline)
        return {finding.tensor: set(map(symptom, finding.problems)) for finding in result.findings}


def rerun(check: Check, instances: Instances, deadline: float) -> CheckResult:
    if not check.applies(instances.config, instances):
        return CheckResult(())
    if instances.config.ranks.on_the_first("a deadline", lambda: time.perf_counter() > deadline):
        raise OutOfTimeError
    compiler.reset_compiler()
    try:
        with instances.interpreting(), instances.tracing_launches():
            return check.run(instances.config, instances)
    except (Exception, SystemExit) as error:
        return unfinished(error)
