"""One cell, in the process that is made for it. torch is imported only once `prepare` runs."""

import faulthandler
import functools
import gc
import json
import os
import pickle
import re
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import pytest

from quantcheck.harness.results.codec import as_record, decode_row
from quantcheck.harness.results.records import Evidence, Outcome, Request, Row
from quantcheck.harness.runner.processes import Send
from quantcheck.harness.runner.reads import Journal, watch_reads
from quantcheck.harness.runner.set_up import prepare_to_judge
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import LAST_WORDS, UsageError, describe, shorten_paths
from quantcheck.harness.spec.generations import GENERATIONS

if TYPE_CHECKING:
    from quantcheck.harness.execution.ranks import Ranks
    from quantcheck.harness.judge.simulation import Simulated
    from quantcheck.harness.runner.simulations import Simulation

JOB, RESULT = "quantcheck_job", "quantcheck_result"  # what goes to a worker, and what comes back


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a worker is given."""

    planner: bytes  # pickled, with the subjects' declarations and none of their code
    cells: Sequence[str]
    generation: str
    gpu: int | None
    compile_threads: int
    scratch: str  # a folder of the worker's own

    @property
    def crash_log(self) -> Path:
        return Path(self.scratch) / "crash.log"

    @property
    def temporary_folder(self) -> Path:
        return Path(self.scratch) / "tmp"

    @property
    def simulations_folder(self) -> Path:
        """All of a run's workers share it."""
        return Path(self.scratch).parent / "simulations"

    def note_reads_of(self, subject: str) -> None:
        shared = Path(self.scratch).parent
        watch_reads(functools.partial(Journal(shared).append, subject), shared)

    def lost(self, cell: Cell, outcome: Outcome, reason: str, seconds: float = 0) -> Row:
        evidence = Evidence.CPU if self.gpu is None else Evidence.GPU
        return Row(
            cell=cell, outcome=outcome, reason=reason.strip(), evidence=evidence, seconds=seconds
        )


class Result(NamedTuple):
    text: str  # the row as JSON, so that no object of the subject's leaves its process
    files: Sequence[str] = ()  # of the modules that the cell imported
    memo: bytes = b""

    @classmethod
    def of(cls, row: Row, files: Sequence[str] = (), memo: bytes = b"") -> "Result":
        # A file name that is not UTF-8 has lone surrogates, which nothing further on can encode.
        text = json.dumps(as_record(row), ensure_ascii=False)
        return cls(re.sub("[\ud800-\udfff]", lambda c: rf"\\u{ord(c[0]):x}", text), files, memo)

    @property
    def row(self) -> Row:
        return decode_row(self.text.encode())


def prepare(job: Job) -> None:
    """What comes before any subject. A worker does it once, for all of its forks."""
    prepare_to_judge(has_a_gpu=job.gpu is not None, compile_threads=job.compile_threads)


def run(
    send: Send, job: Job, cell: Cell, memos: Sequence[bytes], simulated: "Mapping[str, Simulated]"
) -> None:
    """Sends a `Result` once there is a verdict, and perhaps a fuller one later."""
    with job.crash_log.open("w") as log:
        faulthandler.enable(log)

        def watch(seconds: float) -> None:
            """From a C thread, so it fires even if the cell never yields the GIL."""
            faulthandler.dump_traceback_later(seconds, file=log, exit=True)

        try:
            _judge(send, job, cell, memos, simulated, watch)
        except UsageError as error:  # the subject no longer imports
            send(Result.of(job.lost(cell, Outcome.CRASHED, f"expected a result, but {error}")))
        except BaseException:
            trace = shorten_paths("\n".join(traceback.format_exc().splitlines()[-LAST_WORDS:]))
            reason = f"expected a result, but an error escaped every check\n{trace}"
            send(Result.of(job.lost(cell, Outcome.CRASHED, reason)))


def run_on_a_rank(send: Send, ranks: "Ranks", job: Job, cell: Cell, memos: Sequence[bytes]) -> None:
    """The worker watches over all of a cell's ranks."""
    _judge(send, job, cell, memos, {}, lambda seconds: None, ranks)


def simulate(send: Send, job: Job, simulation: "Simulation") -> None:
    """Sends what it found, and the files that it imported, as `run` does."""
    os.environ["TMPDIR"] = tempfile.tempdir = str(job.temporary_folder)
    prepare(job)
    from quantcheck.harness.judge.simulation import Simulated
    from quantcheck.harness.runner.plan.subjects import files_imported_since

    gc.freeze()
    planner, before = pickle.loads(job.planner), set(sys.modules)
    job.note_reads_of(simulation.cell.subject)

    def report(found: Simulated) -> None:
        send((found, files_imported_since(before)))

    with job.crash_log.open("w") as log:
        faulthandler.enable(log)
        faulthandler.dump_traceback_later(planner.request.simulation_timeout, file=log, exit=True)
        try:
            report(simulation.run(planner, report))
        except BaseException as error:
            report(Simulated.failed(describe(error), lost=True))


def _judge(
    send: Send,
    job: Job,
    cell: Cell,
    memos: Sequence[bytes],
    simulated: "Mapping[str, Simulated]",
    watch: Callable[[float], None],
    ranks: "Ranks | None" = None,
) -> None:
    os.environ["TMPDIR"] = tempfile.tempdir = str(job.temporary_folder)
    prepare(job)
    import torch

    from quantcheck.harness.execution.device import context_damage
    from quantcheck.harness.judge import memo
    from quantcheck.harness.runner.cells import judge_cell
    from quantcheck.harness.runner.plan.subjects import files_imported_since

    gc.freeze()  # the collector would copy every page that holds a library's objects
    planner, before = pickle.loads(job.planner), set(sys.modules)
    job.note_reads_of(cell.subject)
    for entries in memos:
        memo.import_entries(pickle.loads(entries))
    device = torch.device("cpu")
    if job.gpu is not None:
        device = ranks.device if ranks else torch.device("cuda", job.gpu)
        torch.cuda.set_device(device)

    def report(row: Row, entries: bytes = b"") -> None:
        send(Result.of(row, files_imported_since(before), entries))

    generation, timeout = GENERATIONS[job.generation], planner.request.timeout
    try:
        watch(max(timeout, Request.timeout))
        planner.load(cell.subject)
        watch(timeout)
        row = judge_cell(
            planner, cell, device, generation, lambda each: simulated[each.key], report, ranks
        )
    except pytest.skip.Exception as skip:
        row = Row(cell=cell, outcome=Outcome.SKIPPED, reason=skip.msg or "skipped")
    if damage := context_damage(device):
        reason = f"expected a result, but the CUDA context is unusable after this cell\n{damage}"
        row = job.lost(cell, Outcome.CRASHED, reason)
    # A faulty cell may have disturbed the oracle too.
    report(row, pickle.dumps(memo.export_entries()) if row.outcome.expected else b"")
