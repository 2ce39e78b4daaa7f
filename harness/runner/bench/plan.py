"""From a benchmark's options to its cells. All bad input stops here."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from quantcheck.harness.ops import OPS
from quantcheck.harness.ops.dimensions import EXPERTS
from quantcheck.harness.ops.routing import SMALLEST_GROUP
from quantcheck.harness.results.records import BENCH, Manifest, Outcome, Request, Row
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.session import new_manifest
from quantcheck.harness.spec.axes import BASE, DYNAMO_MODES, NO_FALLBACK, STATIC, Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.recipes import RECIPES, Recipe
from quantcheck.harness.spec.subject import find_implementation
from quantcheck.harness.spec.workloads import (
    BASELINE,
    GROUPED,
    LINEAR,
    MODELS,
    PASSES,
    Workload,
    parse,
    sweep,
)

# The faster counts: torch's bfloat16 is dozens of times slower on a CPU with no instruction for it.
_BASELINE_SUBJECTS = ("reference", "torch")
_QUICK_RECIPES = ("fp8_current", "fp8_rowwise", "mxfp8")


class NothingToTimeError(UsageError):
    pass


@dataclass(frozen=True, kw_only=True)
class Options:
    subject: Sequence[str] = ()
    op: Sequence[str] = ()
    recipe: Sequence[str] = ()
    mode: Sequence[str] = ()
    model: Sequence[str] = ()
    shape: Sequence[str] = ()
    tokens: Sequence[int] = ()
    passes: Sequence[str] = ()
    expect: Sequence[str] = ()
    tier: str = "quick"
    rounds: int = 15
    threads: int = 1
    timeout: float = Request.timeout
    out: Path | None = None
    require_device: str | None = None


class Plan(NamedTuple):
    manifest: Manifest
    planner: Planner
    skips: list[Row]
    jobs: dict[Workload, list[Cell]]


def plan(options: Options) -> Plan:
    axes = {name: getattr(options, name) for name in ("subject", "op", "recipe", "mode")}
    request = Request(
        axes=axes, tier=options.tier, expect=list(options.expect), timeout=options.timeout
    )
    named = Planner(request, imports=False)
    for axis, legal in (("op", (LINEAR, GROUPED)), ("mode", DYNAMO_MODES)):
        if wrong := [value for value in axes[axis] if value not in legal]:
            raise UsageError(f"bench has no {axis} {wrong[0]}. Choose from: {', '.join(legal)}.")
    sources = {name: loaded.source for name, loaded in named.subjects.items()}
    sources |= {name: sources.get(name, name) for name in _BASELINE_SUBJECTS}
    planner = Planner(replace(request, axes=axes | {"subject": [*sources.values()]}), imports=False)
    generation = GENERATIONS[planner.environment().generation]
    workloads = _workloads(options, on_gpu=generation.is_gpu)
    candidates = list(_candidates(options, named, on_gpu=generation.is_gpu))
    skips, jobs, asked_for = [], defaultdict[Workload, list[Cell]](list), False
    for workload, (subject, recipe, mode) in itertools.product(workloads, candidates):
        cell = Cell(subject, workload.op, recipe, mode, STATIC.name, NO_FALLBACK, workload.name)
        found = find_implementation(planner.subjects[subject].subject, workload.op, recipe)
        reason = planner.plan(cell._replace(variant=BASE), generation).skip
        if found and found.fixed_weights and workload.trains:
            reason = reason or "with fixed weights it has no backward pass"
        if not (reason := reason or _misfit(workload, planner.recipes[recipe])):
            jobs[workload].append(cell)
            asked_for |= subject in named.subjects and recipe in (options.recipe or [recipe])
        elif found or recipe in options.recipe:
            skips.append(Row(cell=cell, outcome=Outcome.SKIPPED, reason=reason))
    if not asked_for:
        reasons = "; ".join(dict.fromkeys(row.reason for row in skips))
        raise NothingToTimeError(f"nothing can be timed: {reasons or 'no subject has these ops'}")
    manifest = new_manifest(planner, itertools.chain(*jobs.values(), (row.cell for row in skips)))
    chosen = {**manifest.request.axes, "variant": [workload.name for workload in workloads]}
    manifest = replace(manifest, kind=BENCH, request=replace(manifest.request, axes=chosen))
    return Plan(manifest, planner, skips, jobs)


def _candidates(
    options: Options, named: Planner, *, on_gpu: bool
) -> Iterator[tuple[str, str, str]]:
    quick, subjects = options.tier == "quick", list(named.subjects)
    own = [name for name in named.recipes if name not in RECIPES]
    recipes = options.recipe or [*(_QUICK_RECIPES if quick else RECIPES), *own]
    modes = options.mode or (["eager"] if quick and not on_gpu else ["eager", "default"])
    baselines = itertools.product(_BASELINE_SUBJECTS, [BASELINE], modes)
    yield from dict.fromkeys(
        [*baselines, *itertools.product(subjects, [BASELINE, *recipes], modes)]
    )


def _workloads(options: Options, *, on_gpu: bool) -> list[Workload]:
    if options.shape and options.tokens and not options.model:
        raise UsageError("--tokens is for a --model: a --shape has its own")
    passes, ops = options.passes or PASSES, options.op or [LINEAR]
    workloads = [
        workload for text in options.shape for op in ops for workload in parse(text, op, passes)
    ]
    models, quick = options.model or ([] if workloads else list(MODELS)), options.tier == "quick"
    swept = sweep(models, options.tokens, options.passes, on_gpu=on_gpu, quick=quick)
    workloads += [workload for workload in swept if not options.op or workload.op in options.op]
    return list(dict.fromkeys(workloads))


def _misfit(workload: Workload, recipe: Recipe) -> str | None:
    name, groups = recipe.name, OPS[workload.op].defaults.get(EXPERTS.key)
    if workload.trains and not recipe.trainable:
        return f"{name} has no backward pass"
    if recipe.stateful and not workload.trains:
        return f"{name} gets its scales from training steps"
    unit = recipe.alignment
    rows = groups * max(SMALLEST_GROUP, recipe.input.block[1]) if groups else unit
    if any(size % unit for size in workload.sizes) or workload.tokens % rows:
        return f"{name} needs features in multiples of {unit}, and tokens in multiples of {rows}"
    return None
