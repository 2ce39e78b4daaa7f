"""A subject as its caller holds it, and the one process that hosts all of a caller's subjects.

That process is a new interpreter, and not a fork. So it has nothing that the caller's earlier
tests left behind, and it works after they have started CUDA, autograd's threads or OpenMP's.
"""

import contextlib
import functools
import multiprocessing.util
import os
import pickle
import shutil
import sys
import tempfile
import threading
import uuid
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from quantcheck.harness.judge.simulation import Simulated
from quantcheck.harness.results.records import Request, Row
from quantcheck.harness.runner import processes
from quantcheck.harness.runner.hosting.host import STREAMS, Host
from quantcheck.harness.runner.hosting.parcel import Packed, StrandedError, pack, wrap
from quantcheck.harness.runner.hosting.settings import Defaults
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.plan.subjects import Fetch
from quantcheck.harness.runner.replay import Saved
from quantcheck.harness.runner.simulations import Simulation, simulations_of
from quantcheck.harness.runner.worker import Worker
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.subject import Subject

_R = TypeVar("_R")
_Ask = Callable[..., Any]
_TEST = "PYTEST_CURRENT_TEST"
_guests: weakref.WeakValueDictionary[str, "Guest"] = weakref.WeakValueDictionary()


class Guest:
    def __init__(self, subject: Subject | str | os.PathLike[str]) -> None:
        self._subject = subject if isinstance(subject, Subject) else os.fspath(subject)
        self._id, self._folder, self._path = uuid.uuid4().hex, str(Path.cwd()), sys.path[:]
        self._libraries = {"torch", "triton", "numpy", "quantcheck"}  # which a host has already
        self._checked: Fetch | None = None
        self._defaults: Defaults = {}
        _guests[self._id] = self
        self.declared, self.environment, self._defaults = self._anywhere(self._describe)
        self._libraries.update(self.declared.versions)
        if isinstance(self._subject, str):  # a fork may be made in another folder
            self._subject = self.declared.source

    def judge(self, planner: Planner, cell: Cell) -> Row:
        row: Row = self._by_a_worker(planner, Worker.judge, cell).row
        return row

    def simulations(self, request: Request) -> list[Simulated]:
        """Of the request's one cell, without its xfails."""
        planner, cell = Planner(request, declared=[self.declared]), Cell.from_id(request.cells[0])
        generation = GENERATIONS[self.environment.generation]

        def simulate(simulation: Simulation) -> Any:
            return self._by_a_worker(planner, Worker.simulated, simulation)[0]

        if not planner.is_declared(cell):
            return []
        return list(simulations_of(planner, cell, generation, simulate, xfails=False))

    def replay(
        self, request: Request, calls: Sequence[Saved]
    ) -> tuple[dict[str, Any], dict[str, str]]:
        saved = pickle.dumps((calls, [] if calls else self.simulations(request)))
        answer = self._anywhere(lambda ask, fetch: ask(Host.replay, fetch, request, saved))
        results, problems = pickle.loads(answer)
        return results, problems

    def _by_a_worker(self, planner: Planner, method: _Ask, task: object) -> Any:
        def work(ask: _Ask, fetch: Fetch) -> Any:
            if fetch != self._checked:  # or a patch that does not open would count as a crash
                self._describe(ask, fetch)
            planner.subjects[self.declared.subject.name] = replace(self.declared, fetch=fetch)
            return ask(Host.work, self._id, pickle.dumps(planner), self.environment, method, task)

        return self._anywhere(work)

    def _describe(self, ask: _Ask, fetch: Fetch) -> Any:
        found, self._checked = ask(Host.describe, fetch), fetch
        return found

    @functools.cached_property
    def _packed(self) -> str | Packed:
        """Once, so that `collect` takes a closure as it is before any test has run."""
        return self._subject if isinstance(self._subject, str) else pack(self._subject)

    def _anywhere(self, work: Callable[[_Ask, Fetch], _R]) -> _R:
        """In the host, or else in forks of this process."""
        path = list(dict.fromkeys([*self._path, *sys.path]))
        try:
            parcel = wrap(self._packed, self._libraries, self._defaults)
            return work(functools.partial(_lodge(os.getpid()).ask, self._folder, path), parcel)
        except StrandedError as error:
            why = f"the subject cannot be taken to a new process ({error})"
        mend = "Define that at the top level of a module, or in the builder"
        if not processes.can_fork():
            raise UsageError(
                f"{why}, and this one cannot fork, since it has started CUDA or autograd's "
                f"threads. {mend}"
            )
        warnings.warn(
            f"{why}. Its cells run in forks of this one, and so start from whatever your earlier "
            f"tests have left in it. {mend}",
            stacklevel=1,
        )
        with tempfile.TemporaryDirectory(prefix="quantcheck-", ignore_cleanup_errors=True) as own:
            host, inherited = Host(own), functools.partial(_inherited, self._id)
            return work(lambda method, *arguments: method(host, *arguments), inherited)


def _inherited(key: str) -> str | Subject:
    return _guests[key]._subject


class _Lodge:
    """Starts the host when it is needed, and again once the environment has changed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._host: processes.Resident | None = None
        self._variables: Mapping[str, str] = {}  # torch reads many when it is imported
        # Unlike `atexit`, this comes before `multiprocessing` waits for its processes.
        multiprocessing.util.Finalize(None, self._stop, exitpriority=0)

    def ask(self, folder: str, path: Sequence[str], method: _Ask, *arguments: object) -> Any:
        with self._lock:
            try:
                host = self._running()
                host.ask(Host.follow, folder, path, os.environ.get(_TEST))
                return host.ask(method, *arguments)
            except UsageError:
                raise
            except BaseException:  # such as Ctrl-C, or a test's own time limit
                self._stop()
                raise
            finally:
                self._print()

    def _running(self) -> processes.Resident:
        variables = {name: value for name, value in os.environ.items() if name != _TEST}
        if self._host is None or variables != self._variables or not self._host.process.is_alive():
            self._stop()
            self._scratch, self._variables = tempfile.mkdtemp(prefix="quantcheck-"), variables
            self._host = processes.Resident(Host.of_its_own, self._scratch, fork=False)
        return self._host

    def _print(self) -> None:
        """Through this process's streams, so that pytest shows it with the right test."""
        for name in STREAMS if self._host else ():
            with contextlib.suppress(OSError), Path(self._scratch, name).open("r+b") as file:
                getattr(sys, name).write(file.read().decode(errors="replace"))
                file.truncate(0)

    def _stop(self) -> None:
        if self._host is not None:
            self._host.close(gently=True)
            self._print()
            self._host = None
            shutil.rmtree(self._scratch, ignore_errors=True)


@functools.cache
def _lodge(pid: int) -> _Lodge:
    """A fork of the caller needs its own."""
    return _Lodge()
