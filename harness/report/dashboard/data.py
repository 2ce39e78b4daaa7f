"""The scripts that carry the site's data. A page opened from a file can load nothing else.

`data.js` has one letter for each cell and machine. A cell's checks and history, and a machine's
benchmarks, are in files that load on demand, so the page opens as fast after any number of nights.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from quantcheck.harness.history.changes import Change
from quantcheck.harness.history.sources import Source, version_change
from quantcheck.harness.history.timelines import Timeline
from quantcheck.harness.history.tracks import Track
from quantcheck.harness.report.causes import Group
from quantcheck.harness.report.commands import rerun_command
from quantcheck.harness.report.dashboard.overview import QUESTIONS, Gaps, Overview, is_flaky
from quantcheck.harness.report.dashboard.trends import trends
from quantcheck.harness.report.public import Homes
from quantcheck.harness.report.states import NOT_PLANNED, STATES, letter, letter_of
from quantcheck.harness.results.codec import as_record
from quantcheck.harness.spec.axes import AXES

_CHUNK = 50
_METRICS = ("error", "graphs", "compile_seconds", "microseconds")


class Scripts:
    def __init__(
        self, overview: Overview, groups: Sequence[Group], gaps: Gaps, homes: Homes
    ) -> None:
        self._history, self._gaps, self._homes = overview.history, gaps, homes
        self._cells = [*dict.fromkeys(timeline.cell for _, timeline in overview.timelines)]
        self._runs = {source: index for index, source in enumerate(self._history.sources)}
        self._changes: Mapping[Timeline | None, tuple[Change, str]] = {
            finding.timeline: (finding.change, group.key)
            for group in groups
            for finding in group.findings
        }
        self._reasons = {"": 0}

    def __iter__(self) -> Iterator[tuple[str, str]]:
        """Each file's name and text."""
        tracks, no_gpu = self._history.tracks, set(self._gaps.never_on_a_gpu)
        data = {
            "axes": AXES,
            "states": dict(STATES),
            "questions": dict(QUESTIONS),
            "chunk": _CHUNK,
            "cells": self._cells,
            "machines": [*map(self._machine, tracks)],
            "reasons": self._homes.hidden([*self._reasons]),
            "noGpu": [index for index, cell in enumerate(self._cells) if cell in no_gpu],
            "runs": self._homes.hidden([*map(_run, self._runs)]),
        }
        yield "data.js", f"const DATA = {_json(data)};\n"
        for number, start in enumerate(range(0, len(self._cells), _CHUNK)):
            own = (
                [t.timelines.get(cell) for t in tracks]
                for cell in self._cells[start : start + _CHUNK]
            )
            yield _loaded(
                f"{number}", [[each and self._details(each) for each in row] for row in own]
            )
        for number, track in enumerate(tracks):
            yield _loaded(f"speed-{number}", self._speed(track))

    def _machine(self, track: Track) -> dict[str, Any]:
        now = [track.timelines.get(cell) for cell in self._cells]
        known = {index: each for index, each in enumerate(now) if each}
        changed = {i: self._changes[t] for i, t in known.items() if t in self._changes}
        reasons = (each.row.reason if each else "" for each in now)
        return {
            "name": track.name,
            "formerly": [f"{track.machine.generation}, torch {line}" for line in track.lines],
            "generation": track.machine.generation,
            "states": "".join(letter_of(each.row) if each else NOT_PLANNED for each in now),
            "reasons": [self._reasons.setdefault(reason, len(self._reasons)) for reason in reasons],
            "changed": {index: (change.verdict, key) for index, (change, key) in changed.items()},
            "flaky": [index for index, each in known.items() if is_flaky(each)],
            "old": {
                i: self._runs[t.last.source]
                for i, t in known.items()
                if self._history.is_old(track, t)
            },
            "timed": sum(bool(each.last.bench) for each in known.values()),
            "trends": {
                title: [[self._runs[source], _rounded(value)] for source, value in points.items()]
                for title, points in trends(track).items()
            },
            "upgrades": self._upgrades(track),
        }

    def _upgrades(self, track: Track) -> list[tuple[int, str]]:
        """Each change of versions, at the first run that has it. A new commit or seed is none."""
        last: dict[object, Source] = {}
        found: dict[tuple[object, str], int] = {}
        for source in track.sources:
            before = last.get(source.snapshot.selection, source)
            last[source.snapshot.selection] = source
            moved = version_change(before, source).split(", ")
            if words := ", ".join(w for w in moved if not w.startswith(("commit ", "seed "))):
                found.setdefault((source.night.began.date(), words), self._runs[source])
        return [(run, words) for (_, words), run in found.items()]

    def _details(self, timeline: Timeline) -> dict[str, Any]:
        results, manifest = timeline.results, timeline.last.source.manifest
        details: dict[str, Any] = {
            "runs": [self._runs[each.source] for each in results],
            "states": "".join(letter(s.outcome, s.evidence, s.emulated) for _, s, *_ in results),
            "row": self._homes.hidden(as_record(timeline.row)),
            "rerun": rerun_command(timeline.row, manifest, quote=self._homes.quoted),
        }
        for name in _METRICS:
            if any(values := [getattr(each, name) for each in results]):
                details[name] = [*map(_rounded, values)]
        if timeline in self._changes:
            change = self._changes[timeline][0]
            details["change"] = self._homes.hidden([change.verdict, change.detail, change.since])
            details["isRegression"] = change.verdict.is_regression
        return details

    def _speed(self, track: Track) -> dict[str, list[tuple[int, float | None, float | None]]]:
        """For each benchmark, the run, the latency and the throughput of each of its times."""
        return {
            cell: [
                (
                    self._runs[each.source],
                    _rounded(each.bench.median_us),
                    _rounded(each.bench.tflops),
                )
                for each in timeline.results
                if each.bench
            ]
            for cell, timeline in track.timelines.items()
            if timeline.last.bench
        }


def _run(source: Source) -> dict[str, Any]:
    versions = ", ".join(f"{name} {version}" for name, version in source.versions.items())
    card = source.manifest.environment.device_name
    return {
        "time": source.started.timestamp(),
        "date": str(source),
        "card": card,
        "versions": versions,
    }


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.4g}") if value is not None and math.isfinite(value) else None


def _loaded(name: str, value: object) -> tuple[str, str]:
    return f"cells/{name}.js", f"loaded({_json(name)}, {_json(value)});\n"


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
