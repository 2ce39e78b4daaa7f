"""A run's folder: `run.json`, `cells.jsonl` and `report.html`."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from quantcheck.harness.results import codec
from quantcheck.harness.results.limits import MANIFEST_BYTES, ROWS_BYTES, check_size, read_at_most
from quantcheck.harness.results.records import Manifest, Outcome, Row
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.shapes import parse_shape

MANIFEST, ROWS, REPORT = "run.json", "cells.jsonl", "report.html"
FINGERPRINTS = "fingerprints.json"  # only `--resume` reads it
EARLIER = "earlier"  # the folder into which a run is set aside
_LINES_SHOWN = 5


@dataclass(frozen=True)
class Run:
    manifest: Manifest
    rows: Sequence[Row]  # one for each planned cell, in order
    notices: Sequence[str] = ()  # of lines that could not be read

    @property
    def counts(self) -> dict[Outcome, int]:
        found = Counter(row.outcome for row in self.rows)
        return {outcome: found[outcome] for outcome in Outcome if found[outcome]}

    @property
    def checked_nothing(self) -> bool:
        """A later shard may rightly get only skips: the first has the first cell that runs."""
        shard = self.manifest.request.shard
        return set(self.counts) <= {Outcome.SKIPPED} and (shard is None or shard[0] == 1)

    @property
    def unjudged(self) -> list[str]:
        """The selected subjects that had nothing but skips."""
        ran = {row.cell.subject for row in self.rows if row.outcome is not Outcome.SKIPPED}
        return [name for name in self.manifest.must_judge if name not in ran]

    @property
    def unjudged_shapes(self) -> list[str]:
        """A shard may rightly have no cell that takes one."""
        request = self.manifest.request
        return [] if request.shard else shapes_left_out(self.rows, request.own_shapes)

    @property
    def unexpected(self) -> list[Row]:
        return [row for row in self.rows if not row.outcome.expected]


def shapes_left_out(rows: Sequence[Row], shapes: Sequence[str]) -> list[str]:
    """Those of a user's own at which none of these rows was judged."""

    def has(row: Row, shape: str) -> bool:
        numerics = [check for check in row.checks if check.name == "numerics"]
        ran = {check.target for check in numerics if check.outcome is not Outcome.SKIPPED}
        return bool(ran - {c.target for c in numerics if c.tensor == parse_shape(shape).title})

    return [shape for shape in shapes if not any(has(row, shape) for row in rows)]


def load_run(folder: Path) -> Run:
    manifest, notices = load_manifest(folder), list[str]()
    return Run(manifest, list(load_rows(folder, manifest, notices).values()), notices)


def load_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        check_size(folder / ROWS, ROWS_BYTES)
        return codec.decode_manifest(read_at_most(path, MANIFEST_BYTES))
    except OSError as error:
        below = sorted(folder.glob(f"*/{MANIFEST}")) if folder.is_dir() else []
        hint = f". Did you mean {below[-1].parent}?" if below else ""
        raise UsageError(f"no run in {folder}: {path.name}: {error.strerror}{hint}") from None
    except codec.FormatError as error:
        raise UsageError(f"{path} {error}") from None
    except codec.DamageError as error:
        raise UsageError(f"{path} is damaged: {error}") from None


def load_rows(folder: Path, manifest: Manifest, notices: list[str]) -> dict[str, Row]:
    """By id, as planned. The last line for an id wins, and a cell with none is `missing`."""
    path, reported, damaged = folder / ROWS, {}, []
    try:
        lines = read_at_most(path, ROWS_BYTES).splitlines(keepends=True)
    except OSError as error:
        lines = []
        notices.append(f"cannot read {path}: {error.strerror}")
    for number, line in enumerate(lines, start=1):
        try:
            if line.strip():
                row = codec.decode_row(line.rstrip())
                reported[row.cell.id] = row
        except codec.DamageError as error:
            cut = "" if line.endswith((b"\n", b"\r")) else " (cut short)"
            damaged.append(f"{number}{cut}: {error}")
    if damaged:
        shown = "; ".join(damaged[:_LINES_SHOWN]) + "; …" * (len(damaged) > _LINES_SHOWN)
        notices.append(f"{path} has {len(damaged)} unreadable line(s): {shown}")
    return {cell: reported.get(cell) or missing(Cell.from_id(cell)) for cell in manifest.cells}


def missing(cell: Cell) -> Row:
    return Row(cell=cell, outcome=Outcome.MISSING, reason="planned, but never reported")


@contextlib.contextmanager
def writing_to(place: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot write to {place}: {error.strerror}") from None


class RunWriter:
    """Holds the folder's lock until `close`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = filelock.FileLock(folder / ".lock", timeout=0)
        with writing_to(self.folder):
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise UsageError(f"another run is writing to {folder}") from None

    def set_aside_earlier_run(self) -> Path | None:
        names = MANIFEST, ROWS, REPORT, FINGERPRINTS
        earlier = [path for name in names if (path := self.folder / name).exists()]
        if not earlier:
            return None
        number = 1
        while (target := self.folder / EARLIER / str(number)).exists():
            number += 1
        with writing_to(self.folder):
            target.mkdir(parents=True)
            for path in earlier:
                path.rename(target / path.name)
        return target

    def write_manifest(self, manifest: Manifest) -> None:
        with writing_to(self.folder):
            (self.folder / ROWS).touch()
        self.write_atomically(MANIFEST, codec.encode_manifest(manifest))

    def drop_unfinished_line(self) -> None:
        """What a kill in mid-write leaves. The next row would otherwise be joined to it."""
        with writing_to(self.folder), (self.folder / ROWS).open("a+b") as file:
            file.seek(0)
            content = file.read()
            tail = content[max(content.rfind(b"\n"), content.rfind(b"\r")) + 1 :]
            try:
                codec.decode(tail, object)
                file.write(b"\n")
            except codec.DamageError:
                file.truncate(len(content) - len(tail))

    def append(self, *rows: Row) -> None:
        with writing_to(self.folder), (self.folder / ROWS).open("a", encoding="utf-8") as file:
            file.writelines(map(codec.encode_row, rows))
            file.flush()
            os.fsync(file.fileno())

    def write_atomically(self, name: str, text: str) -> None:
        partial = self.folder / f".{name}.partial"
        with writing_to(self.folder):
            try:
                partial.write_text(text, encoding="utf-8", errors="backslashreplace")
                partial.replace(self.folder / name)
            finally:
                partial.unlink(missing_ok=True)

    def close(self) -> None:
        self._lock.release()
