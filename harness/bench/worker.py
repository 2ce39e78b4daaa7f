"""The process that measures. It says whose turn it is, so that a crash is blamed on that cell."""

import gc
import os
import random
import signal
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from harness.bench.shapes import Shape
from harness.results.records import Manifest, Row
from harness.spec.axes import BASE, MODES, Cell
from harness.spec.generations import GENERATIONS

if TYPE_CHECKING:
    from harness.bench.candidate import Candidate


def serve(pipe: Connection, manifest: Manifest, rounds: int, threads: int) -> None:
    """For each shape and its cells, sends each cell as it is worked on, and then the rows."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the memory profiler's chatter
    from harness.execution.launches import keep_kernels_compilable

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keep_kernels_compilable()
    with tempfile.TemporaryDirectory(prefix="quantcheck-") as scratch:
        # A subject's own kernels would otherwise be cold only on a machine's first night.
        os.environ["TRITON_CACHE_DIR"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = scratch
        bench = _Bench(manifest, rounds, threads, Path(scratch), pipe.send)
        while job := pipe.recv():
            pipe.send(bench.run(*job))


class _Bench:
    def __init__(
        self,
        manifest: Manifest,
        rounds: int,
        threads: int,
        scratch: Path,
        announce: Callable[[Cell | None], None],
    ) -> None:
        import torch

        from harness.bench.clock import Clock
        from harness.plan import Planner

        torch.set_num_threads(threads)
        self._machine, self._rounds, self._scratch, self._announce = (
            manifest.environment,
            rounds,
            scratch,
            announce,
        )
        self._planner, self._device = (
            Planner(replace(manifest.request, axes={"subject": list(manifest.sources.values())})),
            torch.device(self._machine.device),
        )
        self._clock = Clock(self._device)
        # The compiler's own start-up would otherwise count toward the first cold compile.
        modes = [MODES[Cell.from_id(cell).mode] for cell in manifest.cells]
        if any(mode.compiled for mode in modes):
            backend = "inductor" if any(mode.inductor for mode in modes) else "aot_eager"
            torch.compile(torch.sin, backend=backend)(torch.ones(8, device=self._device))

    def run(self, shape: Shape, cells: Sequence[Cell]) -> list[Row]:
        from harness import compat
        from harness.bench.candidate import Candidate
        from harness.bench.problem import Problem
        from harness.environment import context_damage
        from harness.execution.trial import Trial

        self._announce(None)
        generation, problem = GENERATIONS[self._machine.generation], Problem(shape, self._device)
        planned = [self._planner.plan(cell._replace(variant=BASE), generation) for cell in cells]
        candidates = []
        for cell, plan in zip(cells, planned, strict=True):
            assert plan.implementation is not None
            trial = Trial(plan.cell, plan.implementation.build, self._device, generation)
            candidates.append(
                Candidate(cell, trial, problem, Path(tempfile.mkdtemp(dir=self._scratch)))
            )

        def each(
            check: str,
            step: Callable[["Candidate"], object],
            among: Sequence["Candidate"] = candidates,
        ) -> None:
            for candidate in among:
                if candidate.is_sound:
                    self._announce(candidate.cell)
                    with candidate.stage(check):
                        step(candidate)
                    if damage := context_damage(self._device):
                        sys.exit(
                            f"The CUDA context is unusable after {candidate.cell.id}\n{damage}"
                        )

        compiled = [candidate for candidate in candidates if candidate.trial.mode.compiled]
        each("numerics", Candidate.try_at_a_small_size)
        for _ in ("cold", "warm"):
            compat.reset_compiler()
            each("graph_breaks", Candidate.build, compiled)
        each("numerics", Candidate.build, [c for c in candidates if c not in compiled])
        each("numerics", Candidate.judge)

        def settle(candidate: "Candidate") -> None:
            candidate.calls_in_a_turn = self._clock.calls_for_a_turn(candidate.call)

        each("state", settle)
        order, control = random.Random(0), []
        control_calls = self._clock.calls_for_a_turn(self._clock.control)
        gc.collect()
        gc.disable()
        for _ in range(self._rounds):
            control.append(self._clock.turn(self._clock.control, control_calls))
            each(
                "state",
                lambda c: c.take_a_turn(self._clock),
                order.sample(candidates, len(candidates)),
            )
            gc.collect(0)
        gc.enable()
        problem.change_values()
        each("numerics", Candidate.judge)
        each("state", lambda c: c.measure(self._clock, control, self._machine.device_name))
        return [c.row(plan.entries) for c, plan in zip(candidates, planned, strict=True)]
