"""What the site says across cells: each machine's health, the waivers, and the gaps."""

import datetime
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import NamedTuple

from quantcheck.harness.history.changes import Verdict
from quantcheck.harness.history.model import Finding, History
from quantcheck.harness.history.timelines import Timeline
from quantcheck.harness.history.tracks import Track
from quantcheck.harness.report.causes import Group
from quantcheck.harness.report.states import by_op_and_recipe
from quantcheck.harness.results.records import NATIVE, Evidence, Outcome, Row
from quantcheck.harness.spec.generations import GENERATIONS

FLAKY_WINDOW = 10
# The first screen's questions, and the regressions that answer each.
QUESTIONS = MappingProxyType(
    {
        "broken": (Verdict.NEW_FAILURE, Verdict.BROKEN_EARLIER),
        "slower": (Verdict.SLOWER,),
        "silent": (Verdict.SILENT,),
        "unchecked": (Verdict.LOST, Verdict.NEW_SKIP, Verdict.WEAKER),
    }
)


class Answer(NamedTuple):
    findings: int
    since: datetime.datetime | None


class Waiver(NamedTuple):
    outcome: Outcome
    reason: str
    cells: Counter[str]  # by generation
    nights: int  # for which its oldest cell has had it
    from_the_start: bool  # so it may be older


class Gaps(NamedTuple):
    never_reported: Sequence[str]  # generations
    never_on_a_gpu: Sequence[str]  # cells that ran elsewhere
    only_emulated: Sequence[str]  # recipes whose GEMMs no GPU has run


class Overview:
    def __init__(self, history: History) -> None:
        self.history = history
        self.timelines = [(track, t) for track in history.tracks for t in track.timelines.values()]
        self.generations = [*dict.fromkeys(track.machine.generation for track in history.tracks)]
        self.boxes = by_op_and_recipe(
            (track.machine.generation, t.row) for track, t in self.timelines
        )
        # By generation, op and recipe.
        self.fresh = {
            _box(track, t.row) for track, t in self.timelines if not history.is_old(track, t)
        }
        self.regressed = {
            _box(track, timeline.row): change.verdict
            for change, track, timeline, _ in reversed(history.regressions)
            if track and timeline
        }

    def answer(self, question: str, track: Track) -> Answer:
        found = [
            each
            for each in self.history.findings
            if each.change.verdict in QUESTIONS[question] and each.track is track
        ]
        return Answer(len(found), min(filter(None, map(since, found)), default=None))

    def age(self, track: Track) -> int | None:
        """In days behind the newest run, if none of its results is fresh."""
        if not all(self.history.is_old(track, each) for each in track.timelines.values()):
            return None
        return round((self.history.newest.started - track.newest.started) / datetime.timedelta(1))

    def waivers(self) -> list[Waiver]:
        found = defaultdict(list)
        for track, timeline in self.timelines:
            state = timeline.last.state
            if state.outcome in (Outcome.SKIPPED, Outcome.XFAILED):
                reported = timeline.reported
                alike = itertools.takewhile(lambda r: r.state[:2] == state[:2], reversed(reported))  # noqa: B023
                *_, first = alike
                nights = (timeline.last.source.started - first.source.started) / datetime.timedelta(
                    1
                )
                found[state[:2]].append((round(nights) + 1, first is reported[0], track))
        waivers = [
            Waiver(*key, Counter(t.machine.generation for *_, t in ages), *max(a[:2] for a in ages))
            for key, ages in found.items()
        ]
        return sorted(waivers, key=lambda w: (w.outcome is Outcome.SKIPPED, -w.cells.total()))

    def gaps(self) -> Gaps:
        ran, on_a_gpu, emulated, native = (dict[str, None]() for _ in range(4))
        for _, timeline in self.timelines:
            for state in {result.state for result in timeline.results}:
                if state.outcome in (Outcome.SKIPPED, Outcome.MISSING):
                    continue
                ran[timeline.cell] = None
                if state.evidence is Evidence.GPU:
                    on_a_gpu[timeline.cell] = None
                if state.emulated:
                    emulated[timeline.row.cell.recipe] = None
            if timeline.row.evidence is Evidence.GPU and timeline.row.path == NATIVE:
                native[timeline.row.cell.recipe] = None
        seen = {source.part.machine.generation for source in self.history.sources}
        return Gaps(
            [name for name, known in GENERATIONS.items() if known.is_gpu and name not in seen],
            [cell for cell in ran if cell not in on_a_gpu],
            [recipe for recipe in emulated if recipe not in native],
        )


def since(finding: Finding) -> datetime.datetime | None:
    source = finding.change.first_bad or finding.change.last_good
    return source.started if source else None


def is_flaky(timeline: Timeline) -> bool:
    """Lately it went between passing and failing twice for no new version, or thrice."""
    recent = timeline.results[-FLAKY_WINDOW:]
    ran = [r for r in recent if r.state.outcome not in (Outcome.SKIPPED, Outcome.MISSING)]
    flips = [
        first.source.versions == second.source.versions
        for first, second in itertools.pairwise(ran)
        if first.state.is_failure != second.state.is_failure
    ]
    return sum(flips) > 1 or len(flips) > 2


def flaky_cells(track: Track) -> int:
    return sum(map(is_flaky, track.timelines.values()))


def spread(group: Group) -> str:
    """Of the changes in time."""
    low, *_, high = sorted(2 * [each.change.ratio - 1 for each in group.findings])
    return " to ".join(dict.fromkeys(f"{each:+.0%}" for each in (low, high))) + " in time"


def shared_axes(findings: Sequence[Finding]) -> Iterator[str]:
    """What the cells have in common, or the few values that they have of an axis."""
    cells = [each.timeline.row.cell for each in findings if each.timeline]
    for values in list(zip(*cells, strict=True))[:4]:
        if len(distinct := [*dict.fromkeys(values)]) <= 3:
            yield ", ".join(distinct)


def _box(track: Track, row: Row) -> tuple[str, str, str]:
    return track.machine.generation, row.cell.op, row.cell.recipe
