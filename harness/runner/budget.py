"""What a run with `--budget` does beside its cells: it ends on time, and it surveys the GPU."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from quantcheck.harness.results.records import Comparison, Environment
from quantcheck.harness.runner.processes import EndedError, Send, kill_children, messages_from
from quantcheck.harness.spec.generations import GENERATIONS

_CLOSING_SECONDS = 7.0  # to stop the workers and write the report
_AGAIN_SECONDS = 0.05
_GPU_BYTES_FOR_A_WORKER = 3 << 30  # its CUDA context, and a cell at real sizes


class Deadline:
    """It interrupts the main thread as Ctrl-C does, but never while a row is being written."""

    def __init__(self, seconds: float | None, started: float) -> None:
        closing = min(_CLOSING_SECONDS, (seconds or 0) / 4)
        self._moment = None if seconds is None else started + seconds - closing
        self.has_passed, self._is_held = False, False

    @contextlib.contextmanager
    def armed(self) -> Iterator[None]:
        if self._moment is None:
            yield
            return
        before = signal.signal(signal.SIGALRM, self._ring)
        signal.setitimer(signal.ITIMER_REAL, max(self._moment - time.monotonic(), _AGAIN_SECONDS))
        try:
            yield
        finally:
            self.disarm()
            signal.signal(signal.SIGALRM, before)

    @property
    def seconds_left(self) -> float:
        return max((self._moment or 0.0) - time.monotonic(), 0.0)

    def disarm(self) -> None:
        if self._moment is not None:
            signal.setitimer(signal.ITIMER_REAL, 0)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        before, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = before

    def _ring(self, *_: object) -> None:
        if self._is_held:
            signal.setitimer(signal.ITIMER_REAL, _AGAIN_SECONDS)
            return
        self.has_passed = True
        raise KeyboardInterrupt


def sharing_workers(machine: Environment, cores: int) -> int:
    """As many as there are cores, if the GPUs have the memory."""
    if not machine.gpus:
        return cores
    import torch

    memory = torch.cuda.get_device_properties(0).total_memory
    return max(min(cores, machine.gpus * (memory // _GPU_BYTES_FOR_A_WORKER)), machine.gpus)


class Survey:
    """It runs beside the cells, in a process of its own, since a refused call may harm CUDA."""

    def __init__(self, generation: str) -> None:
        self.comparisons: list[Comparison] = []
        self.problem: str | None = None
        self._thread = threading.Thread(target=self._run, args=[generation])
        self._thread.daemon = True
        self._thread.start()

    def finish(self, seconds: float) -> None:
        """Waits so long for it, and then ends it."""
        self._thread.join(seconds)
        if self._thread.is_alive():
            kill_children()
            self._thread.join()
            self.problem = "it had not ended when the run did"

    def _run(self, generation: str) -> None:
        try:
            for message in messages_from(_survey, generation, fork=False):
                if isinstance(message, str):
                    self.problem = message
                    return
                self.comparisons.append(message)
        except EndedError as error:
            self.problem = f"its process died ({error})"


def _survey(send: Send, generation: str) -> None:
    from quantcheck.harness.execution.simulation.survey import compared
    from quantcheck.harness.spec.errors import describe

    try:
        for comparison in compared(GENERATIONS[generation]):
            send(comparison)
    except Exception as error:
        send(f"it raised {describe(error)}")
