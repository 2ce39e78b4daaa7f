"""From a request to its cells, each with what is expected of it. All bad input stops here."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.checks import CHECK_NAMES
from harness.environment import library_version
from harness.errors import UsageError, unknown
from harness.expectations import Entry, load_expectations
from harness.loading import BUILT_IN, DEFAULT_SUBJECTS, LoadedSubject, load_subject
from harness.matrix import AXIS_VALUES, full_tier, quick_tier
from harness.ops import OPS
from harness.results.records import Request
from harness.spec.axes import NO_FALLBACK, TIERS, Cell
from harness.spec.fallbacks import FALLBACKS
from harness.spec.generations import DEFAULT_TARGET, Generation, find_target
from harness.spec.recipes import RECIPES
from harness.subject import Implementation, find_implementation


@dataclass(frozen=True)
class PlannedCell:
    cell: Cell
    implementation: Implementation | None
    skip: str | None
    entries: Sequence[Entry]
    lacks_hardware: bool  # that is why it is skipped, so it can still be built for a target
    emulated: bool  # its GEMM has no hardware on this generation


class Planner:
    def __init__(self, request: Request) -> None:
        if not 0 < request.timeout < 10**6:
            raise UsageError(f"--timeout must be a number of seconds, not {request.timeout}")
        self.named = {
            axis: tuple(dict.fromkeys(request.axes[axis]))
            for axis in AXIS_VALUES
            if request.axes.get(axis)
        }
        for axis, values in self.named.items():
            for value in values:
                if value not in AXIS_VALUES[axis]:
                    raise unknown(f"--{axis}", value, AXIS_VALUES[axis])
        self.tier = request.tier or ("full" if self.named else "quick")
        if self.tier not in TIERS:
            raise unknown("--tier", self.tier, TIERS)
        self._shard = request.shard
        self._targets = list(dict.fromkeys(map(find_target, request.targets)))
        self._given = [entry for path in request.expect for entry in _load(Path(path))]
        self.subjects = _load_subjects(request.axes.get("subject") or DEFAULT_SUBJECTS)
        self._own = {
            name: _load(loaded.subject.expectations) if loaded.subject.expectations else []
            for name, loaded in self.subjects.items()
        }
        self._version_of = functools.cache(library_version)

    def cells(self, generation: Generation) -> list[Cell]:
        tier = quick_tier if self.tier == "quick" else full_tier
        cells = [
            cell
            for loaded in self.subjects.values()
            for cell in tier(loaded.subject, self.named, on_gpu=generation.is_gpu)
        ]
        # Neighbours then share inputs and verdicts, which a worker caches.
        ops, recipes = list(OPS), list(RECIPES)
        cells.sort(key=lambda cell: (ops.index(cell.op), recipes.index(cell.recipe)))
        if self._shard is None:
            return cells
        # Skips are dealt out last, so that every shard gets its share of the work.
        index, count = self._shard
        dealt = sorted(cells, key=lambda cell: self._cannot_run(cell) is not None)
        own = set(dealt[index - 1 :: count])
        return [cell for cell in cells if cell in own]

    def _cannot_run(self, cell: Cell) -> str | None:
        """By the subject's declarations alone, which are the same on every machine."""
        loaded = replace(self.subjects[cell.subject], absent=())
        return _unsupported(cell, loaded, find_implementation(loaded.subject, cell.op, cell.recipe))

    def plan(self, cell: Cell, generation: Generation) -> PlannedCell:
        loaded = self.subjects[cell.subject]
        implementation = find_implementation(loaded.subject, cell.op, cell.recipe)
        entries = [
            entry
            for entry in (*self._own[cell.subject], *self._given)
            if entry.names(cell) and entry.holds_on(generation.name, self._version_of)
        ]
        emulated = OPS[cell.op].has_gemm and not generation.has_gemm(RECIPES[cell.recipe])
        skips = (entry.reason for entry in entries if entry.kind == "skip" and not entry.checks)
        skip = _unsupported(cell, loaded, implementation) or next(skips, None)
        needed = emulated and implementation is not None and not implementation.emulates
        lack = None if skip else generation.lacks(RECIPES[cell.recipe], needed=needed)
        return PlannedCell(cell, implementation, skip or lack, entries, bool(lack), emulated)

    def targets(self, generation: Generation) -> list[Generation]:
        return self._targets or ([] if generation.is_gpu else [DEFAULT_TARGET])

    def unmatched_entries(self, selected: Sequence[Cell]) -> list[str]:
        """Entries that can never apply: to no cell of the full matrix, on any generation."""
        implemented = {
            name: [
                cell
                for cell in (*full_tier(loaded.subject, {}, on_gpu=True), *selected)
                if cell.subject == name
                and find_implementation(loaded.subject, cell.op, cell.recipe)
            ]
            for name, loaded in self.subjects.items()
        }
        everything = [cell for cells in implemented.values() for cell in cells]
        # One file may serve several subjects, of which this run has only some.
        given = [entry for entry in self._given if not self._is_for_another_subject(entry)]
        scopes = [(entry, everything) for entry in given] + [
            (entry, implemented[name])
            for name, entries in self._own.items()
            for entry in entries
            if not self.subjects[name].absent
        ]
        messages = []
        for entry, cells in scopes:
            if not any(map(entry.names, cells)):
                messages.append(
                    f"{entry.origin} matches no cell of the full matrix: {entry.reason}"
                )
            elif absent := [name for name in entry.versions if self._version_of(name) is None]:
                messages.append(f"{entry.origin} matches no cell: {absent[0]} is not installed")
        return messages

    def _is_for_another_subject(self, entry: Entry) -> bool:
        names = entry.axes.get("subject", frozenset())
        return bool(names) and names <= BUILT_IN.keys() - self.subjects.keys()

    @property
    def libraries(self) -> list[str]:
        return [name for loaded in self.subjects.values() for name in loaded.subject.requires]


def _load(path: Path) -> list[Entry]:
    return load_expectations(path, {**AXIS_VALUES, "check": CHECK_NAMES})


def _load_subjects(sources: Sequence[str]) -> Mapping[str, LoadedSubject]:
    subjects: dict[str, LoadedSubject] = {}
    for loaded in map(load_subject, sources):
        earlier = subjects.setdefault(loaded.subject.name, loaded)
        if earlier.subject is not loaded.subject:
            raise UsageError(
                f"subjects {earlier.source} and {loaded.source} are both named "
                f"{loaded.subject.name!r}: rename one"
            )
    return subjects


def _unsupported(cell: Cell, loaded: LoadedSubject, found: Implementation | None) -> str | None:
    variant = OPS[cell.op].variants.get(cell.variant)
    if loaded.absent:
        return f"{loaded.absent[0]} is not installed"
    if cell.recipe not in OPS[cell.op].recipes:
        return f"{cell.op} has no recipe {cell.recipe}"
    if cell.mode not in OPS[cell.op].modes:
        return f"{cell.op} has no mode {cell.mode}"
    if found is None:
        return f"{cell.subject} does not implement {cell.op} in this recipe"
    if variant is None or not OPS[cell.op].has_variant(RECIPES[cell.recipe], variant):
        return f"{cell.op} in {cell.recipe} has no variant {cell.variant}"
    if cell.fallback != NO_FALLBACK and not (
        OPS[cell.op].has_fallback(cell.fallback, variant)
        and FALLBACKS[cell.fallback].applies_to(RECIPES[cell.recipe], cell.variant)
    ):
        return (
            f"{cell.op} in {cell.recipe}, variant {cell.variant}, has no fallback {cell.fallback}"
        )
    if cell.variant not in found.variants:
        return f"{cell.subject} does not declare this variant"
    if cell.fallback not in found.fallbacks:
        return f"{cell.subject} does not declare this fallback"
    return None
