"""A run from start to end, in the controlling process: planning, recording and reporting."""

import contextlib
import datetime
import os
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantcheck.harness.report.console import ConsoleReport
from quantcheck.harness.report.html import render_report
from quantcheck.harness.results.cache import check_for_storage_errors, check_room
from quantcheck.harness.results.records import MATRIX, Environment, Manifest, Outcome, Request, Row
from quantcheck.harness.results.store import (
    FINGERPRINTS,
    MANIFEST,
    REPORT,
    Run,
    RunWriter,
    load_run,
    missing,
)
from quantcheck.harness.runner import machine
from quantcheck.harness.runner.budget import Deadline, Survey, sharing_workers
from quantcheck.harness.runner.fingerprints import Fingerprints
from quantcheck.harness.runner.locks import holding_devices
from quantcheck.harness.runner.plan.novelty import by_novelty, shown_before
from quantcheck.harness.runner.plan.order import simulations_ahead, slow_ones_first
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import GENERATIONS, NO_TARGET

DEFAULT_PARENT = Path("quantcheck-runs")
EXPECTED, UNEXPECTED, BAD_USAGE, INTERRUPTED = 0, 1, 2, 130


@dataclass(frozen=True, kw_only=True)
class Options:
    request: Request
    out: Path | None = None
    workers: int | None = None
    resume: bool = False
    require_device: str | None = None
    command: str  # how the user would run a cell again
    began: float = field(default_factory=time.monotonic)  # from which a budget counts


class Session:
    """Constructing one validates everything, and writes nothing."""

    def __init__(self, options: Options, planned: tuple[Manifest, Planner] | None = None) -> None:
        """A benchmark has `planned` its own cells."""
        self._resuming = options.resume
        started = datetime.datetime.now(datetime.UTC)
        self._fingerprints, self._changed = Fingerprints(started.timestamp()), dict[str, str]()
        self._stale: list[Cell] = []
        if options.resume:
            self.folder = options.out or _latest_run()
            earlier = load_run(self.folder)
            now, self.planner = _check_resumable(earlier.manifest, options.request)
            self.manifest = replace(earlier.manifest, request=now.request)
            self._find_stale_cells(earlier)
            left = [row.cell for row in earlier.rows if row.outcome is Outcome.MISSING]
            unreached = earlier.manifest.unreached_cells
            self.pending = [*(cell.id for cell in (*self._stale, *left)), *unreached]
            self.manifest = replace(
                self.manifest,
                cells=[*self.manifest.cells, *unreached],
                unreached_cells=[],
                must_judge=now.must_judge if unreached else self.manifest.must_judge,
            )
            if self._changed:
                self._add_newly_declared_cells(now)
        else:
            self.folder = options.out or fresh_folder(started)
            self.manifest, self.planner = planned or _plan(options.request)
            self.pending = list(self.manifest.cells)
        if options.require_device:
            machine.require_device(self.manifest.environment, options.require_device)
        for name, loaded in self.planner.subjects.items():
            self._fingerprints.add(name, loaded.files, loaded.reads)
        self.console = ConsoleReport(options.command)
        self.deadline = Deadline(self.manifest.request.budget, options.began)
        self._survey: Survey | None = None
        self._notices: list[str] = []
        self._deal_out(options.workers)

    def _deal_out(self, asked: int | None) -> None:
        """Settles the number of workers, and the order in which they get the cells."""
        request, environment = self.manifest.request, self.manifest.environment
        generation, usual = GENERATIONS[environment.generation], environment.gpus or usable_cores()
        usual = sharing_workers(environment, usable_cores()) if request.budget else usual
        self.workers = max(min(asked or usual, len(self.pending)), 1)
        self.manifest = replace(self.manifest, workers=max(self.workers, self.manifest.workers))
        if not request.budget:
            self.pending = slow_ones_first(self.pending)
            if self.workers > 1 and self.planner.targets(generation):
                self.pending = simulations_ahead(self.pending, self.workers)
            return
        runs = [*request.earlier, *[str(self.folder)] * self._resuming]
        shown = shown_before(runs, environment, self._notices)
        cells = list(map(Cell.from_id, self.pending))
        skipped = dict.fromkeys(cell for cell in cells if self.planner.plan(cell, generation).skip)
        order = by_novelty((cell for cell in cells if cell not in skipped), shown)
        self.pending = [cell.id for cell in (*order, *skipped)]

    def _find_stale_cells(self, earlier: Run) -> None:
        """Those that another version of their subject has run."""
        self._fingerprints.load(self.folder)
        done = [row.cell for row in earlier.rows if row.outcome is not Outcome.MISSING]
        for name, loaded in self.planner.subjects.items():
            change = self._fingerprints.forget_if_changed(name, loaded.files, loaded.reads)
            if change and (stale := [cell for cell in done if cell.subject == name]):
                self._changed[name] = change
                self._stale += stale

    def _add_newly_declared_cells(self, now: Manifest) -> None:
        """One that is no longer declared stays in the plan, where its skip says so."""
        if now.selected != self.manifest.selected:
            name, change = next(iter(self._changed.items()))
            raise UsageError(f"cannot resume: {name} has other cells now, and {change}")
        left_out, planned = self.manifest.undeclared_cells, set(now.cells)
        gained = [cell for cell in left_out if cell in planned]
        self.pending += gained
        self.manifest = replace(
            self.manifest,
            cells=[*self.manifest.cells, *gained],
            undeclared_cells=[cell for cell in left_out if cell not in planned],
        )

    def start(self, *, alone: bool = False) -> None:
        self._writer = RunWriter(self.folder)
        earlier = None if self._resuming else self._writer.set_aside_earlier_run()
        self._writer.drop_unfinished_line()
        self._writer.append(*map(missing, self._stale))  # before their fingerprints go
        self._writer.write_manifest(self.manifest)
        self._writer.write_atomically(FINGERPRINTS, self._fingerprints.to_json())
        self.console.opening(self.manifest, len(self.pending), earlier)
        for name, change in self._changed.items():
            self.warn(f"every cell of {name} runs again, since {change}")
        for notice in self._notices:
            self.warn(notice)
        self._held = contextlib.ExitStack()
        self._held.enter_context(holding_devices(self.manifest.environment, alone=alone))
        environment = self.manifest.environment
        if self.manifest.request.budget and environment.gpus and not self.manifest.hardware:
            self._survey = Survey(environment.generation)

    def show_progress(self) -> None:
        self.console.start_progress(len(self.pending))

    def narrow(self, collected: Collection[str]) -> None:
        """Cells that pytest's own filters deselected were never planned."""
        if not self._resuming and set(self.manifest.cells) - set(collected):
            cells = [cell for cell in self.manifest.cells if cell in collected]
            left = {Cell.from_id(cell).subject for cell in cells}
            subjects = [name for name in self.manifest.must_judge if name in left]
            self.manifest = replace(self.manifest, cells=cells, must_judge=subjects)
            self._writer.write_manifest(self.manifest)

    def note_reads(self, by_subject: Mapping[str, Sequence[str]]) -> None:
        added = [self._fingerprints.add(name, (), reads) for name, reads in by_subject.items()]
        if any(added):
            self._writer.write_atomically(FINGERPRINTS, self._fingerprints.to_json())

    def record(self, row: Row, files: Sequence[str] = ()) -> None:
        """`files` are those that its cell imported. A `UsageError` leaves the cell missing."""
        _check_the_machine(row)
        if self._fingerprints.add(row.cell.subject, files):
            self._writer.write_atomically(FINGERPRINTS, self._fingerprints.to_json())
        self._writer.append(row)
        self.console.advance(row)

    def warn(self, message: str) -> None:
        self.console.warn(message)

    def close(self) -> None:
        self.console.stop_progress()
        self._held.close()
        self._writer.close()

    def abandon(self, error: UsageError) -> UsageError:
        """With the way to go on. Nothing more is written, since the disk may be full."""
        self.close()
        return UsageError(f"{error}. {self.console.to_finish(self.folder)}")

    def finish(self, *, interrupted: bool) -> int:
        self.console.stop_progress()
        self._held.close()
        try:
            self._keep_the_survey()
            run = load_run(self.folder)
            if self.deadline.has_passed:
                run, interrupted = self._without_the_unreached(run), False
            self._writer.append(*(row for row in run.rows if row.outcome is Outcome.MISSING))
            page = render_report(run, self.console.command, self.folder)
            self._writer.write_atomically(REPORT, page)
        except UsageError as error:
            raise self.abandon(error) from None
        self._writer.close()
        self.console.closing(run, self.folder)
        return INTERRUPTED if interrupted else exit_status(run)

    def _keep_the_survey(self) -> None:
        if self._survey is None:
            return
        self._survey.finish(self.deadline.seconds_left)
        if self._survey.problem:
            self.warn(
                f"the GPU was not compared with its simulation in full: {self._survey.problem}"
            )
        self.manifest = replace(self.manifest, hardware=list(self._survey.comparisons))
        self._writer.write_manifest(self.manifest)

    def _without_the_unreached(self, run: Run) -> Run:
        rows = [row for row in run.rows if row.outcome is not Outcome.MISSING]
        unreached = [row.cell for row in run.rows if row.outcome is Outcome.MISSING]
        waiting = {cell.subject for cell in unreached}
        self.manifest = replace(
            self.manifest,
            cells=[row.cell.id for row in rows],
            unreached_cells=[cell.id for cell in unreached],
            must_judge=[name for name in self.manifest.must_judge if name not in waiting],
        )
        self._writer.write_manifest(self.manifest)
        return Run(self.manifest, rows, run.notices)


def exit_status(run: Run) -> int:
    if run.unexpected:
        return UNEXPECTED
    return BAD_USAGE if run.checked_nothing or run.unjudged or run.unjudged_shapes else EXPECTED


def _check_the_machine(row: Row) -> None:
    """A cell that could not write its compiled code says nothing of its subject."""
    doubtful = [check for check in row.checks if check.outcome is not Outcome.PASSED]
    words = [row.reason, *(check.detail for check in doubtful)]
    check_for_storage_errors("\n".join(words + [row.log or ""] * (not row.outcome.expected)))
    if doubtful or not row.outcome.expected:
        check_room()


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def new_manifest(planner: Planner, cells: Iterable[Cell]) -> Manifest:
    """Its request holds in any folder, and names the subjects and the tier that were taken."""
    sources = {name: loaded.source for name, loaded in planner.subjects.items()}
    return Manifest(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        environment=planner.environment(),
        request=replace(
            planner.request,
            axes={"subject": list(sources.values()), **planner.named},
            tier=planner.tier,
            own_shapes=[shape.text for shape in planner.own_shapes],
            expect=[str(Path(path).absolute()) for path in planner.request.expect],
        ),
        workers=0,
        sources=sources,
        rulings=planner.rulings,
        skip_reasons=planner.skip_reasons,
        home=os.path.expanduser("~"),  # noqa: PTH111  (`Path.home` raises for a user with none)
        cells=[cell.id for cell in cells],
    )


def _plan(request: Request) -> tuple[Manifest, Planner]:
    if request.budget:  # its workers share the device, which spoils their timings
        request = replace(request, bench=False)
    planner = Planner(request, imports=False)
    generation = GENERATIONS[planner.environment().generation]
    manifest = new_manifest(planner, cells := planner.cells(generation))
    targets = [target.name for target in planner.targets(generation)]
    manifest = replace(
        manifest,
        request=replace(manifest.request, targets=targets or [NO_TARGET] * bool(request.targets)),
        unmatched_expectations=planner.unmatched_entries(cells),
        must_judge=planner.must_judge(generation),
        undeclared_cells=[cell.id for cell in planner.undeclared_cells(generation)],
    )
    return manifest, planner


def _check_resumable(earlier: Manifest, request: Request) -> tuple[Manifest, Planner]:
    """Today's plan of the earlier run's selection. Flags may repeat that, and not change it."""
    if earlier.kind != MATRIX:
        raise UsageError(f"cannot resume a {earlier.kind} run: run it again")
    selects = any(request.axes.values()) or request.tier or request.cells
    wanted = replace(
        request,
        expect=request.expect or earlier.request.expect,
        targets=request.targets or earlier.request.targets,
        shard=request.shard or earlier.request.shard,
        seed=request.seed or earlier.request.seed,
        own_shapes=request.own_shapes or earlier.request.own_shapes,
        ranks=earlier.request.ranks if request.ranks == Request.ranks else request.ranks,
        batch=request.batch or earlier.request.batch,
        timeout=earlier.request.timeout if request.timeout == Request.timeout else request.timeout,
        bench=earlier.request.bench and request.bench,
    )
    if not selects:
        then = earlier.request
        wanted = replace(wanted, axes=then.axes, cells=then.cells, tier=then.tier)
    now, planner = _plan(wanted)
    other_cells = (selects or request.shard) and now.selected != earlier.selected
    other_targets = request.targets and set(now.request.targets) != set(earlier.request.targets)
    other_inputs = wanted.seed != earlier.request.seed or set(now.request.own_shapes) != set(
        earlier.request.own_shapes
    )
    other_inputs |= wanted.ranks != earlier.request.ranks
    if now.sources != earlier.sources or other_cells or other_targets or other_inputs:
        raise UsageError("cannot resume with another selection: give --resume and --out alone")
    if _identity(now.environment) != _identity(earlier.environment):
        raise UsageError(
            f"cannot resume: the run was made on {_identity(earlier.environment)}, "
            f"and this is {_identity(now.environment)}"
        )
    return now, planner


def _identity(environment: Environment) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    return f"{environment.generation} with {versions}"


def _latest_run() -> Path:
    manifests = sorted(DEFAULT_PARENT.glob(f"*/{MANIFEST}"))
    if not manifests:
        raise UsageError(f"no run to resume in {DEFAULT_PARENT}/: name its folder with --out")
    return manifests[-1].parent


def fresh_folder(started: datetime.datetime) -> Path:
    folder = DEFAULT_PARENT / started.strftime("%Y-%m-%d-%H%M%S")
    return folder.with_name(f"{folder.name}-{os.getpid()}") if folder.exists() else folder
