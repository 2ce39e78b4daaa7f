"""Finding runs, and joining the shards of one into a snapshot."""

import datetime
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from harness.errors import UsageError
from harness.results.records import Environment, Manifest
from harness.results.store import MANIFEST, ROWS, load_manifest

# Without a --batch name, shards that start further apart than this are of different nights.
_ONE_NIGHT = datetime.timedelta(hours=12)


class Column(NamedTuple):
    generation: str
    torch: str  # its release line, so that a nightly build keeps its column

    def __str__(self) -> str:
        return f"{self.generation}, torch {self.torch}"


class Part(NamedTuple):
    folder: Path
    manifest: Manifest

    @property
    def files(self) -> list[Path]:
        return [self.folder / MANIFEST, self.folder / ROWS]

    @property
    def started(self) -> datetime.datetime:
        moment = datetime.datetime.fromisoformat(self.manifest.started)
        return moment if moment.tzinfo else moment.replace(tzinfo=datetime.UTC)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One run, or all the shards of one."""

    parts: Sequence[Part]

    @property
    def manifest(self) -> Manifest:
        return self.parts[0].manifest

    @property
    def environment(self) -> Environment:
        return self.manifest.environment

    @functools.cached_property
    def started(self) -> datetime.datetime:
        return self.parts[0].started.astimezone(datetime.UTC)

    @functools.cached_property
    def column(self) -> Column:
        return _column(self.environment)

    @property
    def series(self) -> tuple[Column, str]:
        """Its previous run is the one before it with the same series."""
        return self.column, self.manifest.kind

    @property
    def selection(self) -> object:
        return _selection(self.manifest)

    @property
    def absent_shards(self) -> list[str]:
        if self.manifest.request.shard is None:
            return []
        count, seen = self.manifest.request.shard[1], set(map(_shard_index, self.parts))
        return [f"{index}/{count}" for index in range(1, count + 1) if index not in seen]

    def __str__(self) -> str:
        return f"{self.started:%Y-%m-%d %H:%M} UTC"


def find_snapshots(paths: Iterable[str | os.PathLike[str]], notices: list[str]) -> list[Snapshot]:
    """Oldest first. Each path is a run, or has runs anywhere below it.

    A run that cannot be read goes into `notices`. It is an error only if no other can.
    """
    folders = {found.resolve(): found for path in paths for found in _run_folders(Path(path))}
    parts, unreadable = [], []
    for folder in folders.values():
        try:
            parts.append(Part(folder, load_manifest(folder)))
        except UsageError as error:
            unreadable.append(str(error))
    if not parts:
        raise UsageError("\n".join(unreadable) or "no run was given")
    notices += unreadable
    groups: dict[object, list[list[Part]]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: (part.started, _age(part))):
        request = part.manifest.request
        count = request.shard and request.shard[1]
        key = _column(part.manifest.environment), _selection(part.manifest), count, request.batch
        _join(groups[key], part)
    snapshots = [Snapshot(joined) for alike in groups.values() for joined in alike]
    return sorted(snapshots, key=lambda snapshot: (snapshot.started, _age(snapshot.parts[0])))


def by_series(snapshots: Iterable[Snapshot]) -> dict[tuple[Column, str], list[Snapshot]]:
    series = defaultdict(list)
    for snapshot in snapshots:
        series[snapshot.series].append(snapshot)
    return dict(series)


def _join(alike: list[list[Part]], part: Part) -> None:
    request, last = part.manifest.request, alike[-1] if alike else []
    others = [known for known in last if _shard_index(known) != _shard_index(part)]
    if request.shard and last and request.batch:
        alike[-1] = [*others, part]  # a shard that was run again replaces its first attempt
    elif request.shard and last and others == last and part.started - last[0].started < _ONE_NIGHT:
        last.append(part)
    else:
        alike.append([part])


def _run_folders(path: Path) -> Iterator[Path]:
    path = path.parent if path.name in (MANIFEST, ROWS) and path.is_file() else path
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder")
    found = [Path(top) for top, _, files in os.walk(path) if MANIFEST in files or ROWS in files]
    if not found:
        raise UsageError(f"no run in or under {path}: a run's folder holds {MANIFEST}")
    yield from sorted(found)


def _column(environment: Environment) -> Column:
    version = environment.versions.get("torch", "unknown")
    line = re.match(r"\d+\.\d+", version)
    nightly = " nightly" if "dev" in version else ""
    return Column(environment.generation, (line[0] if line else version) + nightly)


def _selection(manifest: Manifest) -> object:
    """What was asked for, apart from where the subjects' files were."""
    request = replace(
        manifest.request, axes={**manifest.request.axes, "subject": [*manifest.sources]}
    )
    axes = tuple(sorted((axis, tuple(sorted(names))) for axis, names in request.axes.items()))
    return manifest.kind, request.tier, axes


def _shard_index(part: Part) -> int | None:
    return part.manifest.request.shard[0] if part.manifest.request.shard else None


def _age(part: Part) -> tuple[bool, str]:
    """Orders runs that began in the same second. One that was set aside is the earlier."""
    return "earlier" not in part.folder.parts, str(part.folder)
