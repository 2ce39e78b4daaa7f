"""Starting a cell's ranks, passing on what they tell each other, and ending them all together."""

import contextlib
import faulthandler
import math
import pickle
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantcheck.harness.execution.ranks import Meeting, Ranks, joined
from quantcheck.harness.results.records import Evidence, Outcome, Row
from quantcheck.harness.runner.processes import EndedError, Peer, Send, can_fork
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import describe, innermost_frames

_DUMP_SECONDS = 0.5
_LEAST_PATIENCE = 5


class Plan(NamedTuple):
    size: int
    first_gpu: int | None
    timeout: float
    fork: bool

    @classmethod
    def here(cls, count: int, device: torch.device, timeout: float) -> "Plan":
        """For a process that is no worker."""
        return cls(count, None if device.type == "cpu" else device.index or 0, timeout, can_fork())


class RanksError(Exception):
    """The ranks cannot go on. It says which of them died, hung or raised, and where."""

    def __init__(self, words: str, *, timed_out: bool = False) -> None:
        super().__init__(words)
        self._outcome = Outcome.TIMEOUT if timed_out else Outcome.CRASHED

    def row(self, cell: Cell, *, on_gpu: bool) -> Row:
        evidence = Evidence.GPU if on_gpu else Evidence.CPU
        return Row(cell=cell, outcome=self._outcome, reason=str(self).strip(), evidence=evidence)


class _Report(NamedTuple):
    message: bytes


def messages_from_ranks(plan: Plan, work: Callable[..., object], *given: object) -> Iterator[Any]:
    """What the first of them sends, where each runs `work(send, ranks, *given)`."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(Peer(_serve, index, plan, folder, work, given, fork=plan.fork))
            for index in range(plan.size)
        ]
        group = _Group(peers, folder, plan.timeout)
        while True:
            yield from group.reports_until_all_meet()
            if not group.answer():
                return


def row_from_ranks(cell: Cell, plan: Plan, judge: Callable[..., Row], *given: object) -> Row:
    """Each runs `judge(ranks, *given)`."""
    try:
        (row,) = messages_from_ranks(plan, _send_row, judge, given)
    except RanksError as error:
        return error.row(cell, on_gpu=plan.first_gpu is not None)
    assert isinstance(row, Row)
    return row


def _send_row(send: Send, ranks: Ranks, judge: Callable[..., Row], given: Sequence[object]) -> None:
    send(judge(ranks, *given))


class _Group:
    def __init__(self, peers: Sequence[Peer], folder: str, timeout: float) -> None:
        self._peers, self._folder, self._timeout = peers, folder, timeout
        self._waiting: dict[int, Meeting] = {}
        self._deadline = math.inf  # from the first meeting, since imports come before it

    def reports_until_all_meet(self) -> Iterator[Any]:
        # Ranks leave a collective together, so one that is long behind another will never come.
        patience, until = max(self._timeout / 10, _LEAST_PATIENCE), math.inf
        latest = min(self._deadline, time.monotonic() + max(self._timeout, 60))
        while len(self._waiting) < len(self._peers):
            for index, message in self._messages():
                if isinstance(message, _Report):
                    yield pickle.loads(message.message)
                else:
                    self._waiting[index] = message
                    if not message.is_patient:
                        until = min(until, time.monotonic() + patience)
            if time.monotonic() > min(until, latest) and len(self._waiting) < len(self._peers):
                raise self._stuck(patience if until < latest else self._timeout)
        self._deadline = min(self._deadline, time.monotonic() + self._timeout)

    def answer(self) -> bool:
        """False once they have all finished."""
        meetings = [self._waiting.pop(index) for index in range(len(self._peers))]
        if len({(each.place, bool(each.error)) for each in meetings}) > 1:
            states = "\n".join(map(_state, range(len(meetings)), meetings))
            raise RanksError(f"expected every rank to take the same path, but\n{states}")
        if meetings[0].place == _END.place and meetings[0].error:
            raise RanksError(f"expected a result, but every rank raised {meetings[0].error}")
        for peer in self._peers:
            peer.send([each.value for each in meetings])
        return meetings[0] != _END

    def _messages(self) -> Iterator[tuple[int, Any]]:
        for index in Peer.ready(self._peers):
            try:
                yield index, self._peers[index].receive()
            except EndedError as error:
                frames = self._frames(index)
                raise RanksError(
                    f"expected a result, but rank {index} died ({error})\n{frames}"
                ) from None

    def _stuck(self, seconds: float) -> RanksError:
        absent = [index for index in range(len(self._peers)) if index not in self._waiting]
        for index in absent:
            self._peers[index].interrupt(signal.SIGUSR1)
        time.sleep(_DUMP_SECONDS)
        lines = [_state(index, meeting) for index, meeting in self._waiting.items()]
        lines += (f"rank {index} was at\n{self._frames(index)}" for index in absent)
        late = ", ".join(map(str, absent))
        words = f"expected rank {late} to finish within {seconds:g} s; " + "\n".join(lines)
        return RanksError(words, timed_out=not any(m.error for m in self._waiting.values()))

    def _frames(self, index: int) -> str:
        log = _log(self._folder, index)
        return innermost_frames(log.read_text(errors="replace")) if log.exists() else ""


_END = Meeting("the cell", is_patient=True)


def _state(index: int, meeting: Meeting) -> str:
    if meeting.error:
        return f"rank {index} raised in {meeting.place}: {meeting.error}"
    return f"rank {index} had finished {meeting.place}"


def _log(folder: str, index: int) -> Path:
    return Path(folder, f"rank-{index}.log")


def _serve(
    pipe: Connection,
    index: int,
    plan: Plan,
    folder: str,
    work: Callable[..., object],
    given: Sequence[object],
) -> None:
    def send(message: object) -> None:
        if not index:
            pipe.send(_Report(pickle.dumps(message)))

    with _log(folder, index).open("w") as log:
        faulthandler.enable(log)
        faulthandler.register(signal.SIGUSR1, log)
        torch.set_num_threads(1)
        gpu, end = plan.first_gpu, _END
        try:
            gpu = None if gpu is None else (gpu + index) % torch.cuda.device_count()
            store = str(Path(folder, "store"))
            work(send, joined(index, plan.size, pipe, store, gpu, 2 * plan.timeout), *given)
        except BaseException as error:
            end = Meeting(_END.place, error=describe(error))
        pipe.send(end)
        pipe.recv()
