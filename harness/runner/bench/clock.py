"""How a benchmark's calls are timed, and what a machine can do at best."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from quantcheck.harness.spec.generations import Generation
from quantcheck.harness.spec.recipes import Gemm, Recipe

_TURN_SECONDS = 0.02
_MOST_CALLS_IN_A_TURN = 50
_FLUSHED_BYTES = 256 << 20  # more than any GPU's L2 cache
_CONFIDENCE = 0.95
# A data sheet's rates are for its rated clock. An RTX 5090's is 2.41 GHz, and it can pass 3.1.
_OVERCLOCK = 4 / 3


class Turn(NamedTuple):
    """One candidate's calls in one round, in microseconds."""

    calls: list[float]
    on_host: list[float]


class Roof(NamedTuple):
    tflops: float
    gb_per_second: float
    is_a_bound: bool  # a data sheet's is, and a measured one is not

    def rules_out(self, tflops: float, gb_per_second: float) -> bool:
        share = max(tflops / self.tflops, gb_per_second / self.gb_per_second)
        return self.is_a_bound and share > _OVERCLOCK


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self.method = f"wall clock, {torch.get_num_threads()} thread(s)"
        size, dtype = 384, torch.float32
        if self._on_gpu:
            self.method, size, dtype = "device events, cold L2", 2048, torch.bfloat16
            self._flushed = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device=device)
        self._matrix = torch.randn(size, size, device=device, dtype=dtype)

    def control(self) -> None:
        """Fixed work that shows how fast the machine is just now: a GEMM, and small operators."""
        product = self._matrix @ self._matrix
        for _ in range(8):
            product = product.abs() * 0.5

    def calls_for_a_turn(self, call: Callable[[], object]) -> int:
        seconds = min(self.turn(call, 2).calls) / 1e6
        return max(1, min(_MOST_CALLS_IN_A_TURN, round(_TURN_SECONDS / seconds)))

    def turn(self, call: Callable[[], object], count: int) -> Turn:
        """Triton's `do_bench` does the same on a GPU, but cannot let candidates take turns."""
        walls, events = [], []
        for _ in range(count):
            if self._on_gpu:
                events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
                torch.cuda.synchronize()  # a full queue would hold the host up
                self._flushed.zero_()
                events[-1][0].record()
            started = time.perf_counter()
            call()
            walls.append((time.perf_counter() - started) * 1e6)
            if self._on_gpu:
                events[-1][1].record()
        if not self._on_gpu:
            return Turn(walls, [])
        torch.cuda.synchronize()
        return Turn([start.elapsed_time(end) * 1e3 for start, end in events], walls)

    def roof(
        self, generation: Generation, card: str, recipe: Recipe, *, native: bool
    ) -> Roof | None:
        """None for a card whose data sheet is not known."""
        if not generation.is_gpu:
            return self.measured_roof
        gemm = recipe.gemm if native else Gemm.BF16
        for peak in generation.peaks:
            if peak.describes(card):
                return Roof(peak.teraflops(gemm), peak.terabytes_per_second * 1e3, is_a_bound=True)
        return None

    @functools.cached_property
    def measured_roof(self) -> Roof:
        def tflops(dtype: torch.dtype, size: int) -> float:
            matrix = torch.randn(size, size, dtype=dtype)
            return 2 * size**3 / min(self.turn(lambda: matrix @ matrix, 5).calls) / 1e6

        # Without an instruction for it, a large product in bfloat16 would take minutes.
        dtype = max((torch.float32, torch.bfloat16), key=lambda each: tflops(each, 192))
        memory = torch.ones(2, 16 << 20)
        copying = min(self.turn(lambda: memory[0].copy_(memory[1]), 5).calls)
        return Roof(tflops(dtype, 1024), memory.nbytes / copying / 1e3, is_a_bound=False)


def median_and_interval(turns: Sequence[Turn]) -> tuple[float, float, float]:
    """From the order of the turns' medians, since the calls within a turn are not independent."""
    medians = sorted(statistics.median(turn.calls) for turn in turns)
    count, outside = len(medians), 0
    while 2 * sum(math.comb(count, k) for k in range(outside + 2)) / 2**count <= 1 - _CONFIDENCE:
        outside += 1
    return statistics.median(medians), medians[outside], medians[-1 - outside]
