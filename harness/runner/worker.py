"""A persistent worker: it judges one cell after another, and dies rather than go on damaged."""

import ctypes
import faulthandler
import functools
import gc
import json
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness import compat
from harness.cache import inductor_cache
from harness.environment import context_damage
from harness.plan import Planner
from harness.results.records import Request, Row
from harness.runner.cells import judge_cell
from harness.spec.axes import Cell
from harness.spec.generations import GENERATIONS


@dataclass(frozen=True, kw_only=True)
class Job:
    request: Mapping[str, Any]
    cells: Sequence[str]
    generation: str
    gpu: int | None
    compile_threads: int
    crash_log: str


class Worker:
    def __init__(self, job_json: str) -> None:
        self.job = Job(**json.loads(job_json))
        self._request = Request.from_json(self.job.request)
        self._generation = GENERATIONS[self.job.generation]
        self._device = torch.device("cpu")
        Path(self.job.crash_log).with_suffix(".pid").write_text(str(os.getpid()))
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    @functools.cached_property
    def _planner(self) -> Planner:
        """Loads every subject at once, so that no cell depends on which were imported first."""
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(self.job.compile_threads))
        # Sums are split by thread, so the count must not follow the number of workers.
        torch.set_num_threads(1)
        if self.job.gpu is not None:
            self._device = torch.device("cuda", self.job.gpu)
            torch.cuda.set_device(self._device)
        compat.keep_headers_in(inductor_cache())
        planner = Planner(self._request)
        gc.freeze()  # the collector need not walk the libraries' objects ever again
        return planner

    def judge(self, cell: Cell) -> Row:
        with Path(self.job.crash_log).open("w") as log:
            faulthandler.enable(log)
            try:
                planner = self._planner
                # This watchdog is a C thread, so it fires even if the cell never yields the GIL.
                faulthandler.dump_traceback_later(self._request.timeout, file=log, exit=True)
                try:
                    return judge_cell(planner, cell, self._device, self._generation)
                finally:
                    if damage := context_damage(self._device):
                        log.write(f"The CUDA context is unusable after this cell\n{damage}\n")
                        log.flush()
                        os._exit(1)
            finally:
                faulthandler.cancel_dump_traceback_later()
                faulthandler.disable()
                _return_free_pages()


def _return_free_pages() -> None:
    """glibc keeps the pages of freed tensors, so a worker would grow as its heap fragments."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
