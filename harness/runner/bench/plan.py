"""From a benchmark's options to its cells. All bad input stops here."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from quantcheck.harness.ops.base import Op
from quantcheck.harness.ops.dimensions import EXPERTS
from quantcheck.harness.ops.routing import SMALLEST_GROUP
from quantcheck.harness.results.records import BENCH, Manifest, Outcome, Request, Row
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.session import new_manifest
from quantcheck.harness.spec.axes import BASE, EAGER, MODES, NO_FALLBACK, STATIC, Cell
from quantcheck.harness.spec.errors import UsageError, unknown
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.models import USUAL_MODELS, find_model
from quantcheck.harness.spec.recipes import RECIPES, Recipe
from quantcheck.harness.spec.subject import find_implementation
from quantcheck.harness.spec.workloads import (
    BASELINE,
    DECODE,
    LINEAR,
    TORCH_SUBJECTS,
    USUAL_OPS,
    Workload,
    parse,
    sweep,
)

# The faster counts: torch's bfloat16 is dozens of times slower on a CPU with no instruction for it.
_BASELINE_SUBJECTS = ("reference", *TORCH_SUBJECTS)
_SPARE_SIZE = 128  # of a declared op's dimensions, after the tokens and the features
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
    variant: Sequence[str] = ()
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
    ops = {name: named.op(next(iter(named.subjects)), name) for name in options.op or USUAL_OPS}
    legal = list(dict.fromkeys(mode for op in ops.values() for mode in op.modes))
    if wrong := [mode for mode in options.mode if mode not in legal]:
        raise UsageError(f"these ops have no mode {wrong[0]}. Choose from: {', '.join(legal)}.")
    sources = {name: loaded.source for name, loaded in named.subjects.items()}
    sources |= {name: sources.get(name, name) for name in _BASELINE_SUBJECTS}
    planner = Planner(replace(request, axes=axes | {"subject": [*sources.values()]}), imports=False)
    generation = GENERATIONS[planner.environment().generation]
    workloads = _workloads(options, ops, on_gpu=generation.is_gpu)
    candidates = {
        n: _candidates(options, named, op, on_gpu=generation.is_gpu) for n, op in ops.items()
    }
    skips, jobs, asked_for = [], defaultdict[Workload, list[Cell]](list), False
    pairs = ((workload, each) for workload in workloads for each in candidates[workload.op])
    for workload, (subject, recipe, mode) in pairs:
        op = ops[workload.op]
        cell = Cell(subject, workload.op, recipe, mode, STATIC.name, NO_FALLBACK, workload.name)
        found = find_implementation(planner.subjects[subject].subject, workload.op, recipe)
        # A subject need not declare that a training step may go without its probes.
        variant = workload.variant or (DECODE if workload.passes == DECODE else BASE)
        reason = planner.plan(cell._replace(variant=variant), generation).skip
        if found and found.fixed_weights and workload.trains:
            reason = reason or "with fixed weights it has no backward pass"
        if not (reason := reason or _misfit(op, workload, planner.recipes[recipe])):
            jobs[workload].append(cell)
            if op.graph_pass and MODES[mode].inductor and subject not in TORCH_SUBJECTS:
                jobs[workload].append(cell._replace(variant=workload._replace(unfused=True).name))
            asked_for |= subject in named.subjects and recipe in (options.recipe or [recipe])
        elif found or (subject in named.subjects and recipe in options.recipe):
            skips.append(Row(cell=cell, outcome=Outcome.SKIPPED, reason=reason))
    if not asked_for:
        reasons = "; ".join(dict.fromkeys(row.reason for row in skips))
        raise NothingToTimeError(f"nothing can be timed: {reasons or 'no subject has these ops'}")
    manifest = new_manifest(planner, itertools.chain(*jobs.values(), (row.cell for row in skips)))
    names = [each.name for each in workloads] + [c.variant for c in itertools.chain(*jobs.values())]
    chosen = {**manifest.request.axes, "variant": [*dict.fromkeys(names)]}
    manifest = replace(manifest, kind=BENCH, request=replace(manifest.request, axes=chosen))
    return Plan(manifest, planner, skips, jobs)


def _candidates(
    options: Options, named: Planner, op: Op, *, on_gpu: bool
) -> list[tuple[str, str, str]]:
    """Beside those asked for: the baselines, and what torch offers in the same recipes."""
    quick = options.tier == "quick"
    built_in = [
        name
        for name in dict.fromkeys([*_QUICK_RECIPES, *RECIPES])
        if name != BASELINE
        and any(
            find_implementation(each.subject, op.name, name) for each in named.subjects.values()
        )
    ]
    own = [name for name in named.recipes if name not in RECIPES]
    recipes = options.recipe or [*built_in[: len(_QUICK_RECIPES) if quick else None], *own]
    compiled = next(mode for mode in op.modes if MODES[mode].inductor)
    usual = [EAGER.name] * (not op.needs_a_pass) + [compiled]
    modes = [mode for mode in options.mode if mode in op.modes]
    is_short = quick and not on_gpu and not op.graph_pass  # which needs the compiler
    modes = modes if options.mode else usual[: 1 if is_short else None]
    plain = [BASELINE] * op.has_baseline
    baselines = itertools.product(_BASELINE_SUBJECTS, plain, modes)
    asked = itertools.product([*named.subjects, *TORCH_SUBJECTS], [*plain, *recipes], modes)
    return list(dict.fromkeys([*baselines, *asked]))


def _workloads(options: Options, ops: Mapping[str, Op], *, on_gpu: bool) -> list[Workload]:
    if options.shape and options.tokens and not options.model:
        raise UsageError("--tokens is for a --model: a --shape has its own")
    passes = {
        name: [each for each in op.passes if each in (options.passes or op.passes)]
        for name, op in ops.items()
    }
    takers = [ops[name] for name in options.op or [LINEAR]]
    workloads = [each for text in options.shape for each in _at_shape(text, takers, passes)]
    quick = options.tier == "quick"
    for model in map(find_model, options.model or (() if options.shape else USUAL_MODELS)):
        for name, op in ops.items():
            swept = sweep(
                model,
                name,
                passes[name],
                options.tokens,
                on_gpu=on_gpu,
                quick=quick,
                trains_on_few=bool(options.passes or (options.tokens and len(op.passes) == 1)),
            )
            spare = (_SPARE_SIZE,) * len(_needed(op))
            workloads += [w._replace(sizes=w.sizes + spare[len(w.sizes) :]) for w in swept]
    if not workloads:
        raise NothingToTimeError(
            f"nothing can be timed: no layer has {' or '.join(ops)} in these passes"
        )
    for name in {*options.variant, *(each.variant for each in workloads)} - {""}:
        if name not in (known := [BASE, *(v for op in ops.values() for v in op.timed_variants)]):
            raise unknown("variant to time", name, list(dict.fromkeys(known)))
    changed = (
        each._replace(variant="" if name == BASE else name, unfused=False)
        for each in workloads
        for name in options.variant or [each.variant or BASE]
        if name == BASE or (name in ops[each.op].timed_variants and each.passes != DECODE)
    )
    return list(dict.fromkeys(changed))


def _at_shape(text: str, ops: Sequence[Op], passes: Mapping[str, Sequence[str]]) -> list[Workload]:
    """For each op that has so many dimensions."""
    count = len(parse(text)[0].sizes)
    fitting = [op for op in ops if len(_needed(op)) <= count <= len(op.timed_dims)]
    if not fitting:
        names = " x ".join(_needed(ops[0]))
        raise UsageError(f"a shape of {ops[0].name} is {names}, and not {text!r}")
    found = ((op, each) for op in fitting for each in parse(text, op.name, passes[op.name]))
    return [each for op, each in found if each.passes in op.passes]


def _needed(op: Op) -> list[str]:
    return [each.name for each in op.timed_dims if each.name != EXPERTS.name]


def _misfit(op: Op, workload: Workload, recipe: Recipe) -> str | None:
    name = recipe.name
    if workload.trains and not recipe.trainable:
        return f"{name} has no backward pass"
    if recipe.stateful and not workload.trains:
        return f"{name} gets its scales from training steps"
    if not op.is_a_layer:
        return None  # its own process asks the op
    sizes = dict(zip((each.key for each in op.dims), workload.sizes, strict=False))
    unit, groups = recipe.alignment, sizes.pop(EXPERTS.key, op.defaults.get(EXPERTS.key))
    rows = groups * max(SMALLEST_GROUP, recipe.input.block[1]) if groups else unit
    if any(size % unit for size in sizes.values()) or workload.tokens % rows:
        return f"{name} needs features in multiples of {unit}, and tokens in multiples of {rows}"
    return None
