"""Finding runs, and joining the shards of one into a snapshot."""

import datetime
import filecmp
import functools
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from quantcheck.harness.results.records import Manifest
from quantcheck.harness.results.store import EARLIER, MANIFEST, ROWS, load_manifest
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import DEFAULT_TARGET, NO_TARGET

# Without a --batch name, shards that start further apart than this are of different nights.
ONE_NIGHT = datetime.timedelta(hours=12)
_NO_LIBRARIES = ("torch", "quantcheck", "commit")


class Machine(NamedTuple):
    """What must be the same for two results of a cell to be one timeline."""

    generation: str
    card: str  # empty for a CPU, since hosted runners differ from night to night
    targets: tuple[str, ...]
    seed: int
    ranks: int


class Line(NamedTuple):
    """What may change within a timeline, unless both forms run side by side."""

    torch: str  # its release line, such as "2.13" or "2.17 nightly"
    own_shapes: tuple[str, ...]
    libraries: tuple[tuple[str, str], ...]  # each name with its release, such as "1.2.0 nightly"


class Unreadable(NamedTuple):
    folder: Path
    why: str


@dataclass(frozen=True, eq=False)
class Part:
    """A run's folder."""

    folder: Path
    manifest: Manifest

    @property
    def files(self) -> list[Path]:
        return [self.folder / MANIFEST, self.folder / ROWS]

    def is_a_copy_of(self, other: "Part") -> bool:
        ours, theirs = self.folder / ROWS, other.folder / ROWS
        alike = self.manifest == other.manifest and ours.is_file() and theirs.is_file()
        return alike and filecmp.cmp(ours, theirs, shallow=False)

    @functools.cached_property
    def started(self) -> datetime.datetime:
        moment = datetime.datetime.fromisoformat(self.manifest.started)
        return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).astimezone(datetime.UTC)

    @functools.cached_property
    def machine(self) -> Machine:
        where, request = self.manifest.environment, self.manifest.request
        # A benchmark has no targets, and belongs with the runs that have the usual ones.
        named = request.targets or [DEFAULT_TARGET.name] * (not where.gpus)
        targets = tuple(sorted(set(named) - {NO_TARGET}))
        return Machine(
            where.generation,
            where.device_name * bool(where.gpus),
            targets,
            request.seed,
            request.ranks,
        )

    @functools.cached_property
    def line(self) -> Line:
        versions = self.manifest.environment.versions
        libraries = [
            (name, _release(version, r"\d+(\.\d+)*((a|b|rc)\d+)?") + _build(version))
            for name, version in sorted(versions.items())
            if name not in _NO_LIBRARIES
        ]
        torch = versions.get("torch", "unknown")
        libraries += [("torch's build", _build(torch).strip())] * bool(_build(torch))
        shapes = tuple(sorted(self.manifest.request.own_shapes))
        return Line(_release(torch, r"\d+\.\d+"), shapes, tuple(libraries))

    @property
    def place(self) -> object:
        """The shards of one run may differ in it, if no two of them are the same shard."""
        return self.machine.card, self.line.libraries

    @property
    def shard(self) -> str | None:
        return "/".join(map(str, self.manifest.request.shard or ())) or None

    def __str__(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M} UTC"


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One run, or all the shards of one."""

    parts: Sequence[Part]

    @property
    def manifest(self) -> Manifest:
        return self.parts[0].manifest

    @property
    def started(self) -> datetime.datetime:
        return self.parts[0].started

    @functools.cached_property
    def selection(self) -> object:
        return _selection(self.manifest)

    @property
    def absent_shards(self) -> list[str]:
        if self.manifest.request.shard is None:
            return []
        count, seen = self.manifest.request.shard[1], {part.shard for part in self.parts}
        return [shard for n in range(1, count + 1) if (shard := f"{n}/{count}") not in seen]

    def __str__(self) -> str:
        return str(self.parts[0])


def find_snapshots(
    paths: Iterable[str | os.PathLike[str]], unreadable: list[Unreadable]
) -> list[Snapshot]:
    """Oldest first. Each path is a run, or has runs anywhere below it.

    A run that cannot be read goes into `unreadable`. It is an error only if no other can.
    """
    folders = {found.resolve(): found for path in paths for found in _run_folders(Path(path))}
    parts, refused = [], []
    for folder in folders.values():
        try:
            manifest = load_manifest(folder)
        except UsageError as error:
            refused.append(Unreadable(folder, str(error)))
        else:  # every night has the same thousands of ids
            parts.append(Part(folder, replace(manifest, cells=[*map(sys.intern, manifest.cells)])))
    if not parts:
        raise UsageError("\n".join(each.why for each in refused) or "no run was given")
    unreadable += refused
    groups: dict[object, list[list[Part]]] = defaultdict(list)
    for part in sorted(_without_repeats(parts), key=lambda part: (part.started, _age(part))):
        request = part.manifest.request
        count, machine = request.shard and request.shard[1], part.machine._replace(card="")
        line = part.line._replace(libraries=())
        _join(groups[machine, line, _selection(part.manifest), count, request.batch], part)
    snapshots = [Snapshot(joined) for alike in groups.values() for joined in _in_any_place(alike)]
    return sorted(snapshots, key=lambda snapshot: (snapshot.started, _age(snapshot.parts[0])))


def _without_repeats(parts: Sequence[Part]) -> Iterator[Part]:
    """A copy of a run, and a shard that was set aside when it was run again in its folder."""
    shards = {(part.folder, part.shard) for part in parts if part.shard}
    by_start: dict[str, list[Part]] = defaultdict(list)
    for part in parts:
        above, together = part.folder.parent, by_start[part.manifest.started]
        set_aside = above.name == EARLIER and (above.parent, part.shard) in shards
        if not set_aside and not any(map(part.is_a_copy_of, together)):
            together.append(part)
            yield part


def _join(alike: list[list[Part]], part: Part) -> None:
    last = next((parts for parts in reversed(alike) if parts[0].place == part.place), [])
    others = [known for known in last if known.shard != part.shard]
    is_new, batch = others == last, part.manifest.request.batch
    same_night = bool(last) and part.started - last[0].started < ONE_NIGHT
    # Within a batch, a shard may have waited in a queue, or may be a second attempt.
    if part.shard and last and (is_new or same_night if batch else is_new and same_night):
        last[:] = [*others, part]
    else:
        alike.append([part])


def _in_any_place(alike: Sequence[list[Part]]) -> list[list[Part]]:
    """A pool of unlike cards may share the shards of one run, and an upgrade may come between."""
    joined: list[list[Part]] = []
    for parts in alike:
        last, first = joined[-1] if joined else [], parts[0]
        is_apart = {part.shard for part in last}.isdisjoint(part.shard for part in parts)
        is_near = last and (
            first.manifest.request.batch or first.started - last[0].started < ONE_NIGHT
        )
        if is_apart and is_near and first.place != last[0].place:
            last += parts
        else:
            joined.append(parts)
    return joined


def _run_folders(path: Path) -> Iterator[Path]:
    path = path.parent if path.name in (MANIFEST, ROWS) and path.is_file() else path
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder")
    found = [Path(top) for top, _, files in os.walk(path) if MANIFEST in files or ROWS in files]
    if not found:
        raise UsageError(f"no run in or under {path}: a run's folder holds {MANIFEST}")
    yield from sorted(found)


def _release(version: str, numbers: str) -> str:
    release = re.match(numbers, version)
    return (release[0] if release else version) + " nightly" * ("dev" in version)


def _build(version: str) -> str:
    """Such as a CUDA release. A commit's hash says only that it was built from source."""
    local = version.partition("+")[2]
    platform = re.search(r"cpu|xpu|(cu|rocm)[\d.]*\d", local)
    return f" for {platform[0]}" if platform else " from source" * bool(local)


def _selection(manifest: Manifest) -> object:
    """What was asked for, apart from where the subjects' files were."""
    request = replace(
        manifest.request, axes={**manifest.request.axes, "subject": [*manifest.sources]}
    )
    axes = tuple(sorted((axis, tuple(sorted(names))) for axis, names in request.axes.items()))
    return manifest.kind, request.tier, axes, tuple(sorted(request.cells))


def _age(part: Part) -> tuple[bool, str]:
    """Orders runs that began in the same second. One that was set aside is the earlier."""
    return EARLIER not in part.folder.parts, str(part.folder)
