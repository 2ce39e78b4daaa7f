"""What a caller asks of a worker. Each subject is imported only in a process that ends with it."""

import functools
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.simulation import tensor_cores
from quantcheck.harness.results.records import Environment, Request
from quantcheck.harness.runner import processes
from quantcheck.harness.runner.hosting.pickling import files_of, importable_modules
from quantcheck.harness.runner.hosting.settings import Defaults, defaults_of
from quantcheck.harness.runner.job import Job, prepare
from quantcheck.harness.runner.machine import detect
from quantcheck.harness.runner.plan.subjects import Fetch, LoadedSubject, declare, load_subject
from quantcheck.harness.runner.replay import replay
from quantcheck.harness.runner.worker import Worker, stop_on_sigterm
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import CPU, GENERATIONS

STREAMS = ("stdout", "stderr")


class Host:
    def __init__(self, scratch: str) -> None:
        self._job = Job(
            planner=b"",
            cells=(),
            generation=CPU.name,
            gpu=None,
            compile_threads=1,
            scratch=scratch,
        )
        self._worker: tuple[object, Worker] | None = None

    @classmethod
    def of_its_own(cls, scratch: str) -> "Host":
        """In a process that is nothing else. The caller prints what it and its cells write."""
        for number, name in enumerate(STREAMS, 1):
            with Path(scratch, name).open("a") as file:
                os.dup2(file.fileno(), number)
        stop_on_sigterm(scratch)
        prepare((host := cls(scratch))._job)
        compiler.import_compiler()
        return host

    def follow(self, folder: str, path: Sequence[str], test: str | None) -> None:
        os.chdir(folder)
        sys.path[:] = path
        sys.path_importer_cache.clear()
        os.environ.pop("PYTEST_CURRENT_TEST", None)
        os.environ.update({"PYTEST_CURRENT_TEST": test} if test else {})

    def describe(self, fetch: Fetch) -> Any:
        return self._apart("import", _describe, fetch)

    def work(
        self,
        matrix: object,
        planner: bytes,
        environment: Environment,
        method: Callable[[Worker, Any], object],
        task: object,
    ) -> object:
        """Cells in a row that have the same `matrix` share simulations and the oracle's work."""
        if self._worker is None or self._worker[0] != (matrix, planner):
            if pickle.loads(planner).targets(GENERATIONS[environment.generation]):
                tensor_cores.library()  # an error in building it would look like a subject's
            folder = Path(self._job.scratch, "cells")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            job = replace(
                self._job,
                planner=planner,
                generation=environment.generation,
                gpu=0 if environment.gpus else None,
                scratch=tempfile.mkdtemp(dir=folder),
            )
            self._worker = (matrix, planner), Worker(job)
        return method(self._worker[1], task)

    def replay(self, fetch: Fetch, request: Request, given: bytes) -> Any:
        return self._apart("replay", _replay, fetch, request, given)

    @functools.cached_property
    def _forks(self) -> bool:
        return processes.can_fork()

    def _apart(self, verb: str, work: Callable[..., object], *arguments: object) -> Any:
        try:
            (answer,) = processes.messages_from(_send, self._job, work, arguments, fork=self._forks)
        except processes.EndedError as error:
            answer = UsageError(f"the subject failed to {verb}: the process died ({error})")
        if isinstance(answer, UsageError):
            raise answer
        return answer


def _send(
    send: processes.Send, job: Job, work: Callable[..., object], arguments: Sequence[object]
) -> None:
    prepare(job)
    try:
        send(work(*arguments))
    except UsageError as error:
        send(error)


def _describe(fetch: Fetch) -> tuple[LoadedSubject, Environment, Defaults]:
    environment = detect()
    (declared,) = declare([fetch])
    own = [name for name, file in files_of(importable_modules()).items() if file in declared.files]
    return declared, environment, defaults_of(own)


def _replay(fetch: Fetch, request: Request, given: bytes) -> bytes:
    """Tensors go as bytes, since a pipe would only share their memory."""
    return pickle.dumps(replay(load_subject(fetch).subject, request, *pickle.loads(given)))
