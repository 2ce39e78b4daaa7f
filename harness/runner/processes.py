"""Running a subject's code in a process of its own, so that nothing it does outlasts it."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any, cast

from quantcheck.harness.spec.errors import UsageError

Send = Callable[[Any], None]

_POLL_SECONDS = 0.05
_PROBE_SECONDS = 60
_GENTLE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


class EndedError(Exception):
    """The process ended before its work did."""


def messages_from(
    work: Callable[..., object],
    *arguments: object,
    fork: bool,
    seconds: Callable[[], float] = lambda: math.inf,
    gently: bool = False,
) -> Iterator[Any]:
    """What `work(send, *arguments)` sends, in a fork or else in a new interpreter.

    It catches its own errors, and sends no None. Whatever it has started ends with it.
    `seconds` says how long the next message may take. A process that has others of its own
    must be ended `gently`, with a SIGTERM first, so that it can kill those.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = _start(sender, work, arguments, fork=fork)
    try:
        while (message := _receive(receiver, process, seconds())) is not None:
            yield message
    finally:
        _end(process, gently=gently)
        receiver.close()


class Resident:
    """The object `make(*arguments)`, in a process of its own that lasts until it is closed."""

    def __init__(self, make: Callable[..., object], *arguments: object, fork: bool) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self.process = _start(theirs, _answer, (theirs, make, arguments), fork=fork)

    def ask(self, method: Callable[..., Any], *arguments: object, seconds: float = math.inf) -> Any:
        """Returns `method(the object, *arguments)`. Any error but a `UsageError` ends it."""
        with contextlib.suppress(OSError):  # it has ended, and the answer says how
            self._pipe.send((method, arguments))
        answer, error = _receive(self._pipe, self.process, seconds)
        if error:
            raise error
        return answer

    def signal(self, number: int) -> None:
        """To the process, and to whatever it has started."""
        _signal_group(self.process, number)

    def close(self, *, gently: bool = False) -> None:
        if not self._pipe.closed:
            _end(self.process, gently=gently)
            self._pipe.close()


class Peer:
    """`work(pipe, *arguments)` in a process of its own, which ends with this context."""

    def __init__(self, work: Callable[..., object], *arguments: object, fork: bool) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = _start(theirs, _converse, (theirs, work, arguments), fork=fork)

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *error: object) -> None:
        _end(self._process, gently=False)
        self._pipe.close()

    @staticmethod
    def ready(peers: Sequence["Peer"]) -> list[int]:
        """Those that have sent something, or have ended, within a moment."""
        heard = wait([peer._pipe for peer in peers], _POLL_SECONDS)
        return [i for i, p in enumerate(peers) if p._pipe in heard or not p._process.is_alive()]

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # it has ended, and `receive` says how
            self._pipe.send(message)

    def receive(self) -> Any:
        return _receive(self._pipe, self._process, math.inf)

    def interrupt(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.kill(cast("int", self._process.pid), number)


def can_fork() -> bool:
    """Neither CUDA nor autograd's device threads work in a fork of a process that started them."""
    try:
        return all(list(messages_from(_probe, fork=True, seconds=lambda: _PROBE_SECONDS)))
    except (EndedError, TimeoutError):
        return False


def kill_children() -> None:
    for process in multiprocessing.active_children():
        _kill(process)


def end_with_the_parent() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _probe(send: Send) -> None:
    import torch

    try:
        torch.set_num_threads(1)
        if torch.cuda.device_count():
            torch.cuda.init()
        with torch.enable_grad():
            torch.ones((), requires_grad=True).backward()
    except RuntimeError:
        send(False)


def _start(
    pipe: Connection, work: Callable[..., object], arguments: tuple[object, ...], *, fork: bool
) -> BaseProcess:
    context: Any = multiprocessing.get_context("fork" if fork else "spawn")
    process: BaseProcess = context.Process(target=_serve, args=(pipe, work, arguments))
    # A spawn would run the caller's script again, and settle how the caller starts processes.
    main, method = sys.modules["__main__"], multiprocessing.get_start_method(allow_none=True)
    sys.modules["__main__"] = main if fork else ModuleType("__main__")
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), pipe:
            process.start()
    finally:
        sys.modules["__main__"] = main
        multiprocessing.set_start_method(method, force=True)
    return process


def _answer(
    send: Send, pipe: Connection, make: Callable[..., object], arguments: tuple[object, ...]
) -> None:
    made = make(*arguments)
    while True:
        try:
            method, given = pipe.recv()
        except EOFError:
            sys.exit()
        try:
            answer: tuple[object, UsageError | None] = method(made, *given), None
        except UsageError as error:
            answer = None, error
        _flush()
        send(answer)


def _converse(
    send: Send, pipe: Connection, work: Callable[..., object], arguments: tuple[object, ...]
) -> None:
    work(pipe, *arguments)


def _serve(pipe: Connection, work: Callable[..., object], arguments: tuple[object, ...]) -> None:
    os.setsid()  # its children can then be killed with it, and Ctrl-C fails no cell
    end_with_the_parent()
    work(pipe.send, *arguments)
    _flush()
    pipe.send(None)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    ctypes.CDLL(None).fflush(None)


def _receive(pipe: Connection, process: BaseProcess, seconds: float) -> Any:
    """A child of the process may hold the pipe open, so its end says nothing."""
    deadline = time.monotonic() + seconds
    while True:
        was_alive = process.is_alive()
        if pipe.poll(_POLL_SECONDS):
            with contextlib.suppress(EOFError, OSError):
                return pipe.recv()
            time.sleep(_POLL_SECONDS)
        if not was_alive:
            status = process.exitcode or 0
            words = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise EndedError(words)
        if time.monotonic() > deadline:
            raise TimeoutError


def _end(process: BaseProcess, *, gently: bool) -> None:
    if gently:
        process.terminate()
        process.join(_GENTLE_SECONDS)
    _kill(process)
    process.join()


def _kill(process: BaseProcess) -> None:
    process.kill()
    _signal_group(process, signal.SIGKILL)


def _signal_group(process: BaseProcess, number: int) -> None:
    assert process.pid is not None
    with contextlib.suppress(OSError):  # it had no children, or no group yet
        os.killpg(process.pid, number)
