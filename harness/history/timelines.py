"""One cell's results on one track, of which a long history keeps little."""

from dataclasses import dataclass
from typing import NamedTuple

from quantcheck.harness.history.sources import Source
from quantcheck.harness.results.records import EMULATED, Evidence, Measurement, Outcome, Row

_BY_STRENGTH = (None, Evidence.OFFLINE, Evidence.CPU, Evidence.GPU)
Check = tuple[str, str | None]  # its name and its target


class State(NamedTuple):
    """What a verdict depends on. Most results share one of a few."""

    outcome: Outcome
    reason: str
    evidence: Evidence | None
    emulated: bool
    ran: frozenset[Check]
    skipped: tuple[tuple[Check, str], ...]  # the checks that did not run at all, and why

    @property
    def is_failure(self) -> bool:
        return not self.outcome.expected and self.outcome is not Outcome.MISSING

    @property
    def grounds(self) -> str:
        return f"{self.evidence}, emulated" if self.emulated else str(self.evidence)

    @property
    def strength(self) -> tuple[int, bool]:
        return _BY_STRENGTH.index(self.evidence), not self.emulated


class Result(NamedTuple):
    source: Source
    state: State
    error: float | None  # the largest share of its limit that a tensor uses
    graphs: float | None
    compile_seconds: float | None
    microseconds: float | None
    bench: Measurement | None


@dataclass(eq=False, slots=True)
class Timeline:
    cell: str
    results: list[Result]  # oldest first
    row: Row  # of the last one
    is_planned: bool = True

    @property
    def last(self) -> Result:
        return self.results[-1]

    @property
    def reported(self) -> list[Result]:
        """A run that lost the cell says nothing about it."""
        return [each for each in self.results if each.state.outcome is not Outcome.MISSING]


def result_of(row: Row, source: Source, states: dict[object, State]) -> Result:
    """`states` holds those that were seen, so that equal ones are one object."""
    error = graphs = None
    checks, skip = [], Outcome.SKIPPED
    for check in row.checks:
        name, value, limit = check.name, check.value, check.limit
        checks.append((name, check.target, check.detail if check.outcome is skip else None))
        if name == "numerics" and value is not None and limit and not check.target:
            error = max(error or 0.0, value / limit)
        elif name == "recompiles" and not check.tensor:
            graphs = value
    verdict = row.outcome, row.reason, row.evidence, row.path == EMULATED
    key = *verdict, *checks
    if (state := states.get(key)) is None:
        ran = frozenset(check[:2] for check in checks if check[2] is None)
        skipped = {check[:2]: check[2] or "" for check in checks if check[:2] not in ran}
        state = states[key] = State(*verdict, ran, tuple(skipped.items()))
    microseconds = row.timing.forward_us + (row.timing.backward_us or 0) if row.timing else None
    microseconds = row.bench.median_us if row.bench else microseconds
    return Result(source, state, error, graphs, row.compile_seconds, microseconds, row.bench)
