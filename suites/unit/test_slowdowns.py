"""The rule for a slowdown, on a sample of the benchmark's histories."""

import random

from benchmarks.slowdown_detection import drifts_found, false_alarms, noisy, slowdown, steps_found
from quantcheck.harness.history.speed import Levels


def test_steps_and_drifts_are_found_with_few_false_alarms():
    rng = random.Random(1)
    assert steps_found(400, 5, rng) >= 0.95
    assert drifts_found(200, rng) >= 0.95
    assert false_alarms(300, rng, nights=40) < 1


def test_a_drift_does_not_widen_the_limit():
    steady, drifting = ([nightly**n for n in range(30)] for nightly in (1.0, 1.08))
    limits = [Levels(noisy(each, random.Random(0)))._noise for each in (steady, drifting)]
    assert limits[1] < 1.1 * limits[0]
    assert slowdown(noisy(drifting, random.Random(0))).is_gradual


def test_a_window_takes_the_level_from_the_last_runs_before_a_slowdown():
    times = noisy([1.0] * 8 + [2.0], random.Random(0))
    assert round(Levels(times, window=1).slowdown().before_us, 6) == round(times[-2].median_us, 6)
