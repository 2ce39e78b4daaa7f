"""`quantcheck compare`."""

import datetime
import itertools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from quantcheck.harness.history.changes import Verdict
from quantcheck.harness.history.model import STALE, Finding, History, read_rulings
from quantcheck.harness.history.sources import Source
from quantcheck.harness.history.tracks import Track
from quantcheck.harness.report.causes import by_cause
from quantcheck.harness.report.commands import job_command
from quantcheck.harness.report.messages import counted
from quantcheck.harness.report.public import Homes
from quantcheck.harness.results.snapshots import ONE_NIGHT, Snapshot, Unreadable, find_snapshots
from quantcheck.harness.results.store import MANIFEST
from quantcheck.harness.spec.errors import UsageError

_CELLS_SHOWN = 25


def compare(
    base: Sequence[Path],
    new: Path,
    window: int | None,
    expect: Sequence[Path],
    say: Callable[[str], None],
) -> bool:
    """True if a regression is open once the runs in `new` have joined those in `base`."""
    roots, above = {folder.resolve() for folder in base}, new.resolve().parents
    is_a_run = (new / MANIFEST).exists()
    is_listed = new.resolve() in roots and (len(roots) > 1 or not is_a_run)  # as by `history/*`
    is_in_history = is_listed or not roots.isdisjoint(above)
    history, fresh = _history(base, new, window, expect, is_in_history=is_in_history)
    jobs = {(t, s.manifest.kind): s for t in history.tracks for s in t.sources if s in fresh}
    if not is_in_history and not any(
        _earlier(track, source) for (track, _), source in jobs.items()
    ):
        raise UsageError("no run of BASE is of the kind and the GPU generation of one in NEW")

    # One job of a night, or a pull request, answers for its own machines alone.
    is_a_night = is_in_history and (is_listed or above[0] in roots or not is_a_run)

    def counts(finding: Finding) -> bool:
        if is_a_night or finding.track is None:
            return is_a_night or not is_in_history
        if finding.timeline:
            source = finding.timeline.last.source
            return source in fresh or (
                is_in_history and (finding.track, source.manifest.kind) in jobs
            )
        return finding.job is not None and finding.job.last in fresh

    own = list(filter(counts, history.findings))
    others = list(itertools.filterfalse(counts, history.regressions))
    lines = [line for (track, _), source in jobs.items() for line in _heading(track, source)]
    lines += _lines(own, Homes.of(history))
    lines += (f"Warning: {notice}" for notice in dict.fromkeys(_warnings(history, others)))
    count = sum(each.change.verdict.is_regression for each in own)
    for line in (*lines, f"{count} regression(s)." if count else "No regression."):
        say("".join(c if c.isprintable() else "\ufffd" for c in line))
    return bool(count)


def _history(
    base: Sequence[Path],
    new: Path,
    window: int | None,
    expect: Sequence[Path],
    *,
    is_in_history: bool,
) -> tuple[History, set[Source]]:
    """With the runs of `new`. A history holds those too, and perhaps copies and later ones."""
    rulings, in_new, in_base = read_rulings(expect), list[Unreadable](), list[Unreadable]()
    latest = find_snapshots([new], in_new)
    given, parts = find_snapshots(base, in_base), [p for each in latest for p in each.parts]

    def is_new(snapshot: Snapshot) -> bool:
        pairs = itertools.product(snapshot.parts, parts)
        return any(a.folder.samefile(b.folder) or a.is_a_copy_of(b) for a, b in pairs)

    def is_by_then(snapshot: Snapshot) -> bool:
        """Another job of the same night may begin later."""
        after = snapshot.started - latest[-1].started
        return after <= datetime.timedelta() or (after < ONE_NIGHT and job(snapshot) not in jobs)

    def job(snapshot: Snapshot) -> object:
        return snapshot.parts[0].machine, snapshot.parts[0].line, snapshot.selection

    if is_in_history:
        jobs = set(map(job, latest))
        earlier, then = list(filter(is_by_then, given)), []
    else:
        earlier, then = [each for each in given if not is_new(each)] or given, latest
    unreadable = in_base if is_in_history else in_new
    history = History(earlier, then=then, unreadable=unreadable, rulings=rulings, window=window)
    history.notices += (each.why for each in in_base)
    fresh = set(then or filter(is_new, earlier))
    return history, {source for source in history.sources if source.snapshot in fresh}


def _earlier(track: Track, source: Source) -> list[Source]:
    before = [*(track.parent.sources if track.parent else ()), *track.sources]
    before = before[: before.index(source)]
    alike = (each for each in before if each.manifest.kind == source.manifest.kind)
    return [each for each in alike if each.snapshot is not source.snapshot]


def _heading(track: Track, source: Source) -> Iterator[str]:
    earlier, snapshot = _earlier(track, source), source.snapshot
    runs = counted(len({each.snapshot for each in earlier}), "run")
    against = f"{runs} up to {earlier[-1]}" if earlier else "no earlier run"
    yield f"{track.name}, {source.manifest.kind} of {snapshot}, against {against}"
    if earlier and (last := earlier[-1].snapshot).selection != snapshot.selection:
        had, has = (
            {c for p in each.parts for c in p.manifest.selected} for each in (last, snapshot)
        )
        left_out = counted(len(had - has), "cell")
        yield f"  It has another selection, which leaves out {left_out} of the run before."


def _lines(findings: Sequence[Finding], homes: Homes) -> Iterator[str]:
    for verdict, alike in itertools.groupby(by_cause(findings), lambda group: group.change.verdict):
        groups, room = list(alike), _CELLS_SHOWN
        total = sum(len(group.findings) for group in groups)
        yield f"{verdict}: {total}"
        for group in itertools.takewhile(lambda _: room > 0, groups):  # noqa: B023
            yield f"  {': '.join(filter(None, ['; '.join(group.machines), group.cause]))}"
            yield from (f"    {since}" for since in [group.change.since] if since)
            for change, track, timeline, _ in group.findings[:room]:
                if timeline and track:
                    where = f" on {track.name}" * (len(group.machines) > 1)
                    yield f"    {timeline.cell}{where}{f': {change.detail}' * (not group.cause)}"
                room -= 1
            if verdict is Verdict.LOST and (job := group.findings[0].whose):
                for shard in job.absent_shards:
                    yield f"    Rerun: {job_command(job.last.manifest, shard, homes.quoted)}"
        if total > _CELLS_SHOWN:
            yield f"  and {total - _CELLS_SHOWN} more, which `quantcheck report` lists"


def _warnings(history: History, others: Sequence[Finding]) -> Iterator[str]:
    yield from history.notices
    for change, track, _, job in others:
        if change.verdict is Verdict.SILENT and track and job:
            last = job.last
            yield f"{track.name} has no new {last.manifest.kind} run. Its last was at {last}"
    if rest := sum(each.change.verdict is not Verdict.SILENT for each in others):
        yield f"runs that are not in NEW have {counted(rest, 'open regression')}"
    age = datetime.datetime.now(datetime.UTC) - history.newest.started
    if age > STALE:
        yield f"the newest run is {age / datetime.timedelta(hours=1):,.0f} hours old"
