"""Error, graph counts, compile time and speed of a whole track, from run to run."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

from quantcheck.harness.history.sources import Source
from quantcheck.harness.history.timelines import Result
from quantcheck.harness.history.tracks import Track
from quantcheck.harness.results.records import BENCH, Outcome

Points = dict[Source, float]


def trends(track: Track) -> dict[str, Points]:
    """By title. Only the widest job has the first three, so that a narrow run makes no dent."""
    widest = max(
        track.jobs.values(), key=lambda job: (job.last.manifest.kind != BENCH, len(job.cells))
    )
    passed: dict[Source, list[Result]] = {source: [] for source in widest.sources}
    firsts = {source.snapshot: source for source in reversed(widest.sources)}
    for timeline in track.timelines.values():
        for result in timeline.results:
            if result.state.outcome is Outcome.PASSED and result.source in passed:
                passed[firsts[result.source.snapshot]].append(result)

    def each_run(name: str, summarise: Callable[[Sequence[float]], float]) -> Points:
        figures = {s: [getattr(r, name) for r in results] for s, results in passed.items()}
        known = {
            s: [value for value in values if value is not None] for s, values in figures.items()
        }
        return {source: summarise(values) for source, values in known.items() if values}

    return {
        "Time of a call (% of the first)": relative_time(track),
        "Worst passing error (% of its limit)": each_run("error", lambda values: 100 * max(values)),
        "Graphs for each compiled cell": each_run("graphs", statistics.fmean),
        "Median time to compile (s)": each_run("compile_seconds", statistics.median),
    }


def relative_time(track: Track) -> Points:
    """The geometric mean of each cell's latest time over its first, so a rerun moves only its own.

    It is of the benchmarks, or of the matrix's noisy times where there is none.
    """
    timelines = track.timelines.values()
    benchmarks = [timeline for timeline in timelines if any(r.bench for r in timeline.results[-3:])]
    changes, joined = defaultdict[Source, float](float), defaultdict[Source, int](int)
    for timeline in benchmarks or timelines:
        before = None
        for result in timeline.results:
            if now := result.microseconds:
                changes[result.source] += math.log(now) - math.log(before or now)
                joined[result.source] += before is None
                before = now
    points, level, cells = {}, math.log(100), 0
    for source in sorted(changes, key=lambda source: source.started):
        level += changes[source] / max(cells, 1)
        cells += joined[source]
        points[source] = math.exp(min(level, 700))
    return points
