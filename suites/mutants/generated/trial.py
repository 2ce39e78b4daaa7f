"""Running an original or a changed program, each time in a process of its own."""

import builtins
import contextlib
import functools
import gc
import hashlib
import itertools
import os
import pickle
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from filelock import FileLock

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.isolation import isolated
from quantcheck.harness.judge.cell import run_cell
from quantcheck.harness.judge.checks import numerics
from quantcheck.harness.judge.outcomes import conclude
from quantcheck.harness.judge.simulation import simulate_cell
from quantcheck.harness.judge.verdicts import problems
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.results.records import Evidence, Outcome
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.runner.processes import EndedError, Send, messages_from
from quantcheck.harness.spec.errors import Unsupported, describe
from quantcheck.harness.spec.generations import find_target
from quantcheck.suites.mutants import gates
from quantcheck.suites.mutants.generated import forms, fuzz, witness
from quantcheck.suites.mutants.generated.places import Place, shown_name
from quantcheck.suites.mutants.generated.rewrites import FORMS
from quantcheck.suites.mutants.generated.source import Change, import_with

_RUNS, _COSTLY_RUNS = 8, 3  # the second where a kernel is interpreted, or a model compiled
# These quantise no value that they have computed, so no legal rounding can flip a code.
_ONE_STAGE = ("quantize", "linear", "grouped_linear", "gemm", "grouped_gemm")
_MORE_BYTES = 2**32  # than its process starts with, since a changed size may take any
_PATIENCE = 3  # times the survey, which makes each call more than once


@dataclass(frozen=True)
class Survey:
    """What the original has shown in one place."""

    problem: str = ""  # why no fault can be judged there
    lines: Mapping[tuple[str, str], frozenset[int]] = field(default_factory=dict)  # by path, name
    results: str = ""  # the file with its results on the search's calls
    seconds: float = 0.0
    passes_at_once: bool = False  # on the usual inputs, with no xfail's help
    is_stochastic: bool = False


class Look(NamedTuple):
    """What the search has found in a changed program, in the place where that was drawn."""

    error: str = ""
    witness: str = ""
    peers: Sequence[str] | None = None


@dataclass(frozen=True)
class Trials:
    planner: Planner
    scratch: Path
    seeks_witnesses: bool = True  # or else a survey makes only one run of calls
    forms: int = 2  # of the original, whose distances give the limits
    seed: int = 0  # of a changed program's stochastic rounding

    def survey(self, place: Place) -> Survey:
        try:
            found: Survey = self._apart(self._survey, (), place)
        except _LostError as error:
            return Survey(str(error))
        return found

    def look(self, change: Change, place: Place, survey: Survey) -> Look:
        try:
            seconds = _PATIENCE * survey.seconds + 30
            found: Look = self._apart(self._look, [change], place, survey, seconds=seconds)
        except _LostError as error:
            return Look(str(error))
        return found

    def moves_a_bit(self, changes: Sequence[Change], place: Place, survey: Survey) -> bool:
        try:
            return bool(self._apart(self._moves_a_bit, changes, place, survey))
        except _LostError:
            return True

    def failure(self, changes: Sequence[Change], place: Place, *, whole: bool = True) -> str:
        """The first of a whole cell, or of its usual inputs. A crash or a hang is one too."""
        try:
            return str(self._apart(self._failure if whole else self._usual_failure, changes, place))
        except _LostError as error:
            return str(error)

    def fails_as_it_is(self, place: Place) -> bool:
        """The first worker to ask runs it."""
        path = self.scratch / hashlib.sha256(str(place).encode()).hexdigest()
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                path.write_text(self.failure((), place), "utf-8")
            return bool(path.stat().st_size)

    def _apart(
        self,
        work: Callable[..., object],
        changes: Sequence[Change],
        *given: object,
        seconds: float = 0,
    ) -> Any:
        seconds = seconds or self.planner.request.simulation_timeout
        with tempfile.TemporaryDirectory(dir=self.scratch, ignore_cleanup_errors=True) as own:
            arguments = Path(own), changes, work, *given
            try:
                (found,) = messages_from(_serve, *arguments, fork=True, seconds=lambda: seconds)
            except EndedError as error:
                raise _LostError(f"the process died ({error})") from None
            except TimeoutError:
                raise _LostError(f"no result within {seconds:.0f} s") from None
        if isinstance(found, _LostError):
            raise found
        return found

    def _survey(self, place: Place) -> Survey:
        started = time.perf_counter()
        lines: dict[str, set[int]] = defaultdict(set)
        # A function whose result is cached runs only in the first call.
        with place.entered(self.planner) as config, _started(config, lines) as instances:
            passes_at_once = not _usual_failure(config, instances)
            if not (passes_at_once or place.planned(self.planner).entries):
                return Survey("the original fails there")
            # A model's gates would be on its loss, for which none of them is written.
            has_gates = self.seeks_witnesses and not config.op.model
            standards = (
                gates.standards(instances, gates.gaussian_calls(config)) if has_gates else {}
            )
            is_one_stage = place.cell.op in _ONE_STAGE
            runs = functools.partial(self._runs, place, instances)
            with _noting_lines(lines):
                originals = list(_results(instances, runs()))
            is_stochastic = config.inputs.is_stochastic
            count = (self.forms if is_stochastic or not is_one_stage else 1) * self.seeks_witnesses
            other_forms = [
                list(_results(instances, runs(form * (not is_one_stage)), seed=form))
                for form in range(1, count + 1)
            ]
            floor = witness.EXACT if is_one_stage and not config.op.has_gemm else witness.ROUNDED
            with dispatch.unwatched():
                known = [
                    witness.known(first, others, floor) if all((first, *others)) else {}
                    for first, *others in zip(originals, *other_forms, strict=True)
                ]
        with tempfile.NamedTemporaryFile(dir=self.scratch, delete=False) as file:
            pickle.dump((known, standards), file)
        names = {path: shown_name(path, self.planner, place.cell.subject) for path in lines}
        own = {(str(Path(p).resolve()), n): frozenset(lines[p]) for p, n in names.items() if n}
        seconds = time.perf_counter() - started
        return Survey("", own, file.name, seconds, passes_at_once, is_stochastic)

    def _look(self, place: Place, survey: Survey) -> Look:
        known, standards = pickle.loads(Path(survey.results).read_bytes())
        with place.entered(self.planner) as config, _started(config) as instances:
            runs, error = self._runs(place, instances), ""
            results = _results(instances, runs, self.seed)
            each = zip(itertools.chain(*runs), results, known, strict=False)
            for inputs, got, own in each:
                differs = witness.lost_nan if inputs.family.nonfinite else witness.difference
                with dispatch.unwatched():
                    words = got and differs(got, own)
                if words:
                    peers = _peers(instances, standards) if standards else None
                    return Look("", f"{inputs.label}: {words}", peers)
                error = error or f"it raises in {inputs.label}" * bool(own and not got)
        return Look(error)

    def _moves_a_bit(self, place: Place, survey: Survey) -> bool:
        known, _ = pickle.loads(Path(survey.results).read_bytes())
        with place.entered(self.planner) as config, _started(config) as instances:
            each = zip(_results(instances, self._runs(place, instances)), known, strict=True)
            return any(witness.has_moved(got, own) for got, own in each)

    def _runs(self, place: Place, instances: Instances, dither: int = 0) -> list[list[Inputs]]:
        config, found = instances.config, place.planned(self.planner).implementation
        count = _COSTLY_RUNS if instances.kernels or config.mode.compiled else _RUNS
        count = count if self.seeks_witnesses else 1
        wide, ragged = place.cell.op in _ONE_STAGE, bool(found and "ragged" in found.variants)
        return fuzz.runs(config, count, wide=wide, ragged=ragged, dither=dither)

    def _usual_failure(self, place: Place) -> str:
        with place.entered(self.planner) as config, _started(config) as instances:
            return _usual_failure(config, instances)

    def _failure(self, place: Place) -> str:
        def load() -> CellConfig:
            return replace(place.config(self.planner), stops_early=not entries)

        entries = place.planned(self.planner).entries
        if place.target:
            target = find_target(place.target)
            findings = simulate_cell(load, target, entries).on(target, entries).findings
            row = conclude(place.cell, Evidence.OFFLINE, findings, ())
        else:
            row = run_cell(load(), entries).row
        return row.reason * (row.outcome is Outcome.FAILED)


class _LostError(Exception):
    """It raised, died or hung."""


def _serve(
    send: Send, folder: Path, changes: Sequence[Change], work: Callable[..., object], *given: object
) -> None:
    gc.freeze()
    setattr(builtins, FORMS, forms)
    held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (held + _MORE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["TMPDIR"] = tempfile.tempdir = str(folder)
    with Path(os.devnull).open("w") as nowhere:
        for stream in (1, 2):
            os.dup2(nowhere.fileno(), stream)
    try:
        import_with(changes, folder)
        send(work(*given))
    except BaseException as error:
        is_refusal = isinstance(error, Unsupported)
        send(_LostError(f"unsupported: {error}" if is_refusal else describe(error).splitlines()[0]))


@contextlib.contextmanager
def _started(config: CellConfig, lines: dict[str, set[int]] | None = None) -> Iterator[Instances]:
    instances = Instances(config)
    with isolated(config), instances.interpreting():
        with contextlib.nullcontext() if lines is None else _noting_lines(lines):
            instances.run_eagerly()
        instances = instances.for_its_launches()
        with instances.tracing_launches():
            yield instances


def _usual_failure(config: CellConfig, instances: Instances) -> str:
    calls = numerics.judged_on(config, instances, config.inputs)
    found = (each for call in calls for each in problems(call.verdicts, config.inputs.label))
    return next((f"numerics: {each}" for each in found), "")


def _peers(instances: Instances, standards: gates.Standards) -> list[str]:
    try:
        answers = gates.answers(instances, gates.gaussian_calls(instances.config))
    except Exception:
        answers = {}
    return sorted(gates.rejecting(instances.config, answers, standards))


def _results(
    instances: Instances, runs: Sequence[Sequence[Inputs]], seed: int = 0
) -> Iterator[witness.Results]:
    """A call that raises has none. The seed is for stochastic rounding."""
    torch.manual_seed(seed)
    for calls in runs:
        build = functools.cache(functools.partial(instances.build, calls[0]))
        for inputs in calls:
            try:
                if instances.config.fixed_weights:
                    seen = instances.build(own := replace(inputs, rebuilt=True)).run(own)
                else:
                    seen = (instances.main if instances.config.mode.compiled else build()).run(
                        inputs
                    )
                with dispatch.unwatched():
                    results = witness.results_of(seen)
            except Exception:
                results = {}
            yield results


@contextlib.contextmanager
def _noting_lines(lines: dict[str, set[int]]) -> Iterator[None]:
    def in_a_frame(frame: FrameType, event: str, argument: object) -> Any:
        lines[frame.f_code.co_filename].add(frame.f_lineno)
        return in_a_frame

    def at_a_call(frame: FrameType, event: str, argument: object) -> Any:
        return None if frame.f_code.co_filename.startswith(folders) else in_a_frame

    libraries = (sys.modules.get(name) for name in ("torch", "triton", "quantcheck.harness"))
    folders = tuple(f"{folder}/" for each in libraries if each for folder in each.__path__)
    sys.settrace(at_a_call)
    try:
        yield
    finally:
        sys.settrace(None)
