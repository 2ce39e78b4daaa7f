"""Strict xfails, skips and rulings on a history, read from TOML."""

import datetime
import functools
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from quantcheck.harness.results.limits import EXPECTATIONS_BYTES, read_at_most
from quantcheck.harness.results.records import ACCEPT, AUDIT, BENCH, MATRIX, RETIRE, Ruling
from quantcheck.harness.spec.axes import AXES, Cell
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.generations import find_generation, find_target

_KINDS = ("xfail", "skip")
_KEYS = (*AXES, "check", "tensor", "generation", "target", "versions", "match", "reason")
_OF_A_MACHINE = ("generation", "card", "torch", "target", "seed")
_RULINGS = MappingProxyType(
    {ACCEPT: (*AXES, *_OF_A_MACHINE, "regression"), RETIRE: (*_OF_A_MACHINE, "kind")}
)
_CHOICES = MappingProxyType(
    {"regression": ("failure", "lost", "skip", "weaker", "slower"), "kind": (MATRIX, BENCH, AUDIT)}
)
_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Entry:
    origin: str  # its file and position, for messages
    kind: str
    reason: str
    axes: Mapping[str, frozenset[str]]
    checks: frozenset[str]  # empty: any
    tensors: frozenset[str] = frozenset()  # or kernels. Empty: any
    generations: frozenset[str]
    targets: frozenset[str] = frozenset()  # empty: the device and any target
    versions: Mapping[str, SpecifierSet]
    match: re.Pattern[str] | None

    def names(self, cell: Cell) -> bool:
        return all(getattr(cell, axis) in values for axis, values in self.axes.items())

    def holds_on(self, generation: str, version_of: Callable[[str], str | None]) -> bool:
        if self.generations and generation not in self.generations:
            return False
        return all(
            (version := version_of(name)) is not None
            and allowed.contains(version, prereleases=True)
            for name, allowed in self.versions.items()
        )

    def covers(self, check: str, target: str | None = None, tensor: str | None = None) -> bool:
        given = (check, self.checks), (target, self.targets), (tensor, self.tensors)
        return all(value in allowed for value, allowed in given if allowed)

    def excuses(self, check: str, target: str | None, tensor: str | None, problem: str) -> bool:
        matches = self.match is None or bool(self.match.search(problem))
        return matches and self.covers(check, target, tensor)


def load_expectations(path: Path, vocabulary: Mapping[str, Collection[str]]) -> list[Entry]:
    """`vocabulary` holds the legal values of `check`, and of every axis but `subject`."""
    return list(_entries(path, _KINDS, functools.partial(_parse, vocabulary=vocabulary)))


def load_rulings(path: Path) -> list[Ruling]:
    return list(_entries(path, _RULINGS, lambda kind, table, _: _ruling(kind, table)))


def _entries(
    path: Path, kinds: Collection[str], parse: Callable[[str, dict[str, Any], str], _T]
) -> Iterator[_T]:
    for kind, tables in read_document(path)[1].items():
        if kind not in (known := (*_KINDS, *_RULINGS)):
            raise UsageError(f"{path}: {unknown('table', kind, known)}")
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise UsageError(f"{path}: begin each entry with [[{kind}]], in double brackets")
        for number, table in enumerate(tables if kind in kinds else (), start=1):
            try:
                yield parse(kind, table, f"{path.name}, {kind} {number}")
            except UsageError as error:
                raise UsageError(f"{path}, {kind} {number}: {error}") from None


def read_document(path: Path) -> tuple[bytes, dict[str, Any]]:
    try:
        content = read_at_most(path, EXPECTATIONS_BYTES)
        return content, tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read expectations file {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"expectations file {path} is not valid UTF-8 TOML: {error}") from None


def _parse(
    kind: str, table: dict[str, Any], origin: str, vocabulary: Mapping[str, Collection[str]]
) -> Entry:
    reason = _reason(table, _KEYS)
    listed = (*AXES, "check", "tensor", "generation", "target")
    values = {key: _strings(table, key) for key in listed if key in table}
    for key, legal in vocabulary.items():
        for value in values.get(key, ()):
            if value not in legal:
                raise unknown(key, value, legal)
    for key in ("match", "tensor"):
        if key in table and kind == "skip":
            raise UsageError(f"`{key}` selects failures, so it belongs in an xfail")
    if "target" in table and kind == "skip" and "check" not in table:
        raise UsageError("a skip with a `target` must name its `check`: build, numerics or state")
    return Entry(
        origin=origin,
        kind=kind,
        reason=reason,
        axes={axis: values[axis] for axis in AXES if axis in values},
        checks=values.get("check", frozenset()),
        tensors=values.get("tensor", frozenset()),
        generations=frozenset(find_generation(name).name for name in values.get("generation", ())),
        targets=frozenset(find_target(name).name for name in values.get("target", ())),
        versions=_versions(table.get("versions", {})),
        match=_pattern(table["match"]) if "match" in table else None,
    )


def _ruling(kind: str, table: dict[str, Any]) -> Ruling:
    reason = _reason(table, (*_RULINGS[kind], "date", "reason"))
    try:
        date = datetime.date.fromisoformat(str(table.get("date")))
    except ValueError:
        raise UsageError("it needs the `date` up to which it holds, such as 2030-01-31") from None
    if type(table.get("seed")) is int:
        table = table | {"seed": str(table["seed"])}
    keys = {key: sorted(_strings(table, key)) for key in _RULINGS[kind] if key in table}
    for key, find in (("generation", find_generation), ("target", find_target)):
        if key in keys:
            keys[key] = [find(name).name for name in keys[key]]
    for key, legal in _CHOICES.items():
        if wrong := [value for value in keys.get(key, ()) if value not in legal]:
            raise unknown(key, wrong[0], legal)
    if wrong := [v for v in keys.get("torch", ()) if not re.fullmatch(r"\d+\.\d+( nightly)?", v)]:
        raise UsageError(f'`torch` is a line, such as "2.13" or "2.17 nightly", not {wrong[0]!r}')
    return Ruling(kind=kind, reason=reason, date=date.isoformat(), keys=keys)


def _reason(table: dict[str, Any], keys: Collection[str]) -> str:
    for key in table:
        if key not in keys:
            raise unknown("key", key, keys)
    reason = table.get("reason")
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError("every entry needs a `reason`")
    return " ".join(reason.split())


def _strings(table: dict[str, Any], key: str) -> frozenset[str]:
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not values or not all(isinstance(value, str) for value in values):
        raise UsageError(f"`{key}` must be a string or a list of strings, not {table[key]!r}")
    return frozenset(values)


def _versions(ranges: object) -> dict[str, SpecifierSet]:
    try:
        if isinstance(ranges, dict) and all(isinstance(text, str) for text in ranges.values()):
            return {name: SpecifierSet(text) for name, text in ranges.items()}
    except InvalidSpecifier:
        pass
    raise UsageError(f'`versions` must look like {{ torch = ">=2.12,<2.14" }}, not {ranges!r}')


def _pattern(text: Any) -> re.Pattern[str]:
    try:
        return re.compile(text, re.DOTALL)
    except (re.error, TypeError) as error:
        raise UsageError(f"`match` must be a regular expression, not {text!r}: {error}") from None
