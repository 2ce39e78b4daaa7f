"""One subject, recipe and mode on one workload: built, judged, and then measured."""

import contextlib
import functools
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantcheck.harness.compat import compiler, profiler
from quantcheck.harness.execution.compiled import CallLog, Logged
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.gemm_path import gemm_path
from quantcheck.harness.execution.instance import Observation, Results, copy_to_cpu, same_bits
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.judge.checks.base import Finding
from quantcheck.harness.judge.outcomes import conclude
from quantcheck.harness.judge.timing import WARM_UP_CALLS
from quantcheck.harness.judge.verdicts import Verdicts, call_repeatedly, judged_calls
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.verdict import Showable
from quantcheck.harness.results.expectations import Entry
from quantcheck.harness.results.records import EMULATED, Evidence, Measurement, Outcome, Row
from quantcheck.harness.runner.bench.clock import Clock, Roof, Turn, median_and_interval
from quantcheck.harness.runner.bench.stretches import ignored_stretches
from quantcheck.harness.runner.bench.sums import has_fillers, stretched_sums
from quantcheck.harness.runner.bench.tensors import (
    BEFORE,
    DENSE,
    QUIET,
    TIMED,
    Draw,
    Tensors,
    inputs_of,
    timed_config,
)
from quantcheck.harness.runner.bench.tiles import not_finite, stray_tiles
from quantcheck.harness.spec.axes import Cell
from quantcheck.harness.spec.errors import Unsupported, describe
from quantcheck.harness.spec.formats import FLOAT32
from quantcheck.harness.spec.recipes import UNQUANTISED
from quantcheck.harness.spec.workloads import Workload


class Candidate:
    def __init__(self, cell: Cell, config: CellConfig, workload: Workload, cache: Path) -> None:
        self.cell, self._workload, self._cache = cell, workload, cache
        self._base, self.config = replace(config, timed=True), timed_config(config, workload)
        self._instances = Instances(self.config)
        self._built = functools.partial(self._instances.build, rewrites=not workload.unfused)
        self.turns: list[Turn] = []
        self._calls_in_a_turn = 1
        self._findings: list[tuple[str, Finding]] = []
        self._skip: str | None = None
        self._compile_seconds: list[float] = []
        self._seconds = 0.0
        self._measurement: Measurement | None = None
        self._path: str | None = None

    @property
    def is_sound(self) -> bool:
        return self._skip is None and not any(finding.problems for _, finding in self._findings)

    @contextlib.contextmanager
    def stage(self, check: str) -> Iterator[None]:
        """An error in it fails that check, and takes the candidate out of the rest."""
        started = time.perf_counter()
        try:
            yield
        except Unsupported as reason:
            self._skip = str(reason) or "unsupported"
        except (Exception, SystemExit) as error:
            self._fail(check, f"expected a result, saw {describe(error)}")
        self._seconds += time.perf_counter() - started

    def call(self) -> Results:
        with torch.enable_grad():
            return self._instance.step(self._staged)

    def draw(self) -> None:
        self.tensors = Tensors(self.config, self._workload)
        inputs = inputs_of(self.config, self._workload, BEFORE)
        self._staged = replace(self.tensors.staged, inputs=inputs)

    def try_at_a_small_size(self) -> None:
        """Imports and the like then count toward no time, and interpreted kernels are found."""
        self._instances.run_eagerly()
        if self._instances.evidence is Evidence.OFFLINE:
            raise Unsupported("its kernels would run in Triton's interpreter, which is never timed")
        self._path = gemm_path(self.config, self._instances, eagerly=True)

    def build(self) -> None:
        """The first time with empty caches, and the second with what the first left on disk."""
        skips = compiler.captures_missed()
        with compiler.compile_cache(self._cache):
            timed = self.tensors.staged.inputs
            self._instance = self._built(timed, params=self.tensors.params)
            if self._workload.unfused and self._instance.hooks.rewrite is None:
                raise Unsupported("it has no pass to leave out")
            if isinstance(self._instance.hooks.call, torch.nn.Module):
                self._instance.hooks.call.train(self._workload.trains)
            started = time.perf_counter()
            self.call()
            if self.config.device.type == "cuda":
                torch.cuda.synchronize()
            self._compile_seconds.append(round(time.perf_counter() - started, 3))
            for _ in range(WARM_UP_CALLS):
                self.call()
        if self._instances.uses_cuda_graphs and compiler.captures_missed() > skips:
            self._fail("capture", "expected one whole CUDA graph, but Inductor skipped or split it")

    def judge_the_timed_call(self) -> None:
        """As closely as its op allows. The oracle's sums leave out a dense call's fillers."""
        op, timed = self.config.op, self.tensors.staged.inputs
        if op.is_a_layer:
            wrong = stray_tiles(self.tensors, self.call())
        elif has_fillers(timed):
            wrong = not_finite(self.call())
        else:
            return self.judge(TIMED)
        return self._note(wrong, "") if wrong else None

    def judge_its_layers(self) -> None:
        """Of a whole model, in a twin that has probes."""
        if self.config.op.model:
            inputs = inputs_of(self._base, self._workload, BEFORE)
            draws, verdicts = judged_calls(Instances(self._base).eager(inputs).run, inputs)
            self._note(verdicts, draws[0].places)

    def judge_whole_sums(self) -> None:
        inputs = inputs_of(self.config, self._workload, DENSE)
        sums, setting = stretched_sums(inputs), inputs.setting
        if not sums or setting.accumulator.is_short:
            self.tensors.load()
            if wrong := ignored_stretches(self.tensors, self.call, self._instance.hooks):
                return self._note(wrong, "")
        if sums:
            draws = call_repeatedly(self._run, self._primed(inputs))
            if wrong := {n: v for each in sums for n, v in each.judge(draws).items() if v.problem}:
                self._note(wrong, draws[0].places)
        return None

    def judge(self, draw: Draw) -> None:
        if draw is BEFORE and self.config.setting.recipe.stateful and not self.config.op.is_a_layer:
            # A chain's inner amaxes depend on its scales, which the oracle knows only after this.
            self._run(inputs_of(self.config, self._workload, QUIET))
        inputs = self._primed(inputs_of(self.config, self._workload, draw))
        draws, verdicts = judged_calls(self._run, inputs)
        if draw is BEFORE:
            self._first = draws[0]
        self._note(verdicts, draws[0].places)
        if self.config.fixed_weights and self._ignores_its_input():
            self._fail("numerics", "expected another result for another input, saw the same")

    def _run(self, inputs: Inputs) -> Observation:
        if self.config.fixed_weights:
            return self._built(inputs).run(inputs)
        self.tensors.load(inputs)
        return self._instance.observe(inputs, self.call())

    def _ignores_its_input(self) -> bool:
        """With fixed weights, other values go to other instances than the timed one."""
        results = []
        for _ in range(2):
            self._staged.tensors[0].neg_()
            results.append(copy_to_cpu(self.call()))
        return same_bits(*results)

    def _primed(self, inputs: Inputs) -> Inputs:
        """Or else delayed scaling's scales would come from steps that the oracle has not seen."""
        if inputs.setting.recipe.stateful:
            self._run(inputs)
        return inputs

    def _note(self, verdicts: Verdicts, places: str) -> None:
        self._findings = [found for found in self._findings if found[0] != "numerics"]
        for tensor, verdict in verdicts.items():
            finding = Finding(
                tensor=tensor,
                problems=[verdict.problem + places] if verdict.problem else [],
                value=verdict.value,
                limit=verdict.limit,
                note="sampled blocks, before and after the timing",
            )
            self._findings.append(("numerics", finding))

    def size_its_turns(self, clock: Clock) -> None:
        self._calls_in_a_turn = clock.calls_for_a_turn(self.call)

    def take_a_turn(self, clock: Clock) -> None:
        call = self._instance.call
        logs: Sequence[CallLog] = call.calls if isinstance(call, Logged) else []
        earlier = len(logs)
        if self._calls_in_a_turn > 1:  # a short call would be timed while its process wakes up
            self.call()
        self.turns.append(clock.turn(self.call, self._calls_in_a_turn))
        for log in logs[earlier:]:
            if log.graphs_built or not log.graphs_run:
                what = "compiled" if log.graphs_built else "ran eagerly"
                return self._fail(
                    "recompiles", f"expected timed calls to run a compiled graph, but one {what}"
                )
        return None

    def measure(self, clock: Clock, control: Sequence[Turn], card: str) -> None:
        inputs, (median, low, high) = self._staged.inputs, median_and_interval(self.turns)
        native = inputs.op.has_gemm and self._path != EMULATED
        roof = clock.roof(self.config.generation, card, inputs.setting.recipe, native=native)
        work = inputs.op.work(inputs.setting, inputs.given_sizes, self.tensors.sample)
        flops = work.forward_flops + work.backward_flops * inputs.trains
        moved = _bytes_moved(inputs) if inputs.op.takes_fixed_weights else work.forward_bytes
        tflops, gb_per_second = flops / median / 1e6, moved / median / 1e3
        share = max(tflops / roof.tflops, gb_per_second / roof.gb_per_second) if roof else None
        if roof and roof.rules_out(tflops, gb_per_second):
            return self._fail("numerics", _impossible(tflops, gb_per_second, roof))
        p10, p90 = np.percentile([each for turn in self.turns for each in turn.calls], [10, 90])
        on_host = [each for turn in self.turns for each in turn.on_host]
        cold, warm = self._compile_seconds if self.config.mode.compiled else (None, None)
        figures: dict[str, Any] = {
            "median_us": median,
            "p10_us": float(p10),
            "p90_us": float(p90),
            "low_us": low,
            "high_us": high,
            "control_us": median_and_interval(control)[0],
            "host_us": statistics.median(on_host) if on_host else None,
            "tflops": tflops,
            "gb_per_second": gb_per_second,
            "tokens_per_second": self._workload.tokens / median * 1e6,
            "roof_tflops": roof and roof.tflops,
            "roof_gb_per_second": roof and roof.gb_per_second,
            "roofline_share": share,
            "relative_error": _relative_error(self._first),
        }
        self._measurement = Measurement(
            **{name: value and float(f"{value:.5g}") for name, value in figures.items()},
            rounds=len(self.turns),
            method=clock.method,
            flops=flops,
            bytes_moved=moved,
            cold_compile_seconds=cold,
            warm_compile_seconds=warm,
            peak_bytes=profiler.peak_bytes(self.call, self.config.device),
            saved_bytes=self._instance.saved_bytes(self._staged) if self._workload.trains else None,
        )
        return None

    def row(self, entries: Sequence[Entry]) -> Row:
        if self._skip is not None:
            return Row(cell=self.cell, outcome=Outcome.SKIPPED, reason=self._skip)
        # An xfail is strict only in the matrix, which has all the checks and inputs.
        failures = [(n, None, f.tensor, text) for n, f in self._findings for text in f.problems]
        met = [e for e in entries if any(e.excuses(*failure) for failure in failures)]
        row = conclude(self.cell, self._instances.evidence, self._findings, met)
        bench = self._measurement if row.outcome is Outcome.PASSED else None
        cold = bench.cold_compile_seconds if bench else None
        return replace(
            row, path=self._path, seconds=round(self._seconds, 3), bench=bench, compile_seconds=cold
        )

    def _fail(self, check: str, problem: str) -> None:
        self._findings.append((check, Finding(problems=[problem])))


def _bytes_moved(inputs: Inputs) -> int:
    """The least: each tensor crosses the bus once, and inference may keep its weights cast."""
    signature, sizes, setting = inputs.signature, inputs.given_sizes, inputs.setting
    cast = {} if inputs.trains else dict.fromkeys(signature.weights, setting.recipe.weight.format)
    return (1 + inputs.trains) * sum(
        signature.nbytes(name, sizes, cast.get(name, setting.variant.dtype))
        for name, arg in {**signature.args, **signature.params, **signature.results}.items()
        if not arg.counts
    )


def _relative_error(seen: Observation) -> float | None:
    """Of the output, against the oracle's with nothing quantised or rounded."""
    inputs, setting = seen.inputs, seen.inputs.setting
    if not inputs.op.takes_fixed_weights or inputs.signature.results[OUTPUT].cast:
        return None
    recipe = setting.recipe.with_casts(lambda _: UNQUANTISED)
    plain = replace(setting, recipe=recipe, variant=replace(setting.variant, dtype=FLOAT32))
    expected = inputs.op.expect(plain, inputs.sample, {}).tensors[OUTPUT]
    assert isinstance(expected, Showable)
    exact = expected.legal()
    return float((seen.results[OUTPUT] - exact).norm() / exact.norm())


def _impossible(tflops: float, gb_per_second: float, roof: Roof) -> str:
    return (
        f"expected at most the peak of {roof.tflops:.4g} TFLOP/s and {roof.gb_per_second:.4g} "
        f"GB/s, saw {tflops:.4g} and {gb_per_second:.4g}, which no faster clock explains: some "
        "work was skipped, or ran outside the timing"
    )
