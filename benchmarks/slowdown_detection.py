"""How often the rule for a slowdown is right, on made-up times with 3% noise.

    python -m benchmarks.slowdown_detection

A history has 5 to 40 steady nights, and then a step of 15% or a drift that totals 25% over 5 to 40
nights. The benchmark and its control have independent noise.
"""

import math
import random
from collections.abc import Sequence

import click

from benchmarks.made_up_runs import measurement
from quantcheck.harness.history.speed import Levels, Shift, noise_of_cells
from quantcheck.harness.results.records import Measurement

NOISE, STEP, DRIFT = 0.03, 1.15, 1.25
_STEADY_NIGHTS, _CELLS = 60, 20


def noisy(factors: Sequence[float], rng: random.Random) -> list[Measurement]:
    def drawn(level: float) -> float:
        return level * math.exp(rng.gauss(0, NOISE))

    return [measurement(drawn(100 * factor), control=drawn(50)) for factor in factors]


def slowdown(times: Sequence[Measurement], shared_noise: float = 0.0) -> Shift | None:
    shift = Levels(times, shared_noise=shared_noise).slowdown()
    return shift if shift.is_real and shift.change > 0 else None


def steps_found(histories: int, nights: int, rng: random.Random) -> float:
    """The share that is open on that night of the step, and dated within two nights."""
    found = 0
    for steady in (rng.randint(5, 40) for _ in range(histories)):
        shift = slowdown(noisy([1.0] * steady + [STEP] * nights, rng))
        found += shift is not None and abs(shift.first - steady) <= 2
    return found / histories


def drifts_found(histories: int, rng: random.Random) -> float:
    """The share that is open on the drift's last night."""
    found = 0
    for steady, nights in ((rng.randint(5, 40), rng.randint(5, 40)) for _ in range(histories)):
        drift = [DRIFT ** (night / nights) for night in range(1, nights + 1)]
        found += slowdown(noisy([1.0] * steady + drift, rng)) is not None
    return found / histories


def false_alarms(histories: int, rng: random.Random, nights: int = _STEADY_NIGHTS) -> float:
    """For each 1,000 cell-nights, with every night from the second on judged as it comes."""
    alarms = 0
    for _ in range(histories // _CELLS):
        cells = [noisy([1.0] * nights, rng) for _ in range(_CELLS)]
        for night in range(2, nights + 1):
            shared = noise_of_cells(times[:night] for times in cells)
            alarms += sum(slowdown(times[:night], shared) is not None for times in cells)
    return 1000 * alarms / (histories // _CELLS * _CELLS * (nights - 1))


@click.command(help=__doc__)
@click.option("--histories", default=2000, type=click.IntRange(min=_CELLS))
@click.option("--seed", default=0)
def main(histories: int, seed: int) -> None:
    rng = random.Random(seed)
    for night in (1, 2, 3, 7, 30):
        print(f"Steps open and dated on night {night}: {steps_found(histories, night, rng):.1%}")
    print(f"Drifts open on their last night: {drifts_found(histories, rng):.1%}")
    for nights in (10, _STEADY_NIGHTS):
        alarms = false_alarms(histories, rng, nights)
        print(f"False alarms in 1,000 cell-nights, over the first {nights}: {alarms:.2f}")


if __name__ == "__main__":
    main()
