"""Where a result came from: which run, of which night, and on which track of its machine."""

import datetime
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from quantcheck.harness.results.records import Manifest
from quantcheck.harness.results.snapshots import ONE_NIGHT, Line, Machine, Part, Snapshot

# A job that runs daily may start this long after the last time.
ALMOST_A_DAY = datetime.timedelta(hours=21)
_TOGETHER = datetime.timedelta(hours=1)
_MOST_TURNS = 4


class Night(NamedTuple):
    """The highest folder above a run in which all runs began within a day, and when they did."""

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
    starts: dict[Path, list[datetime.datetime]] = defaultdict(list)
    for part, folder in folders.items():
        for above in (folder, *folder.parents):
            starts[above].append(part.started)
    spans = {folder: (min(moments), max(moments)) for folder, moments in starts.items()}

    def night(folder: Path) -> Night:
        for above in folder.parents:
            if spans[above][1] - spans[above][0] >= ALMOST_A_DAY:
                break
            folder = above
        return Night(folder, spans[folder][0], is_apart)

    return [Source(part, each, night(folders[part])) for each in snapshots for part in each.parts]


def version_change(before: Source, after: Source) -> str:
    old, new = before.versions, after.versions
    return ", ".join(
        f"{name} {old.get(name, 'absent')} → {new.get(name, 'absent')}"
        for name in old | new
        # A narrower run lacks the libraries of the subjects that it leaves out.
        if old.get(name) != new.get(name)
        and (name in old.keys() & new.keys() or before.manifest.sources == after.manifest.sources)
    )


def release(line: Line) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", line.torch)]


def tracks_of(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The runs of one machine are one track through an upgrade, and two for lines side by side."""
    place = {source: index for index, source in enumerate(sources)}
    lines: dict[Machine, dict[Line, list[Source]]] = defaultdict(lambda: defaultdict(list))
    for source in sources:
        lines[source.part.machine][source.part.line].append(source)
    for of_a_machine in lines.values():
        tracks: list[list[list[Source]]] = []
        for line, runs in of_a_machine.items():
            free = [t for t in tracks if not any(_side_by_side(runs, each, place) for each in t)]
            free.sort(key=lambda track: place[track[-1][-1]])
            free.sort(key=lambda track: _is_nightly(track[-1][0].part.line) == _is_nightly(line))
            free.sort(key=lambda track: track[-1][0].part.line.own_shapes == line.own_shapes)
            if free:
                free[-1].append(runs)
            else:
                tracks.append([runs])
        yield from (sorted(itertools.chain(*track), key=place.__getitem__) for track in tracks)


def _is_nightly(line: Line) -> bool:
    return line.torch.endswith("nightly")


def _side_by_side(a: Sequence[Source], b: Sequence[Source], place: Mapping[Source, int]) -> bool:
    """They began together, or took turns more often than a trial and an upgrade would."""
    pairs = itertools.pairwise(sorted([*a, *b], key=place.__getitem__))
    turns = [(one.night, other.night) for one, other in pairs if one.part.line != other.part.line]
    gaps = [abs(other.began - one.began) for one, other in turns if one.is_like(other)]
    return len(turns) > _MOST_TURNS or len(gaps) > 1 or any(gap < _TOGETHER for gap in gaps)
