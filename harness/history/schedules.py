"""Which jobs have missed a night. A job's schedule is read off its past."""

import datetime
import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence

from quantcheck.harness.history.sources import ALMOST_A_DAY
from quantcheck.harness.history.tracks import Job, Track
from quantcheck.harness.results.snapshots import ONE_NIGHT

_DAY, _WEEK = datetime.timedelta(days=1), datetime.timedelta(weeks=1)
_EARLY = _DAY - ALMOST_A_DAY  # by which a night may begin before its usual time
_BY_HAND = datetime.timedelta(hours=6)  # a run by hand may come just before a nightly one
_GRACE = datetime.timedelta(hours=1)
_GAPS_REMEMBERED = 7


def overdue(tracks: Sequence[Track]) -> set[Job]:
    jobs = [job for track in tracks for job in track.jobs.values()]
    tonight = max(job.last.night.began - _BY_HAND * (len(job.nights) < 2) for job in jobs)
    now = datetime.datetime.now(datetime.UTC)

    def is_late(job: Job) -> bool:
        due, night = _due(job.nights), job.last.night
        # If it begins hours after the others, only the time of day can tell.
        has_passed = due - _EARLY < tonight or (due < tonight + ONE_NIGHT and due + _GRACE < now)
        return has_passed and night.began + _EARLY < tonight and not night.is_apart

    late, on_any_card = set(filter(is_late, jobs)), defaultdict(list)
    for track in tracks:
        for selection, job in track.jobs.items():
            on_any_card[track.machine._replace(card=""), selection].append(job)
    pairs = (pair for alike in on_any_card.values() for pair in itertools.permutations(alike, 2))
    return late - {a for a, b in pairs if a in late and b not in late and _share_a_pool(a, b)}


def _due(nights: Sequence[datetime.datetime]) -> datetime.datetime:
    """After its usual interval, and after the days of the week on which it has not been running."""
    recent = itertools.pairwise(nights[-_GAPS_REMEMBERED - 1 :])
    gaps = [round((b - a) / _DAY) for a, b in recent] or [1]

    def is_a_day_off(day: datetime.datetime) -> bool:
        before = (day - weeks * _WEEK for weeks in (1, 2))
        ran = any(abs(night - then) < ONE_NIGHT for then in before for night in nights)
        return not ran and nights[0] < day - _WEEK

    days = [nights[-1] + gap * _DAY for gap in range(statistics.median_low(gaps), max(gaps) + 1)]
    return next(itertools.filterfalse(is_a_day_off, days), days[-1])


def _share_a_pool(a: Job, b: Job) -> bool:
    """Two cards shared a run's shards or stood in for each other, and seldom ran the same shard."""
    if a.last.part.machine.card == b.last.part.machine.card:
        return False
    pairs = list(itertools.product(a.sources, b.sources))
    both = {x for x, y in pairs if x.part.shard == y.part.shard and x.night.is_like(y.night)}
    if 2 * len(both) > min(len(a.sources), len(b.sources)):
        return False
    return any(x.snapshot is y.snapshot for x, y in pairs) or (_stood_in(a, b) and _stood_in(b, a))


def _stood_in(job: Job, other: Job) -> bool:
    """It ran on a night that the other left out."""
    gaps = list(itertools.pairwise(other.nights))
    return any(a + ALMOST_A_DAY < n < b - ALMOST_A_DAY for n in job.nights for a, b in gaps)
