"""From a request to its cells, each with what is expected of it. All bad input stops here."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.judge.checks import CHECK_NAMES
from quantcheck.harness.ops import OPS, ops_of
from quantcheck.harness.ops.base import Op
from quantcheck.harness.ops.user_shapes import dimensions_of
from quantcheck.harness.ops.variants import PAST_INT32
from quantcheck.harness.results.expectations import Entry, load_expectations, load_rulings
from quantcheck.harness.results.limits import CELLS
from quantcheck.harness.results.records import ACCEPT, Environment, Request
from quantcheck.harness.runner.machine import detect, library_version
from quantcheck.harness.runner.plan.coverage import Gap, find_gap, unasked_for
from quantcheck.harness.runner.plan.subjects import (
    BUILT_IN,
    DEFAULT_SUBJECTS,
    LoadedSubject,
    load_subject,
    read_declarations,
)
from quantcheck.harness.runner.plan.tiers import (
    Named,
    axis_values,
    full_tier,
    quick_tier,
    smoke_tier,
)
from quantcheck.harness.spec.axes import AXES, TIERS, Cell
from quantcheck.harness.spec.errors import Unsupported, UsageError, unknown
from quantcheck.harness.spec.generations import (
    DEFAULT_TARGET,
    NO_TARGET,
    Generation,
    find_target,
    plain_name,
)
from quantcheck.harness.spec.parallelism import RANK_COUNTS
from quantcheck.harness.spec.recipes import RECIPES, Recipe
from quantcheck.harness.spec.shapes import parse_shape
from quantcheck.harness.spec.subject import Implementation, Subject, find_implementation, recipes_of


@dataclass(frozen=True)
class PlannedCell:
    cell: Cell
    implementation: Implementation | None
    skip: str | None
    entries: Sequence[Entry]
    lacks_hardware: bool  # that is why it is skipped, so it can still be built for a target
    emulated: bool  # its GEMM has no hardware on this generation


class Planner:
    def __init__(
        self,
        request: Request,
        subjects: Sequence[str | Subject] = (),
        *,
        imports: bool = True,
        declared: Sequence[LoadedSubject] = (),
    ) -> None:
        """`subjects` stand in for those of the request, and so do any that are `declared` already.

        Unless it `imports` them, it holds only their declarations. It can then be pickled, and
        must `load` a subject before it can give a config for it.
        """
        if not 0 < request.timeout < 10**6:
            raise UsageError(f"--timeout must be a number of seconds, not {request.timeout}")
        if not 0 <= request.seed < 10**6:
            raise UsageError(f"--seed must be from 0 to 999999, not {request.seed}")
        if request.ranks not in RANK_COUNTS:
            raise unknown("--ranks", str(request.ranks), list(map(str, RANK_COUNTS)))
        self.request, self._imported = request, imports and not declared
        self.named = {
            axis: tuple(dict.fromkeys(request.axes[axis]))
            for axis in AXES[1:]
            if request.axes.get(axis)
        }
        self._listed = list(dict.fromkeys(map(Cell.from_id, request.cells)))
        if self._listed and (self.named or request.tier in TIERS[:-1]):
            raise UsageError("--cell names whole cells, so it takes no tier and no other axis")
        self.tier = request.tier or ("full" if self.named or self._listed else "quick")
        if self.tier not in TIERS:
            raise unknown("--tier", self.tier, TIERS)
        wanted = [name for name in request.targets if plain_name(name) != NO_TARGET]
        if wanted and len(wanted) < len(request.targets):
            raise UsageError(f"--target {NO_TARGET} turns targets off, so it takes no other")
        self._targets = list(dict.fromkeys(map(find_target, wanted)))
        self.own_shapes = list(dict.fromkeys(map(parse_shape, request.own_shapes)))
        owners = [cell.subject for cell in self._listed]
        named = request.axes.get("subject") or [*dict.fromkeys(owners)]
        sources = named or DEFAULT_SUBJECTS
        self.subjects = _by_name(
            declared
            or (map(load_subject, subjects or sources) if imports else read_declarations(sources))
        )
        # A default subject need not have the ops or the recipes that were asked for.
        self._all_must_run = bool(named or not self.named)
        self.recipes = _all_recipes(self.subjects)
        values = axis_values(self._all)
        self._check_selection(values)
        self._check_shapes()
        load = functools.partial(load_expectations, vocabulary={**values, "check": CHECK_NAMES})
        self._given = [entry for path in request.expect for entry in load(Path(path))]
        self._own = {
            name: load(loaded.subject.expectations) if loaded.subject.expectations else []
            for name, loaded in self.subjects.items()
        }
        self.rulings = [ruling for path in request.expect for ruling in load_rulings(Path(path))]
        for subject in self._all:
            for ruling in load_rulings(subject.expectations) if subject.expectations else ():
                own = {"subject": [subject.name]} if ruling.kind == ACCEPT else {}
                self.rulings.append(replace(ruling, keys={**ruling.keys, **own}))
        self._versions: dict[str, str | None] = {}

    @property
    def skip_reasons(self) -> list[str]:
        entries = (entry for own in (self._given, *self._own.values()) for entry in own)
        return list(dict.fromkeys(entry.reason for entry in entries if entry.kind == "skip"))

    @property
    def _all(self) -> list[Subject]:
        return [loaded.subject for loaded in self.subjects.values()]

    def op(self, subject: str, name: str) -> Op:
        """The subject's own of that name, or else any other's."""
        return OPS.get(name) or ops_of(*self._all, self.subjects[subject].subject)[name]

    def load(self, name: str) -> None:
        if self._imported:
            return
        declared = self.subjects[name]
        subject = load_subject(declared.fetch or declared.source).subject
        self.subjects[name] = replace(declared, subject=subject)
        self.recipes |= recipes_of(subject)

    def _version_of(self, name: str, subject: str | None = None) -> str | None:
        """As that subject's import found it, or else any subject's."""
        subjects = [self.subjects[subject]] if subject else self.subjects.values()
        if name not in self._versions:
            self._versions[name] = library_version(name)
        found = (loaded.versions.get(name) for loaded in subjects)
        return next(filter(None, found), self._versions[name])

    def _check_selection(self, legal: Named) -> None:
        values: Sequence[str]
        for axis, values in self.named.items():
            for value in values:
                if value not in legal[axis]:
                    raise unknown(f"--{axis}", value, legal[axis])
        for cell in self._listed:
            for axis, values in {"subject": tuple(self.subjects), **legal}.items():
                if getattr(cell, axis) not in values:
                    raise UsageError(f"{cell.id}: {unknown(axis, getattr(cell, axis), values)}")

    def _check_shapes(self) -> None:
        named = self.named.get("op") or [cell.op for cell in self._listed]
        ops = [op for name, op in ops_of(*self._all).items() if name in named or not named]
        for shape in self.own_shapes:
            reasons = []
            for op in ops:
                try:
                    if (most := len(dimensions_of(op, shape))) < len(shape.sizes):
                        raise Unsupported(f"{op.name} takes only {most} sizes without names")
                except Unsupported as reason:
                    reasons.append(str(reason))
            if len(reasons) == len(ops):
                raise UsageError(f"no op takes --shape {shape.text}: {'; '.join(reasons)}")

    def cells(self, generation: Generation) -> list[Cell]:
        selection = self._selection(generation)
        return [cell for cell in self._of_this_shard(selection) if selection[cell]]

    def undeclared_cells(self, generation: Generation) -> list[Cell]:
        """Those that `cells` would have too, if their subjects declared them."""
        selection = self._selection(generation)
        return [cell for cell in self._of_this_shard(selection) if not selection[cell]]

    def must_judge(self, generation: Generation) -> list[str]:
        """The subjects for which nothing but skips is an error.

        A shard may rightly get only a subject's skips, unless it has its first cell that runs.
        """
        selection, first = self._selection(generation), dict[str, Cell]()
        planned = [cell for cell in selection if selection[cell]]
        for cell in sorted(planned, key=lambda cell: bool(self.plan(cell, generation).skip)):
            first.setdefault(cell.subject, cell)
        own = set(self._of_this_shard(selection))
        return [name for name, cell in first.items() if cell in own and self._all_must_run]

    def _selection(self, generation: Generation) -> dict[Cell, bool]:
        """With whether each is planned."""
        tier = dict(zip(TIERS, (smoke_tier, quick_tier, full_tier), strict=True))[self.tier]
        cells = self._listed[:] or [
            cell
            for loaded in self.subjects.values()
            for cell in tier(loaded.subject, self.named, on_gpu=generation.is_gpu, others=self._all)
        ]
        if len(cells) > CELLS:
            raise UsageError(f"the selection has {len(cells)} cells, and the limit is {CELLS}")
        # Neighbours then share inputs and verdicts, which a worker caches.
        ops, recipes = list(ops_of(*self._all)), list(self.recipes)
        cells.sort(key=lambda cell: (ops.index(cell.op), recipes.index(cell.recipe)))
        gaps = {cell: self._gap(cell) for cell in cells}
        left_out = set() if self._listed else unasked_for(gaps, self.named)
        return {cell: cell not in left_out for cell in cells}

    def _of_this_shard(self, cells: Collection[Cell]) -> Collection[Cell]:
        if self.request.shard is None:
            return cells
        # Skips are dealt out last, so that every shard gets its share of the work.
        index, count = self.request.shard
        dealt = sorted(cells, key=lambda cell: not self.is_declared(cell))
        own = set(dealt[index - 1 :: count])
        return [cell for cell in cells if cell in own]

    def is_declared(self, cell: Cell) -> bool:
        """By the subject's declarations alone, which are the same on every machine."""
        return self._gap(cell) is None

    def _gap(self, cell: Cell) -> Gap | None:
        subject, op = self.subjects[cell.subject].subject, self.op(cell.subject, cell.op)
        return find_gap(cell, subject, op, self.recipes[cell.recipe])

    def plan(self, cell: Cell, generation: Generation) -> PlannedCell:
        loaded = self.subjects[cell.subject]
        implementation = find_implementation(loaded.subject, cell.op, cell.recipe)
        version_of = functools.partial(self._version_of, subject=cell.subject)
        entries = [
            entry
            for entry in (*self._own[cell.subject], *self._given)
            if entry.names(cell) and entry.holds_on(generation.name, version_of)
        ]
        recipe = self.recipes[cell.recipe]
        emulated = self.op(cell.subject, cell.op).has_gemm and not generation.has_gemm(recipe)
        skips = (entry.reason for entry in entries if entry.kind == "skip" and not entry.checks)
        skip = gap.reason if (gap := self._gap(cell)) else next(skips, None)
        if loaded.absent:
            skip = f"{loaded.absent[0]} is not installed"
        if cell.variant == PAST_INT32.name and not generation.is_gpu:
            skip = skip or "tensors of more than 2³¹ elements need a GPU"
        needed = emulated and implementation is not None and not implementation.emulates
        lack = None if skip else generation.lacks(recipe, needed=needed)
        if (ranks := self.ranks_of(cell)) > 1:  # which are built for no other GPU
            if generation.is_gpu and (gpus := torch.cuda.device_count()) < ranks:
                lack = f"its {ranks} ranks need a GPU each, and {gpus} are visible"
            skip, lack = skip or lack, None
        return PlannedCell(cell, implementation, skip or lack, entries, bool(lack), emulated)

    def ranks_of(self, cell: Cell) -> int:
        variant = self.op(cell.subject, cell.op).variants.get(cell.variant)
        return self.request.ranks if variant and variant.parallelism else 1

    def config(self, cell: Cell, device: torch.device, generation: Generation) -> CellConfig:
        found = find_implementation(self.subjects[cell.subject].subject, cell.op, cell.recipe)
        assert found is not None
        recipe = self.recipes[cell.recipe]
        targets = self.targets(generation) if self.ranks_of(cell) == 1 else []
        return CellConfig(
            cell,
            self.op(cell.subject, cell.op),
            recipe,
            found.build,
            device,
            generation,
            targets,
            found.emulates,
            self.request.seed,
            found.fixed_weights,
            self.own_shapes,
            rank_count=self.request.ranks,
        )

    def targets(self, generation: Generation) -> list[Generation]:
        return self._targets if self.request.targets or generation.is_gpu else [DEFAULT_TARGET]

    def unmatched_entries(self, selected: Sequence[Cell]) -> list[str]:
        """Entries that can never apply: to no cell of the full matrix, on any generation."""
        if not self._given and not any(self._own.values()):
            return []
        implemented = {
            name: [
                cell
                for named in ({}, {"variant": [PAST_INT32.name]})
                for cell in (*full_tier(loaded.subject, named, on_gpu=True), *selected)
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

    def environment(self) -> Environment:
        """This machine, with the versions of what the subjects require."""
        names = [name for loaded in self.subjects.values() for name in loaded.subject.requires]
        versions = {name: version for name in names if (version := self._version_of(name))}
        found = detect(names)
        return replace(found, versions={**found.versions, **versions})


def _all_recipes(subjects: Mapping[str, LoadedSubject]) -> dict[str, Recipe]:
    recipes = dict(RECIPES)
    for loaded in subjects.values():
        for name, recipe in recipes_of(loaded.subject).items():
            if recipes.setdefault(name, recipe) != recipe:
                raise UsageError(f"two subjects declare unlike recipes named {name!r}: rename one")
    return recipes


def _by_name(found: Iterable[LoadedSubject]) -> dict[str, LoadedSubject]:
    subjects: dict[str, LoadedSubject] = {}
    for loaded in found:
        earlier = subjects.setdefault(loaded.subject.name, loaded)
        if earlier.subject is not loaded.subject:
            raise UsageError(
                f"subjects {earlier.source} and {loaded.source} are both named "
                f"{loaded.subject.name!r}: rename one"
            )
    return subjects
