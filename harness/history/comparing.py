"""`quantcheck compare`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from harness.errors import UsageError
from harness.history.changes import Change, Digested, Verdict, baseline_for, changes, since
from harness.history.reading import read
from harness.history.snapshots import Snapshot, by_series, find_snapshots

_CELLS_SHOWN = 25


def digested(snapshot: Snapshot, notices: list[str]) -> Digested:
    return Digested(snapshot, {cell: e.digest for cell, e in read(snapshot, notices).items()})


def compare(base: Sequence[Path], new: Path, window: int, say: Callable[[str], None]) -> bool:
    """Each environment's latest run under `new`, against its last runs under `base`.

    Returns whether anything regressed.
    """
    notices: list[str] = []
    latest = [series[-1] for series in by_series(find_snapshots([new], notices)).values()]
    given, own = find_snapshots(base, notices), set().union(*map(_folders, latest))
    # A folder of runs may hold the new one, and later ones. A run may be compared with itself.
    earlier = [snapshot for snapshot in given if not _folders(snapshot) & own]
    if len(earlier) < len(given):
        end = max(snapshot.started for snapshot in latest)
        earlier = [snapshot for snapshot in earlier if snapshot.started <= end] or given
    loaded = [
        digested(s, notices) for series in by_series(earlier).values() for s in series[-window:]
    ]
    loaded.sort(key=lambda run: run.snapshot.started)
    regressions, compared = 0, False
    for snapshot in latest:
        baseline = baseline_for(snapshot, loaded)
        if not baseline and len(by_series(earlier)) == len(latest) == 1:
            baseline = [
                run for run in loaded if run.snapshot.manifest.kind == snapshot.manifest.kind
            ]
        compared |= bool(baseline)
        run = digested(snapshot, notices)
        found = changes(baseline, run)
        regressions += sum(change.verdict.is_regression for change in found)
        if not any(change.verdict is Verdict.LOST for change in found):
            regressions += len(snapshot.absent_shards)
        for line in _lines(baseline, run, found):
            say("".join(c if c.isprintable() else "\ufffd" for c in line))
    for notice in dict.fromkeys(notices):
        say(f"Warning: {notice}")
    if not compared:
        raise UsageError("no run of BASE is of the kind and the GPU generation of one in NEW")
    for series, runs in by_series(earlier).items():
        columns = {(snapshot.column.generation, snapshot.manifest.kind) for snapshot in latest}
        if (series[0].generation, series[1]) not in columns:
            say(f"Warning: {series[0]} has no new {series[1]} run. Its last was at {runs[-1]}")
    say(f"{regressions} regression(s)." if regressions else "No regression.")
    return bool(regressions)


def _lines(base: Sequence[Digested], new: Digested, found: list[Change]) -> Iterator[str]:
    snapshot = new.snapshot
    against = f"{len(base)} run(s) up to {base[-1].snapshot}" if base else "no earlier run"
    yield f"{snapshot.column}, {snapshot.manifest.kind} of {snapshot}, against {against}"
    if base and base[-1].snapshot.column.generation != snapshot.column.generation:
        yield f"  The environment changed: the base ran on {base[-1].snapshot.column.generation}."
    yield from (f"  lost: shard {shard} never reported" for shard in snapshot.absent_shards)
    if base and base[-1].snapshot.selection != snapshot.selection:
        left_out = len(base[-1].cells.keys() - new.cells.keys())
        yield f"  It has another selection, which leaves out {left_out} cell(s) of the base."
    for verdict, grouped in itertools.groupby(found, lambda change: change.verdict):
        alike = list(grouped)
        yield f"  {verdict}: {len(alike)}"
        for change in alike[:_CELLS_SHOWN]:
            yield f"    {change.cell}"
            yield from (
                f"      {text.splitlines()[0]}" for text in (change.detail, since(change)) if text
            )
        if len(alike) > _CELLS_SHOWN:
            yield f"    and {len(alike) - _CELLS_SHOWN} more, which `quantcheck report` lists"


def _folders(snapshot: Snapshot) -> set[Path]:
    return {part.folder.resolve() for part in snapshot.parts}
