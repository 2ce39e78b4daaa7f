"""What the processes of a benchmark do: one for each candidate, and one for the control."""

import gc
import logging
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from quantcheck.harness.compat import compiler
from quantcheck.harness.execution.device import context_damage
from quantcheck.harness.execution.launches import keep_kernels_compilable
from quantcheck.harness.results.cache import inductor_cache
from quantcheck.harness.results.records import Environment, Row
from quantcheck.harness.runner.bench.candidate import Candidate
from quantcheck.harness.runner.bench.clock import Clock, Roof, Turn
from quantcheck.harness.runner.bench.tensors import AFTER, BEFORE
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.spec.axes import BASE, Cell
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.workloads import parse

_CGROUP = Path("/sys/fs/cgroup")


class Seat:
    """Each step returns the candidate's row, if there is nothing more to do."""

    def __init__(
        self,
        cell: Cell,
        planner: Planner,
        machine: Environment,
        threads: int,
        scratch: Path,
    ) -> None:
        keep_kernels_compilable()
        compiler.keep_headers_in(inductor_cache())
        gc.freeze()  # the collector would copy every page that holds a library's objects
        self._cell, self._planner, self._card = cell, planner, machine.device_name
        self._threads, self._cache = threads, Path(tempfile.mkdtemp(dir=scratch))
        self._device, self._generation = (
            torch.device(machine.device),
            GENERATIONS[machine.generation],
        )
        torch.set_num_threads(threads)
        self._clock = Clock(self._device)
        self._workload = parse(cell.variant, cell.op)[0]

    def load(self) -> None:
        # torchao's import logs a deprecation, which every candidate would repeat.
        logging.getLogger("torch.utils._pytree").setLevel(logging.ERROR)
        self._planner.load(self._cell.subject)
        torch.set_num_threads(self._threads)  # whatever the import has set
        cell = self._cell._replace(variant=self._workload.variant or BASE)
        config = self._planner.config(cell, self._device, self._generation)
        self._entries = self._planner.plan(cell, self._generation).entries
        self._candidate = Candidate(self._cell, config, self._workload, self._cache)
        if config.mode.compiled:  # the compiler's own start-up is no part of a cold compile
            backend = "inductor" if config.mode.inductor else "aot_eager"
            torch.compile(torch.sin, backend=backend)(torch.ones(8, device=self._device))

    def prepare(self, index: int) -> Row | None:
        check, step = self.BEFORE_TIMING[index]
        return self._stage(check, lambda: step(self))

    def take_a_turn(self) -> Row | None:
        row = self._stage("state", lambda: self._candidate.take_a_turn(self._clock))
        gc.collect(0)
        return row

    def judge_again(self) -> Row | None:
        gc.enable()
        return self._stage("numerics", lambda: self._candidate.judge(AFTER))

    def measure(self, control: Sequence[Turn], roof: Roof | None) -> Row:
        if roof is not None:
            self._clock.measured_roof = roof
        self._candidate.tensors.load()
        self._stage("state", lambda: self._candidate.measure(self._clock, control, self._card))
        return self._candidate.row(self._entries)

    def _compile(self) -> None:
        if self._candidate.config.mode.compiled:
            compiler.reset_compiler()
            self._candidate.build()

    def _build_eagerly(self) -> None:
        if not self._candidate.config.mode.compiled:
            self._candidate.build()

    def _get_ready(self) -> None:
        self._candidate.tensors.load()
        compiler.stop_compile_workers()
        gc.collect()
        gc.disable()
        torch.cuda.empty_cache()  # of what only judging needed
        self._candidate.size_its_turns(self._clock)

    BEFORE_TIMING: Sequence[tuple[str, Callable[["Seat"], None]]] = (
        ("numerics", lambda seat: seat._candidate.draw()),
        ("numerics", lambda seat: seat._candidate.try_at_a_small_size()),
        ("graph_breaks", _compile),  # cold
        ("graph_breaks", _compile),  # warm
        ("numerics", _build_eagerly),
        ("numerics", lambda seat: seat._candidate.judge_the_timed_call()),
        ("numerics", lambda seat: seat._candidate.judge_its_layers()),
        ("numerics", lambda seat: seat._candidate.judge_whole_sums()),
        ("numerics", lambda seat: seat._candidate.judge(BEFORE)),
        ("state", _get_ready),
    )

    def _stage(self, check: str, step: Callable[[], object]) -> Row | None:
        with self._candidate.stage(check):
            step()
        if damage := context_damage(self._device):
            raise UsageError(f"the CUDA context is unusable after this cell\n{damage}")
        return None if self._candidate.is_sound else self._candidate.row(self._entries)


class Control:
    """It measures the machine, where no subject's settings reach."""

    def __init__(self, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._on_gpu, self._clock = device == "cuda", Clock(torch.device(device))
        self._calls = self._clock.calls_for_a_turn(self._clock.control)
        gc.disable()

    def take_a_turn(self) -> Turn:
        self._clock.control()  # as a candidate does
        return self._clock.turn(self._clock.control, self._calls)

    def measured_roof(self) -> Roof | None:
        return None if self._on_gpu else self._clock.measured_roof

    def free_memory(self) -> list[int]:
        """In bytes: of the machine, of its container and of the GPU, where each is known."""
        free = [1024 * n for n in _numbers(Path("/proc/meminfo"), r"MemAvailable: +(\d+)")]
        used = sum(_numbers(_CGROUP / "memory.stat", r"(?m)^anon (\d+)"))
        free += [limit - used for limit in _numbers(_CGROUP / "memory.max", r"(\d+)")]
        return free + ([torch.cuda.mem_get_info()[0]] if self._on_gpu else [])


def _numbers(path: Path, pattern: str) -> list[int]:
    return list(map(int, re.findall(pattern, path.read_text()))) if path.exists() else []
