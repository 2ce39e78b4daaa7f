"""Where a result came from: which run, and of which night."""

import datetime
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from quantcheck.harness.results.records import Manifest
from quantcheck.harness.results.snapshots import ONE_NIGHT, Part, Snapshot

# A job that runs daily may start this long after the last time.
ALMOST_A_DAY = datetime.timedelta(hours=21)


class Night(NamedTuple):
    """The highest folder above a run that holds the runs of one night, and when they began."""

    folder: Path
    began: datetime.datetime
    is_apart: bool  # from the history's other nights, whatever its date: it is compared with them

    def is_like(self, other: "Night") -> bool:
        return self.is_apart == other.is_apart and abs(self.began - other.began) < ONE_NIGHT


@dataclass(frozen=True, eq=False)
class Source:
    part: Part
    snapshot: Snapshot
    night: Night

    @property
    def manifest(self) -> Manifest:
        return self.part.manifest

    @property
    def started(self) -> datetime.datetime:
        return self.part.started

    @property
    def versions(self) -> dict[str, str]:
        where = self.manifest.environment
        return {**where.versions, **({"CUDA": where.cuda} if where.cuda else {})}

    def __str__(self) -> str:
        return str(self.part)


def sources_of(snapshots: Sequence[Snapshot], *, is_apart: bool = False) -> list[Source]:
    folders = {part: part.folder.resolve() for snapshot in snapshots for part in snapshot.parts}
    below: dict[Path, list[tuple[object, datetime.datetime]]] = defaultdict(list)
    for snapshot in snapshots:
        for part in snapshot.parts:
            job = part.machine._replace(card="", seed=0), snapshot.selection, part.shard
            for above in (folders[part], *folders[part].parents):
                below[above].append((job, part.started))

    @functools.cache
    def beginning(folder: Path) -> datetime.datetime | None:
        """If it is a night's. One in which no job ran twice may have waited for a runner."""
        jobs, starts = zip(*below[folder], strict=True)
        may_wait = len(folders) > len(jobs) == len(set(jobs))
        first: datetime.datetime = min(starts)
        return first if max(starts) - first < ALMOST_A_DAY + may_wait * ONE_NIGHT else None

    def night(folder: Path) -> Night:
        *_, folder = folder, *itertools.takewhile(beginning, folder.parents)
        return Night(folder, min(started for _, started in below[folder]), is_apart)

    return [Source(part, each, night(folders[part])) for each in snapshots for part in each.parts]


def nights_of(sources: Iterable[Source]) -> list[datetime.datetime]:
    """When each began. A further run between two of them sets no new night."""
    nights: list[datetime.datetime] = []
    for began in sorted(source.night.began for source in sources):
        if not nights or began - nights[-1] >= ALMOST_A_DAY:
            nights.append(began)
    return nights


def version_change(before: Source, after: Source) -> str:
    old, new = (each.versions | {"seed": str(each.part.machine.seed)} for each in (before, after))
    return ", ".join(
        f"{name} {old.get(name, 'absent')} → {new.get(name, 'absent')}"
        for name in old | new
        # A narrower run lacks the libraries of the subjects that it leaves out.
        if old.get(name) != new.get(name)
        and (name in old.keys() & new.keys() or before.manifest.sources == after.manifest.sources)
    )
