"""What a run's rows say of each mutant."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from harness.results.records import UNKNOWN, CheckRecord, Outcome, Row
from harness.spec.axes import Cell
from suites.mutants.mutant import Mutant

CAUGHT, SURVIVED, SKIPPED = "caught", "survived", "skipped"
TRUE, WRONG = "true", "wrong"
_NUMERICAL = ("numerics", "state")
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
    said: list[str]
    layer: str | None  # true or wrong, where the mutant has one


def score(mutant: Mutant, rows: Mapping[Cell, Row]) -> Score:
    row, twin = rows[mutant.cell], rows[mutant.twin]
    failed = [check for check in row.checks if check.outcome is Outcome.FAILED]
    why_not = _why_not(mutant, row, twin, failed)
    outcome = SKIPPED if row.outcome is Outcome.SKIPPED else SURVIVED if why_not else CAUGHT
    found = [check.diagnosis for check in failed if check.diagnosis]
    named = [each for each in found if each.cause != UNKNOWN]
    right = [
        each.cause == mutant.cause and all(re.fullmatch(mutant.operands, o) for o in each.operands)
        for each in named
    ]
    layers = {each.layer for each in found} - {None}
    layer = mutant.layer or ("eager" if mutant.check in _NUMERICAL else None)
    return Score(
        name=mutant.name,
        cell=mutant.cell.id,
        check=mutant.check,
        report=mutant.report,
        outcome=outcome,
        why_not=why_not,
        numerical=mutant.check in _NUMERICAL,
        diagnosis=UNKNOWN if not named else TRUE if all(right) else WRONG,
        said=list(dict.fromkeys(each.detail for each in found if each.detail)),
        layer=layer and (TRUE if layers == {layer} else WRONG),
    )


def _why_not(mutant: Mutant, row: Row, twin: Row, failed: list[CheckRecord]) -> str:
    """A crash is no catch, nor is a failure that the correct form has too."""
    if row.outcome is not Outcome.FAILED:
        return f"the cell {row.outcome}" + f": {row.reason}" * bool(row.reason)
    if twin.outcome is not Outcome.PASSED:
        return f"{twin.cell.subject} {twin.outcome} there too: {twin.reason}"
    for check in failed:
        words = "\n".join([check.title, *(check.symptoms or ()), check.detail])
        meant = check.name == mutant.check and re.search(mutant.shows, words)
        if meant and not re.search(_ACCIDENTS, check.detail):
            return ""
    return f"it failed only for another reason: {row.reason}"
