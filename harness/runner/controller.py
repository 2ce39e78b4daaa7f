"""The pytest plugin of the controlling process: it feeds the workers and records their rows."""

import contextlib
import json
import os
import signal
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pytest

from harness.errors import shorten_paths
from harness.results.records import Evidence, Outcome, Row
from harness.runner.launch import JOB, ROW
from harness.runner.session import Session, usable_cores
from harness.runner.worker import Job
from harness.spec.axes import Cell

_LAST_WORDS = 8
_LOG_LENGTH = 4000


class Controller:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.interrupted = False
        self._scratch = tempfile.TemporaryDirectory(prefix="quantcheck-")
        self._slots: dict[str, int] = {}
        self._started: set[str] = set()
        self._reported: set[str] = set()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        # A replacement takes over the GPU of the worker that died.
        slot = min(set(range(len(self._slots) + 1)) - set(self._slots.values()))
        self._slots[node.gateway.id] = slot
        manifest = self.session.manifest
        job = Job(
            request=asdict(manifest.request),
            cells=self.session.pending,
            generation=manifest.environment.generation,
            gpu=slot % manifest.environment.gpus if manifest.environment.gpus else None,
            compile_threads=max(usable_cores() // self.session.workers, 1),
            crash_log=str(self._crash_log(node)),
        )
        node.workerinput[JOB] = json.dumps(asdict(job))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and node.gateway.id not in self._started:
            root_cause = _last_lines(str(error).split("\n\n")[0])
            self.session.warn(f"a worker could not start:\n{root_cause}")
        self._slots.pop(node.gateway.id, None)
        self._crash_log(node).with_suffix(".pid").unlink(missing_ok=True)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: Sequence[str]) -> None:
        self._started.add(node.gateway.id)
        self.session.narrow({cell_id for node_id in ids if (cell_id := _cell_id(node_id))})

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: Any) -> None:
        cell_id = _cell_id(crashitem)
        if cell_id is None or cell_id in self._reported:
            return
        log = self._crash_log(report.node)
        text = log.read_text(errors="replace") if log.exists() else ""
        if text.startswith("Timeout ("):
            seconds = self.session.manifest.request.timeout
            reason = f"expected a result within {seconds:g} s; it was at\n{_last_words(text)}"
            self._record_loss(cell_id, Outcome.TIMEOUT, reason, seconds)
        else:
            reason = f"expected a result, but the worker process died\n{_last_words(text)}"
            self._record_loss(cell_id, Outcome.CRASHED, reason)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        cell_id = _cell_id(report.nodeid)
        if cell_id is None or cell_id in self._reported:
            return
        if row := dict(report.user_properties).get(ROW):
            self._record(replace(Row.from_json(json.loads(str(row))), log=_printed(report)))
        elif isinstance(report.longrepr, tuple):  # the subject called pytest.skip
            reason = report.longrepr[2].removeprefix("Skipped: ")
            self._record(Row(cell=Cell.from_id(cell_id), outcome=Outcome.SKIPPED, reason=reason))
        elif not report.passed:
            trace = _last_lines(report.longreprtext)
            reason = f"expected a result, but an error escaped every check\n{trace}"
            self._record_loss(cell_id, Outcome.CRASHED, reason)

    def pytest_keyboard_interrupt(self) -> None:
        self.interrupted = True
        # Workers ignore Ctrl-C, so that the cell in hand is left missing rather than failed.
        for path in Path(self._scratch.name).glob("*.pid"):
            with contextlib.suppress(OSError, ValueError):
                os.kill(int(path.read_text()), signal.SIGKILL)

    def finish(self) -> int:
        self._scratch.cleanup()
        return self.session.finish(interrupted=self.interrupted)

    def _record(self, row: Row) -> None:
        self._reported.add(row.cell.id)
        self.session.record(row)

    def _record_loss(self, cell_id: str, outcome: Outcome, reason: str, seconds: float = 0) -> None:
        self._record(
            Row(
                cell=Cell.from_id(cell_id),
                outcome=outcome,
                reason=reason.strip(),
                evidence=Evidence.GPU if self.session.manifest.environment.gpus else Evidence.CPU,
                seconds=seconds,
            )
        )

    def _crash_log(self, node: Any) -> Path:
        return Path(self._scratch.name) / f"{node.gateway.id}.log"


def _cell_id(node_id: str) -> str | None:
    _, found, rest = node_id.partition("::test_cell[")
    return rest.rpartition("]")[0] if found else None


def _printed(report: pytest.TestReport) -> str | None:
    text = (report.capstdout + report.capstderr).strip()
    return shorten_paths(text[-_LOG_LENGTH:]) or None


def _last_lines(trace: str) -> str:
    return shorten_paths("\n".join(trace.splitlines()[-_LAST_WORDS:]))


def _last_words(log: str) -> str:
    """From faulthandler's dump: its headline, and the innermost frames of the cell's thread."""
    headline, *rest = log.splitlines() or [""]
    threads = "\n".join(rest).split("\n\n")
    own = next((thread for thread in threads if "run_cell" in thread), threads[0])
    frames = [
        line for line in own.splitlines() if not line.lower().startswith(("thread", "current"))
    ]
    lines = [*([] if headline.startswith("Timeout (") else [headline]), *frames[:_LAST_WORDS]]
    return shorten_paths("\n".join(lines))
