"""Which runs of a machine follow each other, and which are lines that run side by side."""

import datetime
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from quantcheck.harness.history.sources import Source, nights_of
from quantcheck.harness.results.snapshots import Line, Machine
from quantcheck.harness.results.store import EARLIER

_TOGETHER = datetime.timedelta(hours=1)
_MOST_TURNS = 4
_ANY_SEED = -1
_FEW_SEEDS = 3


def numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,18}", text)]


def is_no_newer(line: Line, other: Line) -> bool:
    theirs = dict(other.libraries)
    pairs = [(line.torch, other.torch), *((v, theirs[n]) for n, v in line.libraries if n in theirs)]
    return [numbers(a) for a, _ in pairs] <= [numbers(b) for _, b in pairs]


def tracks_of(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The runs of one machine are one track through an upgrade, and two for lines side by side.

    Seeds that change from night to night follow each other as versions do.
    """
    place = {source: index for index, source in enumerate(sources)}
    kept = _with_a_kept_seed(sources)
    lines: dict[Machine, dict[object, list[Source]]] = defaultdict(lambda: defaultdict(list))
    for source in sources:
        machine = source.part.machine
        any_seed = machine if machine in kept else machine._replace(seed=_ANY_SEED)
        lines[any_seed][source.part.line, machine.seed].append(source)
    for of_a_machine in lines.values():
        tracks: list[list[list[Source]]] = []
        for runs in of_a_machine.values():
            free = [t for t in tracks if not any(_side_by_side(runs, each, place) for each in t)]
            free.sort(key=lambda track: (_likeness(track, runs[0]), place[track[-1][-1]]))
            if free:
                free[-1].append(runs)
            else:
                tracks.append([runs])
        yield from (sorted(itertools.chain(*track), key=place.__getitem__) for track in tracks)


def _with_a_kept_seed(sources: Sequence[Source]) -> set[Machine]:
    jobs = defaultdict(list)
    for source in sources:
        jobs[source.part.machine, source.snapshot.selection].append(source)
    # Where the seed keeps changing, a second night with one is a rerun.
    once = 1 + (len({machine.seed for machine, _ in jobs}) > _FEW_SEEDS)
    return {machine for (machine, _), runs in jobs.items() if len(nights_of(runs)) > once}


def _likeness(track: Sequence[Sequence[Source]], source: Source) -> tuple[bool, bool, int]:
    last, line = track[-1][0].part.line, source.part.line
    theirs = dict(each for runs in track for each in runs[0].part.line.libraries)
    pairs = [(version, theirs[name]) for name, version in line.libraries if name in theirs]
    return (
        last.own_shapes == line.own_shapes,
        _is_nightly(last.torch) == _is_nightly(line.torch),
        sum(itertools.starmap(_agreement, pairs)),
    )


def _agreement(a: str, b: str) -> int:
    """The kind of build counts for more than any leading numbers that they share."""
    shared = itertools.takewhile(bool, map(int.__eq__, numbers(a), numbers(b)))
    return 4 * (a.partition(" ")[2] == b.partition(" ")[2]) + sum(shared)


def _is_nightly(release: str) -> bool:
    return "nightly" in release


def _side_by_side(a: Sequence[Source], b: Sequence[Source], place: Mapping[Source, int]) -> bool:
    runs = sorted([*a, *b], key=place.__getitem__)
    if len({each[0].part.line._replace(libraries=()) for each in (a, b)}) > 1:
        return _take_turns(runs, set(a))
    # Another selection has other subjects, and so other libraries, or is a rerun after a fix.
    shared = {each.snapshot.selection for each in a} & {each.snapshot.selection for each in b}
    return any(
        _take_turns([run for run in runs if run.snapshot.selection == selection], set(a))
        for selection in shared
    )


def _take_turns(runs: Sequence[Source], of_one_line: set[Source]) -> bool:
    """More often than a trial and an upgrade would, or together with no upgrade to follow."""
    turns = [
        (one.night, other.night)
        for one, other in itertools.pairwise(runs)
        if (one in of_one_line) != (other in of_one_line)
        and one.snapshot is not other.snapshot
        and one.part.folder.parent != other.part.folder / EARLIER
    ]
    gaps = [abs(other.began - one.began) for one, other in turns if one.is_like(other)]
    is_upgrade = len(turns) == 1 and not turns[0][1].is_like(runs[-1].night)
    is_together = any(gap < _TOGETHER for gap in gaps) and not is_upgrade
    return len(turns) > _MOST_TURNS or len(gaps) > 1 or is_together
