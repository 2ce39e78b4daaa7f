"""One rank's view of the others. All run the same checks, and must take the same path."""

import contextlib
import datetime
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from quantcheck.harness.compat import collectives, dispatch
from quantcheck.harness.spec.errors import describe

_T = TypeVar("_T")


class Meeting(NamedTuple):
    """What a rank sends to the process that started it. It gets back all ranks' `value`s."""

    place: str
    value: bytes = b""
    error: str = ""  # that the subject raised
    is_patient: bool = False  # the first rank has work of its own, so the others may wait long


@dataclass(frozen=True, eq=False)
class Ranks:
    """They meet through pipes, so a subject's collectives are the only ones that there are."""

    index: int = 0
    mesh: DeviceMesh | None = None
    half: DeviceMesh | None = None  # the half of `mesh` in which this rank lies
    pipe: Connection | None = None
    _alone: list[None] = field(default_factory=list)  # not empty while the first works alone

    @property
    def size(self) -> int:
        return self.mesh.size() if self.mesh else 1

    @property
    def own(self) -> int:
        """Its place in the mesh."""
        return self.index % self.size

    @property
    def device(self) -> torch.device:
        on_gpu = self.mesh is not None and self.mesh.device_type == "cuda"
        return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def halved(self) -> "Ranks":
        """Both halves do the same, and the first one's results count."""
        return replace(self, mesh=self.half)

    def gathered(self, place: str, value: _T) -> list[_T]:
        if self.pipe is None:
            return [value]
        with dispatch.unwatched():
            answers = self._meet(Meeting(place, pickle.dumps(value)))
            return list(map(pickle.loads, answers[: self.size]))

    def on_the_first(self, place: str, work: Callable[[], _T]) -> _T:
        """For what calls no subject: it is worked out once, and all get the same answer."""
        if self.pipe is None or self._alone:
            return work()
        self._alone.append(None)
        try:
            outcome: tuple[object, Exception | None] = work() if not self.index else None, None
        except Exception as error:
            outcome = None, error
        finally:
            self._alone.clear()
        answer: _T
        meeting = Meeting(place, pickle.dumps(outcome), is_patient=True)
        answer, raised = pickle.loads(self._meet(meeting)[0])
        if raised:
            raise raised
        return answer

    @contextlib.contextmanager
    def together(self, place: str) -> Iterator[None]:
        """Around the subject's code. An error on only some ranks ends the cell."""
        try:
            yield
        except (Exception, SystemExit) as error:
            self._meet(Meeting(place, error=describe(error)))
            raise
        self._meet(Meeting(place))

    def pooled(self, place: str, problems: Sequence[str]) -> list[str]:
        """Those of all ranks. One that only some have names them."""
        each, named = self.gathered(place, list(problems)), []
        for problem in dict.fromkeys(problem for own in each for problem in own):
            ranks = [str(rank) for rank, own in enumerate(each) if problem in own]
            named.append(problem + f" (on rank {', '.join(ranks)})" * (len(ranks) < len(each)))
        return named if self.pipe else list(problems)

    def _meet(self, meeting: Meeting) -> list[bytes]:
        if self.pipe is None:
            return []
        self.pipe.send(meeting)
        answers: list[bytes] = self.pipe.recv()
        return answers


def joined(
    index: int, size: int, pipe: Connection, store: str, gpu: int | None, seconds: float
) -> Ranks:
    """Starts the default process group: with NCCL on GPUs, and otherwise with gloo on loopback."""
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    if gpu is None:
        collectives.teach_gloo_narrow_dtypes()
    else:
        torch.cuda.set_device(gpu)
    dist.init_process_group(
        "gloo" if gpu is None else "cpu:gloo,cuda:nccl",
        store=dist.FileStore(store, size),  # type: ignore[attr-defined]
        rank=index,
        world_size=size,
        timeout=datetime.timedelta(seconds=seconds),
    )
    kind = "cpu" if gpu is None else "cuda"
    halves = init_device_mesh(kind, (2, size // 2), mesh_dim_names=("halves", "ranks"))
    # Not the default group, as in real training, so that code which forgets its group shows.
    return Ranks(index, DeviceMesh.from_group(dist.new_group(), kind), halves["ranks"], pipe)
