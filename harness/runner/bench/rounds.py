"""A workload's candidates, each in a process of its own, timed in turns."""

import contextlib
import random
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from quantcheck.harness.compat import compiler
from quantcheck.harness.results.records import Evidence, Manifest, Outcome, Request, Row
from quantcheck.harness.runner.bench.seats import Control, Seat
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.processes import EndedError, Resident, can_fork
from quantcheck.harness.spec.axes import MODES, Cell
from quantcheck.harness.spec.errors import UsageError

_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "MemoryError",
    "ALLOC_FAILED",
    f"died ({signal.strsignal(signal.SIGKILL)})",
)


class _Entrant:
    """A candidate's process. Between its steps it is stopped, so its threads slow no other."""

    def __init__(self, cell: Cell, process: Resident, evidence: Evidence, timeout: float) -> None:
        self.cell, self._process, self._evidence, self._timeout = cell, process, evidence, timeout
        self.row: Row | None = None

    def step(self, method: Callable[..., Any], *arguments: object, at_least: float = 0) -> None:
        if self.row is not None:
            return
        try:
            self._process.signal(signal.SIGCONT)
            self.row = self._process.ask(method, *arguments, seconds=max(self._timeout, at_least))
            self._process.signal(signal.SIGSTOP)
        except TimeoutError:
            self._lose(Outcome.TIMEOUT, f"expected each step within {self._timeout:g} s")
        except EndedError as error:
            self._lose(Outcome.CRASHED, f"expected a result, but the process died ({error})")
        except UsageError as error:
            self._lose(Outcome.CRASHED, f"expected a result, but {error}")
        if self.row is not None:
            self._process.close()

    @property
    def ran_out_of_memory(self) -> bool:
        said = [self.row.reason, *(check.detail for check in self.row.checks)] if self.row else []
        return any(words in text for words in _OUT_OF_MEMORY for text in said)

    def _lose(self, outcome: Outcome, reason: str) -> None:
        self.row = Row(cell=self.cell, outcome=outcome, reason=reason, evidence=self._evidence)


class Rounds:
    """Its own process imports no subject and starts no device, so that it can be forked."""

    def __init__(
        self, manifest: Manifest, planner: Planner, rounds: int, threads: int, scratch: Path
    ) -> None:
        self._machine, self._planner, self._rounds = manifest.environment, planner, rounds
        self._threads, self._scratch = threads, scratch
        compiler.import_compiler()
        if any(MODES[Cell.from_id(cell).mode].inductor for cell in manifest.cells):
            with contextlib.suppress(Exception):  # it fails again in a cell, which reports it
                compiler.survey_toolchain(for_cpu=not self._machine.gpus)
        self._forks = can_fork()
        self._control = Resident(Control, self._machine.device, threads, fork=self._forks)

    def run(self, cells: Sequence[Cell]) -> Iterator[Row]:
        """One that may have lacked memory because of the others gets another try, alone."""
        waiting, crowded_out = list(cells), list[Cell]()
        while waiting:
            group = self._time_together(waiting)
            waiting = waiting[len(group) :]
            for each in group:
                if len(group) > 1 and each.ran_out_of_memory:
                    crowded_out.append(each.cell)
                elif each.row:
                    yield each.row
        for cell in crowded_out:
            yield from filter(None, [self._time_together([cell])[0].row])

    def close(self) -> None:
        self._control.close()

    def _time_together(self, cells: Sequence[Cell]) -> list[_Entrant]:
        """As many of the cells as fit, which leaves half of the free memory for their calls."""
        free, group = self._control.ask(Control.free_memory), []
        evidence = Evidence.GPU if self._machine.gpus else Evidence.CPU
        shared = self._planner, self._machine, self._threads, self._scratch
        with contextlib.ExitStack() as stack:
            for cell in cells:
                process = Resident(Seat, cell, *shared, fork=self._forks)
                stack.callback(process.close)
                group.append(
                    each := _Entrant(cell, process, evidence, self._planner.request.timeout)
                )
                each.step(Seat.load, at_least=Request.timeout)  # starting up is no cell's time
                for index in range(len(Seat.BEFORE_TIMING)):
                    each.step(Seat.prepare, index)
                left = self._control.ask(Control.free_memory)
                if any(now < before / 2 for now, before in zip(left, free, strict=True)):
                    break
            self._take_turns(group)
        return group

    def _take_turns(self, group: Sequence[_Entrant]) -> None:
        order, control = random.Random(0), []
        for _ in range(self._rounds):
            control.append(self._control.ask(Control.take_a_turn))
            for each in order.sample(group, len(group)):
                each.step(Seat.take_a_turn)
        roof = self._control.ask(Control.measured_roof)
        for each in group:
            each.step(Seat.judge_again)
            each.step(Seat.measure, control, roof)
