"""The process from which a benchmark's others are made. The controlling one has started CUDA."""

import contextlib
import os
import pickle
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from quantcheck.harness.results.records import Evidence, Manifest, Outcome, Row
from quantcheck.harness.runner.processes import EndedError, Send, messages_from
from quantcheck.harness.runner.set_up import prepare_for_torch
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.workloads import Workload

_Jobs = Mapping[Workload, Sequence[Cell]]


class Settings(NamedTuple):
    manifest: Manifest
    planner: bytes  # pickled, since it imports torch
    rounds: int
    threads: int


def measured(settings: Settings, jobs: _Jobs) -> Iterator[Row]:
    waiting = dict.fromkeys(cell for cells in jobs.values() for cell in cells)
    evidence = Evidence.GPU if settings.manifest.environment.gpus else Evidence.CPU
    with tempfile.TemporaryDirectory(prefix="quantcheck-", ignore_cleanup_errors=True) as own:
        try:
            for row in messages_from(_serve, settings, jobs, own, fork=False, gently=True):
                del waiting[row.cell]
                yield row
        except EndedError as error:
            reason = f"expected a result, but the benchmark's own process died ({error})"
            for cell in waiting:
                yield Row(cell=cell, outcome=Outcome.CRASHED, reason=reason, evidence=evidence)


def _serve(send: Send, settings: Settings, jobs: _Jobs, scratch: str) -> None:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler's chatter
    os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
    prepare_for_torch(has_a_gpu=bool(settings.manifest.environment.gpus))
    from quantcheck.harness.runner.bench.rounds import Rounds
    from quantcheck.harness.runner.worker import stop_on_sigterm

    stop_on_sigterm(scratch)
    manifest, planner = settings.manifest, pickle.loads(settings.planner)
    rounds = Rounds(manifest, planner, settings.rounds, settings.threads, Path(scratch))
    with contextlib.closing(rounds):
        for cells in jobs.values():
            for row in rounds.run(cells):
                send(row)
