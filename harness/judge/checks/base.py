"""What a check is, and what it returns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instances import CompilePolicy, Instances
from quantcheck.harness.judge.verdicts import Judged
from quantcheck.harness.results.expectations import Entry
from quantcheck.harness.results.records import Binary, Diagnosis, Evidence
from quantcheck.harness.spec.errors import describe


@dataclass(frozen=True, kw_only=True)
class Finding:
    """It fails if it has `problems`, each saying what was expected and what was seen."""

    problems: Sequence[str] = ()
    value: float | None = None
    limit: float | None = None
    note: str = ""
    tensor: str | None = None  # or the kernel
    target: str | None = None  # the generation, where it is not the device's own
    binary: Binary | None = None
    skipped: bool = False  # `note` then holds the reason
    evidence: Evidence | None = None  # where it is not the device's own
    error: str | None = None  # what the subject raised, if that is the problem
    # A simulation's comes with these: what is expected of it, in place of the cell's own entries.
    entries: Sequence[Entry] | None = None
    diagnosis: Diagnosis | None = None


Findings = list[tuple[str, Finding]]  # each with its check's name


@dataclass(frozen=True)
class CheckResult:
    """All that a check has learned."""

    findings: Sequence[Finding]
    calls: Sequence[Judged] = ()  # those that it put before the oracle, for a diagnosis
    policy: CompilePolicy | None = None  # for the later checks, if theirs must be another
    compile_seconds: float | None = None
    largest: Mapping[str, int] = field(default_factory=dict)  # judged, by dimension


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[CellConfig, Instances], CheckResult]
    applies: Callable[[CellConfig, Instances], bool] = lambda config, instances: True
    # Keeps later checks away from what this one would have found.
    if_skipped: Callable[[CompilePolicy], CompilePolicy] = lambda policy: policy
    # It runs for each absent GPU, on meta tensors, so also where the device cannot run the cell.
    per_target: bool = False
    simulated: bool = False  # it also runs eagerly on a simulation of each target
    # A diagnosis runs it in each layer of the compiler's stack, to find the first that fails.
    locates_layer: bool = False
    layer: str | None = None  # or its failures all lie in this one
    watches_graphs: bool = False  # so a traced step must have given them to `backend`
    judges_compiling: bool = False  # and not the results


def skipped(reason: str, evidence: Evidence | None = None) -> CheckResult:
    return CheckResult([Finding(skipped=True, note=reason, evidence=evidence)])


def failed(problem: str) -> CheckResult:
    return CheckResult([Finding(problems=[problem])])


def unfinished(error: BaseException) -> CheckResult:
    return failed(f"expected the check to finish, saw {describe(error)}")


def counted(problems: Sequence[str], note: str, evidence: Evidence | None = None) -> CheckResult:
    """For a check whose measure is the number of violations."""
    unique = list(dict.fromkeys(problems))
    finding = Finding(problems=unique, value=len(unique), limit=0, note=note, evidence=evidence)
    return CheckResult([finding])
