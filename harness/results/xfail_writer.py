"""Xfail entries that excuse a run's failures, and nothing else."""

import contextlib
import datetime
import json
import re
import stat
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from quantcheck.harness.results.expectations import read_document
from quantcheck.harness.results.limits import EXPECTATIONS_BYTES
from quantcheck.harness.results.records import UNKNOWN, CheckRecord, Environment, Outcome, Row
from quantcheck.harness.spec.axes import AXES
from quantcheck.harness.spec.errors import UsageError

Table = dict[str, Any]
_Box = tuple[tuple[str, ...], ...]  # the values of each axis, and of `tensor`
_KEYS = (*AXES, "tensor")
_NUMBER = re.compile(r"(?<!\w)-?\d[\d.]*(e[+-]?\d+)?")


def draft(rows: Sequence[Row], environment: Environment) -> list[Table]:
    """Cells that fail alike share an entry, as long as it names no other cell."""
    boxes: dict[tuple[str, str | None, str | None], list[_Box]] = defaultdict(list)
    reasons = {}
    for row in rows:
        for check in (check for check in row.checks if check.outcome is Outcome.FAILED):
            kind = check.name, check.target, _pattern(check.symptoms or ())
            box: _Box = tuple((value,) if value else () for value in (*row.cell, check.tensor))
            boxes[kind].append(box)
            reasons[kind, box] = _reason(check, row)
    return [
        {
            **{key: values for key, values in zip(_KEYS, box, strict=True) if values},
            "check": kind[0],
            **({"target": kind[1]} if kind[1] else {}),
            **({"match": kind[2]} if kind[2] else {}),
            "generation": environment.generation,
            "versions": _versions(environment.versions, of_a_build=bool(kind[1])),
            "reason": reasons[kind, tuple(values[:1] for values in box)],
        }
        for kind, each in boxes.items()
        for box in merged(each)
    ]


def append(path: Path, tables: Sequence[Table]) -> int:
    """After all that the file holds, which stays byte for byte. Returns how many were new."""
    if path.exists() and not (path.is_file() and path.stat().st_mode & stat.S_IWUSR):
        raise UsageError(f"cannot write {path}: it is read-only, or not a regular file")
    content, document = read_document(path) if path.exists() else (b"", {})
    if not isinstance(written := document.get("xfail", []), list):
        raise UsageError(f"{path}: begin each entry with [[xfail]], in double brackets")
    known = [_identity(table) for table in written if isinstance(table, dict)]
    new = [table for table in tables if _identity(table) not in known]
    if not new:
        return 0
    text = "\n" * (bool(content) + (content[-1:] not in b"\n")) + as_toml(new)
    content += (text.replace("\n", "\r\n") if b"\r\n" in content else text).encode(errors="replace")
    if len(content) > EXPECTATIONS_BYTES:
        raise UsageError(f"{len(new)} entries would take {path} past its size limit")
    real = path.resolve()
    partial = real.with_name(f".{real.name}.partial")
    try:
        partial.write_bytes(content)
        read_document(partial)
        if real.exists():
            partial.chmod(real.stat().st_mode)
        partial.replace(real)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    except UsageError:
        raise UsageError(f"{path} cannot take [[xfail]] entries as it is written") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return len(new)


def as_toml(tables: Sequence[Table], kind: str = "xfail") -> str:
    return "\n".join(
        f"[[{kind}]]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        for table in tables
    )


def _toml(value: str | datetime.date | tuple[str, ...] | Mapping[str, str]) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, Mapping):
        pairs = (f"{k if k.isidentifier() else _toml(k)} = {_toml(v)}" for k, v in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, tuple):
        return _toml(value[0]) if len(value) == 1 else f"[{', '.join(map(_toml, value))}]"
    if "\\" in value and "'" not in value and value.isprintable():
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


def _identity(table: Table) -> Table:
    """Its author may have reworded the reason."""
    listed = {k: [v] if isinstance(v, str) else v for k, v in table.items() if k != "reason"}
    return {k: list(v) if isinstance(v, tuple) else v for k, v in listed.items()}


def merged(boxes: Sequence[_Box]) -> Iterator[_Box]:
    """Joins those that differ in one key alone, so that each stays a product of the given ones."""
    for place in reversed(range(len(boxes[0]))):
        groups: dict[tuple[_Box, bool], tuple[str, ...]] = defaultdict(tuple)
        for box in boxes:
            groups[(*box[:place], (), *box[place + 1 :]), bool(box[place])] += box[place]
        boxes = [
            (*rest[:place], tuple(dict.fromkeys(values)), *rest[place + 1 :])
            for (rest, _), values in groups.items()
        ]
    yield from boxes


def _pattern(symptoms: Sequence[str]) -> str | None:
    def literal(text: str) -> str:
        return re.escape(text).replace("\\ ", " ")

    def general(symptom: str) -> str:
        """Counts and measured values change from one run to the next, and the inputs' names not."""
        if symptom.startswith("["):
            return literal(symptom)
        return r"\S+".join(map(literal, _NUMBER.sub("\0", symptom).split("\0")))

    if not symptoms:
        return None
    if all(re.fullmatch(r"\[[^]]*\]", symptom) for symptom in symptoms):
        return rf"^\[({'|'.join(literal(symptom[1:-1]) for symptom in symptoms)})\]"
    return f"^({'|'.join(dict.fromkeys(map(general, symptoms)))})"


def _versions(versions: Mapping[str, str], *, of_a_build: bool) -> dict[str, str]:
    ranges, unrelated = {}, ("quantcheck", "commit", *(() if of_a_build else ("triton",)))
    for name, text in versions.items():
        try:
            if name not in unrelated:
                ranges[name] = f"=={Version(text).major}.{Version(text).minor}.*"
        except InvalidVersion:
            continue
    return ranges


def _reason(check: CheckRecord, row: Row) -> str:
    found = (each.diagnosis for each in (check, *row.checks) if each.diagnosis)
    named = (diagnosis.detail for diagnosis in found if diagnosis.cause != UNKNOWN)
    own = check.detail.partition("\n")[0]
    return "TODO: " + (next(named, own) if check.name in ("numerics", "state") else own)
