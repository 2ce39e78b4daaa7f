"""One candidate of a benchmark, taken through its steps in this process."""

from quantcheck.harness.runner.bench.candidate import Candidate
from quantcheck.harness.runner.bench.clock import Clock
from quantcheck.harness.runner.bench.tensors import AFTER, BEFORE
from quantcheck.harness.spec.workloads import parse
from suites.unit.helpers import DEVICE, config_of


def measured(
    builder,
    recipe="fp8_current",
    shape="512x256x384.train",
    op="linear",
    *,
    mode="eager",
    cache=None,
    **where,
):
    config, timer = config_of(builder, op, recipe, mode=mode, **where), Clock(DEVICE)
    candidate = Candidate(config.cell, config, parse(shape, op)[0], cache)
    steps = [candidate.draw, candidate.try_at_a_small_size]
    steps += [candidate.build] * (1 + (mode != "eager"))
    steps += [candidate.judge_the_timed_call, candidate.judge_its_layers]
    steps += [candidate.judge_whole_sums, lambda: candidate.judge(BEFORE)]
    steps += [lambda: candidate.tensors.load()]
    steps += [lambda: candidate.take_a_turn(timer), lambda: candidate.judge(AFTER)]
    for step in (*steps, lambda: candidate.measure(timer, candidate.turns, "a card")):
        if candidate.is_sound:
            with candidate.stage("numerics"):
                step()
    return candidate.row([])
