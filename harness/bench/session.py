"""A benchmark from start to end, in the controlling process."""

import datetime
import itertools
import multiprocessing
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness import environment as machine
from harness.bench import worker
from harness.bench.problem import group_count
from harness.bench.shapes import GROUPED, LINEAR, MODELS, Shape, parse, sweep
from harness.errors import UsageError
from harness.locks import holding_devices
from harness.plan import Planner
from harness.report.console import ConsoleReport
from harness.results.records import BENCH, Evidence, Manifest, Outcome, Request, Row
from harness.results.store import Run, RunWriter, load_run
from harness.runner.session import exit_status, fresh_folder
from harness.spec.axes import BASE, DYNAMO_MODES, NO_FALLBACK, STATIC, Cell
from harness.spec.generations import GENERATIONS
from harness.spec.recipes import RECIPES
from harness.subject import find_implementation

BASELINE = "bf16"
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


def run_bench(options: Options, command: str) -> int:
    """Returns the exit status."""
    if options.require_device:
        machine.require_device(machine.detect(), options.require_device)
    started = datetime.datetime.now(datetime.UTC)
    manifest, skips, jobs = _plan(options, started)
    console, folder = ConsoleReport(command), options.out or fresh_folder(started)
    writer = RunWriter(folder)
    try:
        earlier = writer.set_aside_earlier_run()
        writer.write_manifest(manifest)
        writer.append(*skips)
        console.opening(manifest, len(manifest.cells), earlier)
        with holding_devices(manifest.environment, alone=True):
            console.start_progress(len(manifest.cells) - len(skips))
            for row in _measured(manifest, jobs, options):
                writer.append(row)
                console.advance(row)
        run = load_run(folder)
        console.stop_progress()
        console.closing_bench(run, _save_plots(run, folder))
    finally:
        console.stop_progress()
        writer.close()
    return exit_status(run)


def _save_plots(run: Run, folder: Path) -> list[Path]:
    from harness.report.bench_plots import save_plots

    return save_plots(run.rows, run.manifest.environment, folder / "plots")


def _plan(
    options: Options, started: datetime.datetime
) -> tuple[Manifest, list[Row], dict[Shape, list[Cell]]]:
    axes = {name: getattr(options, name) for name in ("subject", "op", "recipe", "mode")}
    expect = [str(Path(path).absolute()) for path in options.expect]
    request = Request(axes=axes, tier=options.tier, expect=expect, timeout=options.timeout)
    named = Planner(request)
    for axis, legal in (("op", (LINEAR, GROUPED)), ("mode", DYNAMO_MODES)):
        if wrong := [value for value in axes[axis] if value not in legal]:
            raise UsageError(f"bench has no {axis} {wrong[0]}. Choose from: {', '.join(legal)}.")
    sources = {name: loaded.source for name, loaded in named.subjects.items()}
    sources |= {name: sources.get(name, name) for name in _BASELINE_SUBJECTS}
    planner = Planner(replace(request, axes={"subject": list(sources.values())}))
    environment = machine.detect(planner.libraries)
    generation, quick = GENERATIONS[environment.generation], options.tier == "quick"
    recipes = options.recipe or (_QUICK_RECIPES if quick else list(RECIPES))
    modes = options.mode or ["eager", "default"][: 1 if quick and not generation.is_gpu else None]
    pairs = [
        *itertools.product(_BASELINE_SUBJECTS, [BASELINE]),
        *itertools.product(named.subjects, [BASELINE, *recipes]),
    ]
    shapes, skips, jobs = _shapes(options, on_gpu=generation.is_gpu), [], dict[Shape, list[Cell]]()
    for shape, (subject, recipe), mode in itertools.product(
        shapes, dict.fromkeys(pairs), dict.fromkeys(modes)
    ):
        cell = Cell(subject, shape.op, recipe, mode, STATIC.name, NO_FALLBACK, shape.name)
        if (
            find_implementation(planner.subjects[subject].subject, shape.op, recipe) is None
            and recipe not in options.recipe
        ):
            continue
        if reason := planner.plan(cell._replace(variant=BASE), generation).skip or _misfit(
            shape, recipe
        ):
            skips.append(Row(cell=cell, outcome=Outcome.SKIPPED, reason=reason))
        else:
            jobs.setdefault(shape, []).append(cell)
    if not any(
        c.subject in named.subjects
        for cells in jobs.values()
        for c in cells
        if not options.recipe or c.recipe in options.recipe
    ):
        reasons = (
            "; ".join(dict.fromkeys(row.reason for row in skips)) or "no subject has these ops"
        )
        raise NothingToTimeError(f"nothing but skips and baselines was selected: {reasons}")
    selection = {
        "subject": list(sources.values()),
        **named.named,
        "variant": [s.name for s in shapes],
    }
    manifest = Manifest(
        kind=BENCH,
        started=started.isoformat(timespec="seconds"),
        environment=environment,
        request=replace(request, axes=selection),
        workers=1,
        sources=sources,
        cells=[cell.id for cell in itertools.chain(*jobs.values(), (row.cell for row in skips))],
    )
    return manifest, skips, jobs


def _shapes(options: Options, *, on_gpu: bool) -> list[Shape]:
    if options.shape and options.tokens and not options.model:
        raise UsageError("--tokens is for a --model: a --shape has its own")
    passes, ops = options.passes or ("infer", "train"), options.op or [LINEAR]
    shapes = [s for text in options.shape for op in ops for s in parse(text, op, passes)]
    models = options.model or ([] if shapes else list(MODELS))
    swept = sweep(
        models, options.tokens, options.passes, on_gpu=on_gpu, quick=options.tier == "quick"
    )
    return list(
        dict.fromkeys([*shapes, *(s for s in swept if not options.op or s.op in options.op)])
    )


def _misfit(shape: Shape, name: str) -> str | None:
    recipe, groups = RECIPES[name], group_count(shape)
    if shape.trains and not recipe.trainable:
        return f"{name} has no backward pass"
    if recipe.stateful and not shape.trains:
        return f"{name} gets its scales from training steps"
    unit = recipe.alignment
    rows = unit if groups == 1 else groups * max(32, recipe.input.block[1])
    if shape.inner % unit or shape.outer % unit or shape.tokens % rows:
        return f"{name} needs features in multiples of {unit}, and tokens in multiples of {rows}"
    return None


def _measured(manifest: Manifest, jobs: dict[Shape, list[Cell]], options: Options) -> Iterator[Row]:
    """A crash or a hang costs one cell. The shape's others then start again in a new process."""
    waiting, context = (
        [(shape, list(cells)) for shape, cells in jobs.items()],
        multiprocessing.get_context("spawn"),
    )
    evidence = Evidence.GPU if manifest.environment.gpus else Evidence.CPU
    while waiting:
        pipe, theirs = context.Pipe()
        process = context.Process(
            target=worker.serve, args=(theirs, manifest, options.rounds, options.threads)
        )
        process.start()
        theirs.close()
        current: Cell | None = None
        try:
            while waiting:
                pipe.send(waiting[0])
                while True:
                    # Starting up and drawing the tensors are no cell's time.
                    if not pipe.poll(
                        options.timeout if current else max(options.timeout, Request.timeout)
                    ):
                        raise TimeoutError
                    if isinstance(message := pipe.recv(), list):
                        break
                    current = message
                yield from message
                waiting, current = waiting[1:], None
            pipe.send(None)
            process.join(options.timeout)
        except (EOFError, OSError) as error:
            outcome, reason = Outcome.CRASHED, "expected a result, but the process died"
            if isinstance(error, TimeoutError):
                outcome, reason = (
                    Outcome.TIMEOUT,
                    f"expected each step within {options.timeout:g} s",
                )
            shape, cells = waiting[0]
            lost = [current] if current else cells
            reason += "" if current else " before any subject ran, as it would if memory ran out"
            yield from (
                Row(cell=cell, outcome=outcome, reason=reason, evidence=evidence) for cell in lost
            )
            rest = [cell for cell in cells if cell not in lost]
            waiting = [(shape, rest), *waiting[1:]] if rest else waiting[1:]
        finally:
            process.kill()
            process.join()
