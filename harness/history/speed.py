"""Finding a step or a drift in one cell's times.

The logarithms of the times are cut into stretches of one level each, by binary segmentation. A
drift becomes a staircase. The last stretch is then held against the fastest one before it.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from quantcheck.harness.results.records import Measurement

# Below this, a change is not reported however quiet the machine: compilers and allocators vary.
SMALLEST_CHANGE = math.log(1.10)
_DEVIATIONS = 3.7  # which noise exceeds on one night in 10,000
_TO_CUT = 3.0  # a cut alone reports nothing, so it needs less
_ESTABLISHED = 3  # runs, so that one lucky night sets no level
# Until a cell has shown its own noise, this counts for as much as that many of its runs.
_USUAL_NOISE, _USUAL_WEIGHT = 0.03, 4

_Logs = NDArray[np.float64]


class Shift(NamedTuple):
    """From an earlier level to the last one. Changes are logarithms of ratios."""

    before_us: float
    change: float
    limit: float  # on a change that noise explains
    control: float  # the change of the fixed workload
    fastest_calls: float  # the change of the 10th percentile
    first: int  # the index of the first run that has it
    is_gradual: bool

    @property
    def is_real(self) -> bool:
        """Most of it is neither the machine's, nor that of a few slow calls."""
        own = (self.change - self.control) / self.change if self.change else 0.0
        return abs(self.change) > self.limit and min(own, self.fastest_calls / self.change) > 1 / 2


class Levels:
    def __init__(
        self, times: Sequence[Measurement], window: int | None = None, shared_noise: float = 0.0
    ) -> None:
        """With a `window`, only that many of an earlier level's last runs set it.

        Two runs show no noise of their own, so they take the `shared_noise` of other cells.
        """
        figures = [(t.median_us, t.control_us, t.p10_us, t.high_us / t.low_us) for t in times]
        self._medians, self._controls, self._fastest, self._intervals = np.log(figures).T
        self._noise = _noise(self._medians) if len(times) > 2 else shared_noise
        self._window = window
        cuts = [0, *_cuts(self._medians, self._noise), len(times)]
        self.stretches = [slice(*pair) for pair in itertools.pairwise(cuts)]

    def slowdown(self) -> Shift:
        """Since the fastest level that lasted, or with no change at all, since the run before."""
        if len(self.stretches) == 1:
            return self.last_change()
        first, *others, last = self.stretches
        lasting = [first, *(each for each in others if each.stop - each.start >= _ESTABLISHED)]
        fastest = min(lasting, key=self._level)
        above = self._level(fastest) + SMALLEST_CHANGE / 2
        slow = [*itertools.takewhile(lambda s: self._level(s) > above, self.stretches[::-1])]
        return self._shift(fastest, last, (slow or [last])[-1])

    def last_change(self) -> Shift:
        count = len(self._medians)
        apart = [slice(0, count - 1), slice(count - 1, count)]
        before, last = self.stretches[-2:] if len(self.stretches) > 1 else apart
        return self._shift(before, last, last)

    def _shift(self, before: slice, last: slice, first: slice) -> Shift:
        before = slice(max(before.start, before.stop - (self._window or before.stop)), before.stop)
        counts = [each.stop - each.start for each in (before, last)]
        between_runs = _DEVIATIONS * self._noise * math.sqrt(sum(1 / count for count in counts))
        within_runs = sum(
            float(self._intervals[each].mean()) / 2 / math.sqrt(count)
            for each, count in zip((before, last), counts, strict=True)
        )
        change, control, fastest_calls = (
            _middle(logs[last]) - _middle(logs[before])
            for logs in (self._medians, self._controls, self._fastest)
        )
        limit = max(SMALLEST_CHANGE, between_runs, within_runs)
        is_gradual = self._level(first) - self._level(before) < change * 2 / 3
        before_us = math.exp(self._level(before))
        return Shift(before_us, change, limit, control, fastest_calls, first.start, is_gradual)

    def _level(self, stretch: slice) -> float:
        return _middle(self._medians[stretch])


def noise_of_cells(cells: Iterable[Sequence[Measurement]]) -> float:
    """From those that were faster in their last run, since no slowdown is among them."""
    changes = np.log([each[-1].median_us / each[-2].median_us for each in cells if len(each) > 1])
    faster = changes[changes < 0]
    return min(math.sqrt(faster @ faster / 2 / max(len(faster), 1)), _USUAL_NOISE)


def _middle(logs: _Logs) -> float:
    """The mean without the highest and the lowest eighth."""
    outer = len(logs) // 8
    return float(np.sort(logs)[outer : len(logs) - outer].mean())


def _noise(logs: _Logs) -> float:
    """From the differences of successive runs, in which a drift is constant and a step is rare."""
    differences = np.diff(logs)
    return min(_scatter(differences - drift) for drift in (0.0, np.median(differences)))


def _scatter(differences: _Logs) -> float:
    scatter = np.abs(differences) / math.sqrt(2)
    rough = max(1.4826 * float(np.quantile(scatter, 0.5, method="lower")), _USUAL_NOISE)
    kept = scatter[scatter < 2.5 * rough]
    return math.sqrt((kept @ kept + _USUAL_WEIGHT * _USUAL_NOISE**2) / (len(kept) + _USUAL_WEIGHT))


def _cuts(logs: _Logs, noise: float) -> list[int]:
    if len(logs) < 2:
        return []
    left = np.arange(1, len(logs))
    apart = np.abs((logs - logs.mean()).cumsum()[:-1]) / np.sqrt(left * left[::-1] / len(logs))
    cut = int(apart.argmax()) + 1
    if apart[cut - 1] <= _TO_CUT * noise:
        return []
    return [*_cuts(logs[:cut], noise), cut, *(cut + each for each in _cuts(logs[cut:], noise))]
