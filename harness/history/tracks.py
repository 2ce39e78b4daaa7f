"""A track: the timelines of one machine through its upgrades, and the jobs that feed them."""

import datetime
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from quantcheck.harness.history.sources import ALMOST_A_DAY, Source, nights_of
from quantcheck.harness.history.timelines import State, Timeline, result_of
from quantcheck.harness.results.records import AUDIT, Outcome, Row
from quantcheck.harness.results.store import load_rows, missing
from quantcheck.harness.spec.axes import Cell


@dataclass(eq=False)
class Job:
    """The runs of one selection on one track."""

    sources: list[Source] = field(default_factory=list)
    cells: set[str] = field(default_factory=set)
    opening: Source | None = None  # of its last run, which later shards may add to
    absent_shards: list[str] = field(default_factory=list)  # of its last run
    knows_what_it_lost: bool = False  # an earlier run tells which cells those shards had

    @property
    def last(self) -> Source:
        return self.sources[-1]

    @property
    def nights(self) -> list[datetime.datetime]:
        return nights_of(self.sources)

    def is_continued_by(self, source: Source) -> bool:
        """By a shard that is run again, which leaves those alone that have reported."""
        if (opening := self.opening) is None or not source.snapshot.absent_shards:
            return False
        return (
            opening.night.is_apart == source.night.is_apart
            and source.manifest.request.batch in (None, opening.manifest.request.batch)
            and source.started - opening.night.began < ALMOST_A_DAY
            and (source.part.shard in self.absent_shards or source.versions == opening.versions)
        )


class Track:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources, self.machine = sources, sources[0].part.machine
        self.lines = tuple(dict.fromkeys(source.part.line.torch for source in sources))
        self.name = ""  # which tells it from the history's others
        self.parent: Track | None = None  # whose past it shares
        self.timelines: dict[str, Timeline] = {}
        self.jobs: dict[object, Job] = {}
        self.retired: set[Job] = set()
        self._states: dict[object, State] = {}

    @property
    def newest(self) -> Source:
        return self.sources[-1]

    def job_of(self, source: Source) -> Job:
        if (job := self.jobs.get(source.snapshot.selection)) is None:
            job = self.jobs[source.snapshot.selection] = Job()
        return job

    def facts(self, source: Source) -> dict[str, tuple[str, ...]]:
        """By the keys with which a ruling names a machine."""
        generation, card, targets, seed, _ = source.part.machine
        facts = {"generation": generation, "card": card, "torch": source.part.line.torch}
        facts |= {"seed": str(seed), "kind": source.manifest.kind}
        return {key: (value,) for key, value in facts.items()} | {"target": targets}

    def feed(self, sources: Sequence[Source], notices: list[str]) -> None:
        """With the shards of one run, or those of them that were on this card."""
        first = sources[0]
        snapshot, job = first.snapshot, self.job_of(first)
        for source in sources:
            for cell, row in load_rows(source.part.folder, source.manifest, notices).items():
                self._add(cell, row, source)
        if any(source.versions != first.versions for source in sources):
            notices.append(f"{self.name}: the shards of {first} had different versions")

        planned = {cell for part in snapshot.parts for cell in part.manifest.cells}
        # A cell that a budget did not reach keeps its last result.
        planned |= {cell for part in snapshot.parts for cell in part.manifest.unreached_cells}
        undeclared = {cell for part in snapshot.parts for cell in part.manifest.undeclared_cells}
        self._lose(undeclared, first, "its subject no longer declares it")
        job.cells -= undeclared
        why_gone = _reasons(planned if first.manifest.kind == AUDIT else ())
        if job.is_continued_by(first):
            job.absent_shards = [s for s in job.absent_shards if s in snapshot.absent_shards]
        else:
            job.opening, job.absent_shards = first, snapshot.absent_shards
            job.knows_what_it_lost = bool(job.cells - planned)
            if job.absent_shards:
                why = f"shard {', '.join(job.absent_shards)} never reported"
                self._lose(job.cells - planned, first, why, is_planned=True)
            else:
                for cell in sorted(job.cells - planned):
                    self._lose([cell], first, why_gone(cell))
                job.cells &= planned
        job.cells.update(*(source.manifest.cells for source in sources))
        job.sources += sources

    def inherit(self, parent: "Track", first: Source) -> None:
        """Each cell's first result is held against the earlier nights of another track."""
        self.parent = parent
        if first.night.is_apart and (job := parent.jobs.get(first.snapshot.selection)):
            ran = (parent.timelines.get(cell) for cell in job.cells)
            for timeline in filter(_ever_ran, filter(None, ran)):
                self.job_of(first).cells.add(timeline.cell)
                self._timeline(timeline.cell, timeline.row, first)

    def _add(self, cell: str, row: Row, source: Source) -> Timeline:
        timeline = self.timelines.get(cell) or self._timeline(cell, row, source)
        timeline.results.append(result_of(row, source, self._states))
        timeline.row, timeline.is_planned = row, True
        return timeline

    def _timeline(self, cell: str, row: Row, source: Source) -> Timeline:
        self.timelines[cell] = timeline = Timeline(cell, [], row)
        if self.parent and (past := self.parent.timelines.get(cell)):
            timeline.results += (
                r for r in past.results if not r.source.night.is_like(source.night)
            )
        return timeline

    def _lose(
        self, cells: Iterable[str], source: Source, why: str, *, is_planned: bool = False
    ) -> None:
        for timeline in filter(None, map(self.timelines.get, sorted(cells))):
            if not _ever_ran(timeline):
                if not is_planned:
                    del self.timelines[timeline.cell]
            elif timeline.is_planned:
                row = replace(missing(timeline.row.cell), reason=why)
                self._add(timeline.cell, row, source).is_planned = is_planned


def _reasons(audited: Iterable[str]) -> Callable[[str], str]:
    """Why a cell is gone. An audit's id names the recipe that its layer was found to compute."""
    recipes = {cell._replace(recipe=""): cell.recipe for cell in map(Cell.from_id, audited)}

    def reason(cell: str) -> str:
        recipe = recipes.get(Cell.from_id(cell)._replace(recipe=""))
        return f"its layer's recipe is now {recipe}" if recipe else "it is no longer planned"

    return reason


def _ever_ran(timeline: Timeline) -> bool:
    return any(each.state.outcome is not Outcome.SKIPPED for each in timeline.results)
