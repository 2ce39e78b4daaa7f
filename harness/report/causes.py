"""Cells that have one cause, as every report groups them."""

import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from quantcheck.harness.history.changes import ACCEPTED_AS, Change, Verdict
from quantcheck.harness.history.model import Finding
from quantcheck.harness.results.records import UNKNOWN, Outcome, Row

_FAILURES = (Verdict.NEW_FAILURE, Verdict.BROKEN_EARLIER, Verdict.NEVER_PASSED)
_FIGURE = re.compile(r"(?<![\w.])-?\d[\d.,]*(e[-+]?\d+)?|\b(nan|inf)\b")


class Group(NamedTuple):
    """Findings with one verdict and one cause, since one day and one change of versions."""

    cause: str
    findings: Sequence[Finding]
    key: str  # for a link, which holds from night to night

    @property
    def change(self) -> Change:
        """The one that began first."""
        changes = [each.change for each in self.findings]
        dated = {each.first_bad.started: each for each in changes[::-1] if each.first_bad}
        return dated[min(dated)] if dated else changes[0]

    @property
    def machines(self) -> list[str]:
        return [*dict.fromkeys(each.track.name for each in self.findings if each.track)]


def cause_of(row: Row) -> str:
    """The diagnosis if there is one, and else the first symptom."""
    found = (check.diagnosis for check in row.checks if check.diagnosis)
    known = next((each.detail for each in found if each.cause != UNKNOWN and each.detail), "")
    return (known or row.reason or row.outcome).partition("\n")[0]


def rows_by_cause(rows: Iterable[Row]) -> list[tuple[str, list[Row]]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row.outcome is Outcome.XPASSED, _FIGURE.sub("", cause_of(row))].append(row)
    return [(cause_of(each[0]), each) for each in sorted(groups.values(), key=len, reverse=True)]


def by_cause(findings: Iterable[Finding]) -> list[Group]:
    groups: dict[object, tuple[str, list[Finding]]] = {}
    for finding in findings:
        change, track, timeline, _ = finding
        cause = change.detail.partition("\n")[0]
        if timeline and change.verdict in _FAILURES:
            cause = cause_of(timeline.row)
        elif change.ratio != 1:
            cause = ""  # each has figures of its own
        day = change.first_bad and change.first_bad.started.date()
        # A drift has no one day, so those of one machine are one group.
        when = track and track.name if change.is_gradual else (day, change.versions)
        alike = _FIGURE.sub("", cause) if change.verdict in _FAILURES else cause
        kind = ACCEPTED_AS.get(change.verdict, change.verdict)  # a new failure keeps its link
        key = kind, alike, when, None if timeline else track and track.name
        groups.setdefault(key, (cause, []))[1].append(finding)
    order = list(Verdict)
    found = [Group(*each, f"{zlib.crc32(ascii(key).encode()):08x}") for key, each in groups.items()]
    return sorted(found, key=lambda g: (order.index(g.change.verdict), -len(g.findings)))
