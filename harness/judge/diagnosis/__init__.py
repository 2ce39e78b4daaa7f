"""Why a cell failed: the cause, the first layer of the stack that shows it, and where it lies."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks.base import CheckResult
from quantcheck.harness.judge.checks.numerics import NUMERICS
from quantcheck.harness.judge.checks.state import STATE
from quantcheck.harness.judge.diagnosis.amaxes import with_other_amaxes
from quantcheck.harness.judge.diagnosis.conventions import declared
from quantcheck.harness.judge.diagnosis.layers import Stack
from quantcheck.harness.judge.diagnosis.refit import OutOfTimeError, Refit
from quantcheck.harness.judge.diagnosis.regions import error_map, shape_of_error
from quantcheck.harness.judge.diagnosis.witnesses import witnesses
from quantcheck.harness.judge.verdicts import Judged
from quantcheck.harness.results.records import UNKNOWN, CheckRecord, Diagnosis, Outcome, Row
from quantcheck.harness.spec.errors import describe

_MOST_TENSORS = 3
_SEVERAL = "conventions"
_NO_FIT = "unknown: no hypothesis fits"
_COPIES = "no parameter got a gradient. The layer must use the tensors in case.params, not copies"


def diagnosed(
    row: Row, results: Mapping[str, CheckResult], instances: Instances, deadline: float
) -> Row:
    if _ignores_its_parameters(instances.config, results[NUMERICS.name].calls):
        first = next(check for check in row.checks if check.outcome is Outcome.FAILED)
        explained_so = replace(first, diagnosis=Diagnosis(detail=_COPIES))
        return replace(row, checks=tuple(explained_so if c is first else c for c in row.checks))
    stack, refit, explained = Stack(instances, deadline), Refit(deadline), dict[str, str]()

    def diagnose(check: CheckRecord) -> Diagnosis | None:
        calls = results[check.name].calls
        wrong = (n for call in calls for n, verdict in call.verdicts.items() if verdict.problem)
        tensor = check.tensor or next((name for name in wrong if name not in explained), None)
        if check.name == STATE.name and explained and tensor is None:
            return None  # it only repeats `numerics`
        found = Diagnosis()
        # What defeats the search in one tensor is usually behind those after it too.
        if tensor and len(explained) < _MOST_TENSORS and _NO_FIT not in explained.values():
            with dispatch.unwatched():
                search = functools.partial(_of_values, refit, calls, tensor)
                found = instances.config.ranks.on_the_first("a diagnosis", search)
            explained[tensor] = found.detail
        try:
            found = replace(found, layer=stack.first_to_fail(check))
        except OutOfTimeError:
            late = "the search for its layer would have run past --timeout"
            found = replace(found, detail=f"{found.detail or 'unknown'}; {late}")
        return None if found == Diagnosis() else found

    checks = list(row.checks)
    for index, check in sorted(enumerate(checks), key=lambda pair: pair[1].name != NUMERICS.name):
        if check.outcome is Outcome.FAILED and not check.target:
            checks[index] = replace(check, diagnosis=diagnose(check))
    calls = results[NUMERICS.name].calls
    wrong = (c for c in checks if c.name == NUMERICS.name and c.outcome is Outcome.FAILED)
    if calls and (own := next((check for check in wrong if not check.target), None)):
        if instances.config.ranks.mesh:
            search = functools.partial(with_other_amaxes, own.diagnosis, calls, instances.config)
            found = instances.config.ranks.on_the_first("a declaration", search)
        else:
            found = _with_declaration(own.diagnosis, calls, instances, deadline)
        checks[checks.index(own)] = replace(own, diagnosis=found)
    return replace(row, checks=tuple(checks))


def _with_declaration(
    found: Diagnosis | None, calls: Sequence[Judged], instances: Instances, deadline: float
) -> Diagnosis | None:
    try:
        fit = declared(calls, instances, deadline)
    except OutOfTimeError:
        return found
    except Exception as error:  # the verdict matters more than its explanation
        detail = f"the search for a declaration raised {describe(error)}"
        found = found or Diagnosis(detail=UNKNOWN)
        return replace(found, detail=f"{found.detail}; {detail}")
    if fit is None:
        return found
    found = replace(found or Diagnosis(), declaration=fit.call, costs=fit.costs, unmet=fit.unmet)
    first = next(call for call in calls if any(each.problem for each in call.verdicts.values()))
    # Those about NaN explain nothing of a finite result.
    departures = [each for each in fit.departures if each.cause != "nan"] or fit.departures
    # Many a flaw leaves the same zeros as a floor, and only the floor was tried on its own inputs.
    is_surer = not fit.unmet and all(each.is_a_floor for each in departures)
    if (found.cause != UNKNOWN and not is_surer) or first.draws[0].inputs.label in fit.unmet:
        return found
    cause, *others = dict.fromkeys(each.cause for each in departures)
    words = "; ".join(each.words for each in departures)
    operands = list(dict.fromkeys(role for each in departures for role in each.roles))
    detail = f"it has conventions of its own: {words}"
    return replace(found, cause=_SEVERAL if others else cause, operands=operands, detail=detail)


def _ignores_its_parameters(config: CellConfig, calls: Sequence[Judged]) -> bool:
    if not calls:
        return False
    results = calls[0].draws[0].results
    names = results.keys() & {f"grad_{name}" for name in config.inputs.sample.params}
    return bool(names) and all(results[name] is None for name in names)


def _of_values(refit: Refit, calls: Sequence[Judged], tensor: str) -> Diagnosis:
    try:
        wrong, right = witnesses(calls, tensor)
        if not wrong:
            return Diagnosis()  # there are no values to compare, and the failure says why
        legend, lines = error_map(wrong[0])
        try:
            found = refit(wrong, right) or shape_of_error(wrong, right)
        except OutOfTimeError as error:
            found = shape_of_error(wrong, right) or Diagnosis(detail=f"unknown: the search {error}")
    except Exception as error:  # the verdict matters more than its explanation
        return Diagnosis(detail=f"unknown: the search raised {describe(error)}")
    return replace(found or Diagnosis(detail=_NO_FIT), legend=legend, map=lines)
