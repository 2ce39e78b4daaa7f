"""A history, from which `compare`, the exports and the site take all that they say."""

import contextlib
import datetime
import gc
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from quantcheck.harness.history.changes import (
    ACCEPTED_AS,
    Change,
    Rules,
    Verdict,
    comparable,
    measured,
)
from quantcheck.harness.history.lines import is_no_newer, numbers, tracks_of
from quantcheck.harness.history.schedules import overdue
from quantcheck.harness.history.sources import sources_of
from quantcheck.harness.history.speed import noise_of_cells
from quantcheck.harness.history.timelines import Timeline
from quantcheck.harness.history.tracks import Job, Track
from quantcheck.harness.results.expectations import load_rulings
from quantcheck.harness.results.records import ACCEPT, RETIRE, Outcome, Ruling
from quantcheck.harness.results.snapshots import ONE_NIGHT, Snapshot, Unreadable, find_snapshots
from quantcheck.harness.spec.generations import GENERATIONS

STALE = datetime.timedelta(hours=30)  # a newest run that is older gets a notice
_REGRESSIONS = tuple(dict.fromkeys(ACCEPTED_AS.values()))
_URGENCY = tuple(Verdict)


class Finding(NamedTuple):
    """A change in a cell or, without a timeline, in a job. An unreadable run has no track."""

    change: Change
    track: Track | None
    timeline: Timeline | None = None
    job: Job | None = None

    @property
    def whose(self) -> Job | None:
        """The job itself, or the one that last had the cell."""
        if self.track and self.timeline:
            return self.track.job_of(self.timeline.last.source)
        return self.job


class History:
    def __init__(
        self,
        snapshots: Sequence[Snapshot],
        *,
        then: Sequence[Snapshot] = (),
        unreadable: Sequence[Unreadable] = (),
        rulings: Sequence[Ruling] = (),
        window: int | None = None,
    ) -> None:
        """The runs in `then` come last whatever their dates, as a pull request's do."""
        self.notices = [each.why for each in unreadable]
        self.sources = sources_of(snapshots) + sources_of(then, is_apart=True)
        self.newest = max(self.sources, key=lambda source: source.started)
        self.tracks = sorted(map(Track, tracks_of(self.sources)), key=_order)
        _name(self.tracks)
        with uncollected():
            self._feed()
        self.overdue = overdue(self.tracks)
        holders = {t.last.source for track in self.tracks for t in track.timelines.values()}
        carried = (ruling for source in holders for ruling in source.manifest.rulings)
        self._rulings = list({repr(each): each for each in (*rulings, *carried)}.values())
        self.notices += self._unmatched(rulings)
        self._retire()
        findings = [*self._of_cells(window), *self._of_jobs(), *self._lost_runs(unreadable)]
        self.findings = sorted(findings, key=lambda each: _URGENCY.index(each.change.verdict))

    @classmethod
    def of(cls, paths: Iterable[str | os.PathLike[str]], expect: Iterable[Path] = ()) -> "History":
        rulings, unreadable = read_rulings(expect), list[Unreadable]()
        return cls(find_snapshots(paths, unreadable), unreadable=unreadable, rulings=rulings)

    @property
    def regressions(self) -> list[Finding]:
        return [each for each in self.findings if each.change.verdict.is_regression]

    @property
    def absent_shards(self) -> list[str]:
        return [
            f"{track.name}: shard {shard} never reported"
            for track in self.tracks
            for job in track.jobs.values()
            for shard in job.absent_shards * (job not in self.overdue and job not in track.retired)
        ]

    def is_old(self, track: Track, timeline: Timeline) -> bool:
        return track.job_of(timeline.last.source) in self.overdue

    def _feed(self) -> None:
        track_of = {source: track for track in self.tracks for source in track.sources}
        for _, shards in itertools.groupby(self.sources, lambda source: source.snapshot):
            by_track = defaultdict(list)
            for source in shards:
                by_track[track_of[source]].append(source)
            for track, sources in by_track.items():
                if not track.jobs and (parent := self._parent_of(track)):
                    track.inherit(parent, sources[0])
                track.feed(sources, self.notices)

    def _parent_of(self, track: Track) -> Track | None:
        """The line or the seed before it. A run that is compared takes the nearest there is."""
        first, machine = track.sources[0], track.machine

        def nearness(other: Track) -> tuple[object, ...]:
            alike = (a == b for a, b in zip(other.machine, machine, strict=True))
            return *alike, numbers(other.lines[0]), other.newest.started

        def is_before(other: Track) -> bool:
            if first.night.is_apart:
                same_kind = any(s.manifest.kind == first.manifest.kind for s in other.sources)
                return same_kind and not other.sources[0].night.is_apart
            lines = (each.part.line for each in other.sources if each.started < first.started)
            is_older = all(is_no_newer(line, first.part.line) for line in lines)
            return other.machine._replace(seed=machine.seed) == machine and is_older

        earlier = [other for other in self.tracks if other.jobs and is_before(other)]
        if len({other.machine.generation for other in earlier}) > 1:
            earlier = [each for each in earlier if each.machine.generation == machine.generation]
        return max(earlier, key=nearness, default=None)

    def _unmatched(self, rulings: Sequence[Ruling]) -> Iterator[str]:
        cells = ((track, each) for track in self.tracks for each in track.timelines.values())
        known = [_facts(*cell) for cell in cells] if rulings else []
        for ruling in (each for each in rulings if not any(map(each.names, known))):
            yield f"no result matches the {ruling.kind} whose reason is: {ruling.reason}"

    def _retire(self) -> None:
        """Only what has stopped, so that no ruling hides a machine that reports."""
        for track in self.tracks:
            ended = {
                job
                for job in self.overdue.intersection(track.jobs.values())
                for ruling in self._rulings
                if ruling.kind == RETIRE
                and ruling.reaches(job.last.started)
                and ruling.names(track.facts(job.last))
            }
            for cell, timeline in list(track.timelines.items()) if ended else ():
                if track.job_of(timeline.last.source) in ended:
                    del track.timelines[cell]
            self.overdue -= ended
            track.retired = ended
        self.tracks = [t for t in self.tracks if len(t.retired) < len(t.jobs)]

    def _of_cells(self, window: int | None) -> Iterator[Finding]:
        for track in self.tracks:
            timed = (
                timeline.results for timeline in track.timelines.values() if timeline.last.bench
            )
            noise = noise_of_cells(measured(comparable(results)) for results in timed)
            rules = Rules(self.sources[0], window, noise, {})
            foreign = track.parent and track.parent.machine.generation
            for timeline in list(track.timelines.values()):
                change = rules.change_in(timeline)
                if change and (accepted := self._acceptances(track, timeline)):
                    change = _after_acceptance(change, replace(rules, accepted=accepted), timeline)
                if change is None:
                    continue
                if foreign and foreign != track.machine.generation:
                    words = f"{change.verdict}, but the base ran on {foreign}"
                    change = Change(Verdict.ENVIRONMENT, words)
                if change.verdict is Verdict.ACCEPTED and not timeline.is_planned:
                    del track.timelines[timeline.cell]
                else:
                    yield Finding(change, track, timeline)

    def _acceptances(self, track: Track, timeline: Timeline) -> dict[str, list[Ruling]]:
        accepted, facts = defaultdict(list), _facts(track, timeline)
        for ruling in self._rulings:
            if ruling.kind == ACCEPT and ruling.names(facts):
                for regression in ruling.keys.get("regression", facts["regression"]):
                    accepted[regression].append(ruling)
        return accepted

    def _of_jobs(self) -> Iterator[Finding]:
        for track in self.tracks:
            held = defaultdict[Job, int](int)
            for timeline in track.timelines.values():
                job, outcome = track.job_of(timeline.last.source), timeline.last.state.outcome
                held[job] += outcome is not Outcome.SKIPPED and timeline.is_planned
            for job in (job for job in track.jobs.values() if job not in track.retired):
                last = job.last
                # A job that ran once is taken for a run by hand, unless no night came before it.
                is_regular = len(job.nights) > 1 or last.night.is_like(self.sources[0].night)
                if job in self.overdue and held[job] and is_regular:
                    size = f"{len(job.cells):,} cell{'s' * (len(job.cells) != 1)}"
                    words = f"its {last.manifest.kind} run of {size} has not come again"
                    yield Finding(Change(Verdict.SILENT, words, last), track, job=job)
                elif not job.knows_what_it_lost and (job not in self.overdue or held[job]):
                    for shard in job.absent_shards:
                        change = Change(Verdict.LOST, f"shard {shard} never reported", None, last)
                        yield Finding(change, track, job=job)

    def _lost_runs(self, unreadable: Sequence[Unreadable]) -> Iterator[Finding]:
        """One that cannot be read has no date, so its folder must say if it is of the newest."""
        newest = self.sources[-1] if self.sources[-1].night.is_apart else self.newest
        tonight, older = list[list[int]](), list[list[int]]()
        for source in self.sources if unreadable else ():
            is_tonight = source.night.is_like(newest.night)
            (tonight if is_tonight else older).append(numbers(str(source.part.folder.resolve())))
        for folder, why in unreadable:
            path = folder.resolve()
            if older and max(older) < min(tonight):  # the names hold dates or counts
                is_recent = numbers(str(path)) >= min(tonight)
            else:
                age = newest.part.folder.stat().st_mtime - path.stat().st_mtime
                is_recent = age < ONE_NIGHT.total_seconds()
            nights = {s.night for s in self.sources if s.night.folder in path.parents}
            if any(map(newest.night.is_like, nights)) if nights else is_recent:
                yield Finding(Change(Verdict.LOST, why), None)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """The collector would walk millions of results again and again, and none is garbage."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def read_rulings(paths: Iterable[Path]) -> list[Ruling]:
    return [ruling for path in paths for ruling in load_rulings(path)]


def _facts(track: Track, timeline: Timeline) -> dict[str, tuple[str, ...]]:
    axes = {axis: (value,) for axis, value in timeline.row.cell._asdict().items()}
    # An acceptance outlasts an upgrade.
    others = {"torch": track.lines, "regression": _REGRESSIONS}
    return track.facts(timeline.last.source) | axes | others


def _after_acceptance(change: Change, rules: Rules, timeline: Timeline) -> Change | None:
    left = rules.change_in(timeline)
    was_open = change.verdict.is_regression or change.verdict is Verdict.NEVER_PASSED
    if not was_open or (left and left.verdict not in (Verdict.FIXED, Verdict.FASTER)):
        return left
    rulings = rules.accepted.get(ACCEPTED_AS.get(change.verdict, "failure")) or [
        ruling for each in rules.accepted.values() for ruling in each
    ]
    reason = max(rulings, key=lambda ruling: ruling.date).reason
    return Change(
        Verdict.ACCEPTED, f"{change.verdict}: {reason}", change.last_good, change.first_bad
    )


def _name(tracks: Sequence[Track]) -> None:
    """By generation and torch, and then by whatever else tells two apart."""
    libraries = sorted({name for track in tracks for name, _ in track.newest.part.line.libraries})

    def words(track: Track) -> list[str]:
        generation, card, targets, seed, ranks = track.newest.part.machine
        line = track.newest.part.line
        built, shapes = " ".join(targets) or "none", " ".join(line.own_shapes)
        name = f"{generation}, torch {line.torch}"
        others = f"target {built}", f"seed {seed}", f"{ranks} ranks", shapes and f"shape {shapes}"
        return [name, card, *others]

    def releases(track: Track) -> list[str]:
        last = dict(each for source in track.sources for each in source.part.line.libraries)
        return [f"{name} {last[name]}" if name in last else "" for name in libraries]

    def apart(own: list[str], rivals: Iterable[list[str]]) -> list[str]:
        return [word for word, *others in zip(own, *rivals, strict=True) if len({*others}) > 1]

    named = {track: words(track) for track in tracks}
    for track, own in named.items():
        told = apart(own, (each for each in named.values() if each[0] == own[0]))
        told += apart(releases(track), (releases(t) for t in tracks if named[t] == own))
        track.name = ", ".join(filter(None, [own[0], *told]))


def _order(track: Track) -> tuple[object, ...]:
    """GPUs first, oldest first."""
    generation = track.machine.generation
    names = [*(name for name, known in GENERATIONS.items() if known.is_gpu), generation]
    return names.index(generation), track.machine, numbers(track.newest.part.line.torch)
