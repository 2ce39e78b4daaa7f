"""What a run's rows say of each mutant."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from quantcheck.harness.results.records import UNKNOWN, CheckRecord, Evidence, Outcome, Row
from quantcheck.harness.spec.axes import MODES, Cell
from quantcheck.suites.mutants.mutant import Mutant

CAUGHT, SURVIVED, SKIPPED = "caught", "survived", "skipped"
TRUE, WRONG = "true", "wrong"
NUMERICAL = ("numerics", "state")
_ACCIDENTS = "expected a result|expected the check to finish"


@dataclass(frozen=True)
class Score:
    name: str
    cell: str
    check: str
    report: str
    outcome: str
    why_not: str
    numerical: bool
    diagnosis: str  # true, wrong or unknown
    undecided: bool  # the cause is true, but it names two places for it
    said: list[str]
    layer: str | None  # true or wrong, where a search had several to choose from


def score(mutant: Mutant, rows: Mapping[Cell, Row]) -> Score:
    row, twin = rows[mutant.cell], rows[mutant.twin]
    failed = [check for check in row.checks if check.outcome is Outcome.FAILED]
    why_not = _why_not(mutant, row, twin, failed)
    outcome = SURVIVED if why_not else CAUGHT
    if row.outcome is Outcome.SKIPPED:
        outcome = SKIPPED
    elif mutant.check == "build" and row.evidence is Evidence.GPU:
        outcome, why_not = SKIPPED, "on a GPU its fault is an error, before any build"
    found = [check.diagnosis for check in failed if check.diagnosis]
    named = [each for each in found if each.cause != UNKNOWN]
    right = [
        each.cause == mutant.cause and all(re.fullmatch(mutant.operands, o) for o in each.operands)
        for each in named
    ]
    layers = {each.layer for each in found} - {None}
    layer = mutant.layer or ("eager" if mutant.check in NUMERICAL else None)
    searched = MODES[mutant.mode].compiled and mutant.check != "capture"
    return Score(
        name=mutant.name,
        cell=mutant.cell.id,
        check=mutant.check,
        report=mutant.report,
        outcome=outcome,
        why_not=why_not,
        numerical=mutant.check in NUMERICAL and not _raises(mutant),
        diagnosis=UNKNOWN if not named else TRUE if all(right) else WRONG,
        undecided=bool(mutant.operands and named and not any(e.operands for e in named)),
        said=list(dict.fromkeys(each.detail for each in found if each.detail)),
        layer=(TRUE if layers == {layer} else WRONG) if layer and searched else None,
    )


def _raises(mutant: Mutant) -> bool:
    """Its fault is an exception, so it has no values for a diagnosis or a gate."""
    return bool(re.search(_ACCIDENTS, mutant.shows))


def _why_not(mutant: Mutant, row: Row, twin: Row, failed: list[CheckRecord]) -> str:
    """A crash is no catch, nor is a failure that the correct form has too."""
    if row.outcome is not Outcome.FAILED:
        return f"the cell {row.outcome}" + f": {row.reason}" * bool(row.reason)
    if twin.outcome is not Outcome.PASSED:
        return f"{twin.cell.subject} {twin.outcome} there too: {twin.reason}"
    for check in failed:
        titles = check.title, replace(check, target=None).title
        words = "\n".join([*titles, *(check.symptoms or ()), check.detail])
        meant = check.name == mutant.check and re.search(mutant.shows, words)
        if meant and (_raises(mutant) or not re.search(_ACCIDENTS, check.detail)):
            return ""
    return f"it failed only for another reason: {row.reason}"
