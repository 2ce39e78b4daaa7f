"""The pytest plugin of the controlling process: it feeds the workers and records their rows."""

import contextlib
import json
import os
import pickle
import signal
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from quantcheck.harness.results.records import Outcome, Row
from quantcheck.harness.runner.job import JOB, RESULT, Job, Result
from quantcheck.harness.runner.reads import Journal
from quantcheck.harness.runner.session import Session, usable_cores
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import LAST_WORDS, UsageError, shorten_paths

_LOG_LENGTH = 4000


class Controller:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.interrupted = False
        self._scratch = tempfile.TemporaryDirectory(
            prefix="quantcheck-", ignore_cleanup_errors=True
        )
        self._journal = Journal(Path(self._scratch.name))
        self._slots: dict[str, int] = {}
        self._jobs: dict[str, Job] = {}
        self._started: set[str] = set()
        self._reported: set[str] = set()
        self._error: UsageError | None = None

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A replacement takes over the GPU of the worker that died.
        name, environment = node.gateway.id, self.session.manifest.environment
        slot = self._slots[name] = min(set(range(len(self._slots) + 1)) - set(self._slots.values()))
        job = self._jobs[name] = Job(
            planner=pickle.dumps(self.session.planner),
            cells=self.session.pending,
            generation=environment.generation,
            gpu=slot % environment.gpus if environment.gpus else None,
            compile_threads=max(usable_cores() // self.session.workers, 1),
            scratch=tempfile.mkdtemp(dir=self._scratch.name),
        )
        node.workerinput[JOB] = asdict(job)
        # xdist passes on the command line, and cannot send a path that is not UTF-8.
        node.workerinput["mainargv"] = [
            word.encode(errors="backslashreplace").decode() for word in node.workerinput["mainargv"]
        ]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and node.gateway.id not in self._started:
            root_cause = _last_lines(str(error).split("\n\n")[0])
            self.session.warn(f"a worker could not start:\n{root_cause}")
        self._slots.pop(node.gateway.id, None)
        (Path(self._jobs[node.gateway.id].scratch) / "pid").unlink(missing_ok=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        self._started.add(node.gateway.id)
        with self._stopping_on_error():
            self.session.narrow({cell_id for node_id in ids if (cell_id := _cell_id(node_id))})

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        cell_id = _cell_id(crashitem)
        if cell_id is not None and cell_id not in self._reported:
            self._record_loss(cell_id, report, "expected a result, but the worker process died")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        cell_id = _cell_id(report.nodeid)
        if cell_id is None or cell_id in self._reported:
            return
        if sent := dict(report.user_properties).get(RESULT):
            result = Result(*json.loads(str(sent)))
            row = result.row
            folders = self.session.planner.subjects[row.cell.subject].folders
            self._record(replace(row, log=_printed(report, folders)), result.files)
        elif not report.passed:
            trace = _last_lines(report.longreprtext)
            self._record_loss(cell_id, report, f"expected a result, but the worker saw\n{trace}")

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True
        self.session.deadline.disarm()
        # Workers ignore Ctrl-C. On this signal each kills the cell in hand, which stays missing.
        for path in Path(self._scratch.name).glob("*/pid"):
            with contextlib.suppress(OSError, ValueError):
                os.kill(int(path.read_text()), signal.SIGTERM)

    def finish(self) -> int:
        try:
            if self._error is None:  # a cell that was stopped may have written a cache
                self.session.note_reads(self._journal.take_new())
        except UsageError as error:
            self._error = error
        self._scratch.cleanup()
        if self._error is not None:
            raise self.session.abandon(self._error)
        return self.session.finish(interrupted=self.interrupted)

    def _record(self, row: Row, files: Sequence[str] = ()) -> None:
        if self.session.deadline.has_passed and row.outcome is Outcome.CRASHED:
            return  # it was stopped
        self._reported.add(row.cell.id)
        with self._stopping_on_error():
            self.session.note_reads(self._journal.take_new())
            self.session.record(row, files)

    def _record_loss(self, cell_id: str, report: Any, reason: str) -> None:
        job = self._jobs[report.node.gateway.id]
        self._record(job.lost(Cell.from_id(cell_id), Outcome.CRASHED, reason))

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        try:
            with self.session.deadline.held():
                yield
        except UsageError as error:
            self._error = self._error or error
            pytest.exit(str(error))


def _cell_id(node_id: str) -> str | None:
    name = node_id.partition("::test_cell[")[2].rpartition("]")[0]
    return name if "/" in name else None  # with no cell to run, pytest makes up an item


def _printed(report: pytest.TestReport, folders: Sequence[str]) -> str | None:
    text = (report.capstdout + report.capstderr).strip()
    return shorten_paths(text[-_LOG_LENGTH:], folders) or None


def _last_lines(trace: str) -> str:
    return shorten_paths("\n".join(trace.splitlines()[-LAST_WORDS:]))
