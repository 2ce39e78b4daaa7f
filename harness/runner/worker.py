"""A persistent worker. It imports no subject, and gives each cell a process of its own."""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.launches import has_triton
from quantcheck.harness.judge.cell import OUT_OF_TIME, undiagnosed
from quantcheck.harness.judge.simulation import Simulated
from quantcheck.harness.results.records import Outcome, Request
from quantcheck.harness.runner.cells import skipped_whole
from quantcheck.harness.runner.job import Job, Result, run, run_on_a_rank, simulate
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.processes import EndedError, can_fork, kill_children, messages_from
from quantcheck.harness.runner.ranks import Plan, RanksError, messages_from_ranks
from quantcheck.harness.runner.simulations import Simulation, simulations_of
from quantcheck.harness.spec.axes import MODES, Cell
from quantcheck.harness.spec.errors import TIMED_OUT, innermost_frames
from quantcheck.harness.spec.generations import GENERATIONS

_MEMOS = 64


class Worker:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._planner: Planner = pickle.loads(job.planner)
        self._generation = GENERATIONS[job.generation]
        # The oracle's verdicts, by subject, op and recipe, which is as far as they recur.
        self._memos = functools.lru_cache(_MEMOS)(lambda subject, op, recipe: list[bytes]())

    def judge(self, cell: Cell) -> Result:
        if row := skipped_whole(self._planner.plan(cell, self._generation)):
            return Result.of(row)
        if self._forks:
            self._warm_up(cell)
        simulated, files = dict[str, Simulated](), list[str]()

        def note(simulation: Simulation) -> Simulated:
            simulated[simulation.key], imported = self.simulated(simulation)
            files.extend(imported)
            return simulated[simulation.key]

        started = time.perf_counter()
        list(simulations_of(self._planner, cell, self._generation, note))
        simulating = time.perf_counter() - started
        memos = self._memos(cell.subject, cell.op, cell.recipe)
        seconds = self._planner.request.timeout
        if (count := self._planner.ranks_of(cell)) > 1:
            plan = Plan(count, self.job.gpu, seconds, self._forks)
            messages = messages_from_ranks(plan, run_on_a_rank, self.job, cell, memos)
            result, error = self._last_of(messages)
        else:
            result, error = self._in_a_process(run, cell, memos, simulated, seconds=seconds)
        if error:
            result = self._after_loss(cell, error, result)
        memos += filter(None, [result.memo])
        row = replace(result.row, seconds=round(result.row.seconds + simulating, 3))
        return Result.of(row, sorted({*result.files, *files}), result.memo)

    def simulated(self, simulation: Simulation) -> tuple[Simulated, list[str]]:
        """With the files that it imported. The first worker to need it runs it."""
        self.job.simulations_folder.mkdir(exist_ok=True)
        path = (
            self.job.simulations_folder / hashlib.sha256(ascii(simulation.key).encode()).hexdigest()
        )
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                seconds = self._planner.request.simulation_timeout
                found, error = self._in_a_process(simulate, simulation, seconds=seconds)
                if found is None:
                    timed_out, words = self._last_words(simulation.cell, error)
                    seen = f"none within {seconds:g} s" if timed_out else "the process die"
                    found = Simulated.failed(f"{seen}\n{words or error}", lost=True), []
                path.with_suffix(".part").write_bytes(pickle.dumps(found))
                path.with_suffix(".part").replace(path)
            kept: tuple[Simulated, list[str]] = pickle.loads(path.read_bytes())
        return kept

    def _in_a_process(
        self, work: Callable[..., None], *given: object, seconds: float
    ) -> tuple[Any, Exception | None]:
        """Its last message, and why it ended early, if it did."""
        # The process has a watchdog of its own, unless the subject has stopped that.
        allowed = max(seconds, Request.timeout) * 2 + 10
        messages = messages_from(work, self.job, *given, fork=self._forks, seconds=lambda: allowed)
        return self._last_of(messages)

    def _last_of(self, messages: Iterator[Any]) -> tuple[Any, Exception | None]:
        last = None
        self.job.temporary_folder.mkdir(exist_ok=True)
        self.job.crash_log.write_text("")
        try:
            for message in messages:
                last = message
        except (EndedError, TimeoutError, RanksError) as error:
            return last, error
        finally:
            shutil.rmtree(self.job.temporary_folder, ignore_errors=True)
        return last, None

    @functools.cached_property
    def _forks(self) -> bool:
        compiler.import_compiler()
        return can_fork()

    def _warm_up(self, cell: Cell) -> None:
        """What each fork would work out again, and no subject can change."""
        # Whatever fails here fails again in the cell, which reports it.
        with contextlib.suppress(Exception):
            if has_triton():
                from quantcheck.harness.compat.triton.kernels import warm_up

                for target in self._planner.targets(self._generation):
                    warm_up(target)
            if MODES[cell.mode].inductor:
                compiler.survey_toolchain(for_cpu=self.job.gpu is None)

    def _after_loss(self, cell: Cell, error: Exception, verdict: Result | None) -> Result:
        timed_out, words = self._last_words(cell, error)
        seconds = self._planner.request.timeout if timed_out else 0
        if verdict is not None:
            row = verdict.row
            why = OUT_OF_TIME if timed_out else f"the process died in the search ({error})"
            row = replace(undiagnosed(row, why), seconds=max(row.seconds, seconds))
            return Result.of(row, verdict.files)
        if isinstance(error, RanksError):
            return Result.of(error.row(cell, on_gpu=self.job.gpu is not None))
        if timed_out:
            reason = f"expected a result within {seconds:g} s; it was at\n{words}"
            return Result.of(self.job.lost(cell, Outcome.TIMEOUT, reason, seconds))
        reason = f"expected a result, but the process died\n{words or error}"
        return Result.of(self.job.lost(cell, Outcome.CRASHED, reason))

    def _last_words(self, cell: Cell, error: Exception | None) -> tuple[bool, str]:
        """After whether the process ran out of time."""
        log = self.job.crash_log.read_text(errors="replace")
        timed_out = isinstance(error, TimeoutError) or log.startswith(TIMED_OUT)
        return timed_out, innermost_frames(log, self._planner.subjects[cell.subject].folders)


def stop_on_sigterm(scratch: str) -> None:
    """For a process that is nothing but a worker."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, _stop)
    (Path(scratch) / "pid").write_text(str(os.getpid()))


def _stop(*_: object) -> None:
    """The cell in hand is left missing, and not failed."""
    kill_children()
    os._exit(1)
