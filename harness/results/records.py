"""The records of `cells.jsonl` and `run.json`. Their types are checked when a file is read."""

import datetime
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from quantcheck.harness.spec.axes import AXES, Cell

FORMAT = 1
MOST_SHARDS = 10_000
MATRIX, BENCH, AUDIT = "matrix", "bench", "audit"  # the kinds of run
WHOLE_MODEL = "model"  # as the op of an audit's row. A layer's rows have its GEMMs as theirs
STORED = "stored"  # as the mode of an audit that has only read a checkpoint
UNKNOWN = "unknown"  # as a cause
ACCEPT, RETIRE = "accept", "retire"  # the kinds of ruling

Finite = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]
Count = Annotated[int, Meta(ge=0, le=sys.maxsize)]


class Outcome(StrEnum):
    PASSED = "passed"
    XFAILED = "xfailed"
    SKIPPED = "skipped"
    XPASSED = "xpassed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMEOUT = "timeout"
    MISSING = "missing"

    @property
    def expected(self) -> bool:
        return self in (Outcome.PASSED, Outcome.XFAILED, Outcome.SKIPPED)


NATIVE, EMULATED = "native", "emulated"  # a row's `path`


class Evidence(StrEnum):
    GPU = "gpu"
    CPU = "cpu"
    OFFLINE = "offline"


# A row and its parts have slots: without them, msgspec omits a default that the file left out.
@dataclass(frozen=True, kw_only=True, slots=True)
class Binary:
    """A compiled kernel. Registers and spills are for each thread."""

    instructions: Sequence[str]  # those that multiply matrices
    registers: int
    spilled_bytes: int
    shared_bytes: int

    @classmethod
    def worst_of(cls, binaries: Sequence["Binary"]) -> "Binary":
        return cls(
            instructions=sorted({name for binary in binaries for name in binary.instructions}),
            registers=max(binary.registers for binary in binaries),
            spilled_bytes=max(binary.spilled_bytes for binary in binaries),
            shared_bytes=max(binary.shared_bytes for binary in binaries),
        )

    def __str__(self) -> str:
        return (
            f"{', '.join(self.instructions) or 'no matrix instruction'}; {self.registers} "
            f"registers, {self.spilled_bytes} bytes spilled, {self.shared_bytes} of shared memory"
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class Diagnosis:
    cause: str = UNKNOWN
    operands: Sequence[str] = ()  # the quantised copies that have it
    detail: str = ""
    layer: str | None = None  # the first of the stack in which the failure shows
    legend: str = ""  # of the map
    map: Sequence[str] = ()
    declaration: str = ""  # of a recipe that the subject does satisfy, as Python
    costs: Sequence[str] = ()  # of each of that recipe's departures from the cell's
    unmet: Sequence[str] = ()  # the inputs on which the subject fails that recipe too


@dataclass(frozen=True, kw_only=True, slots=True)
class CheckRecord:
    name: str
    outcome: Outcome
    evidence: Evidence
    value: Count | Finite | None = None
    limit: Count | Finite | None = None
    detail: str = ""
    tensor: str | None = None
    target: str | None = None
    binary: Binary | None = None
    symptoms: Sequence[str] | None = None  # how each failure begins. `detail` has only a few
    diagnosis: Diagnosis | None = None

    @property
    def title(self) -> str:
        which = ", ".join(filter(None, (self.target, self.tensor)))
        return f"{self.name} ({which})" if which else self.name


@dataclass(frozen=True, kw_only=True, slots=True)
class Timing:
    """Median wall-clock times of one call, and the work that it does."""

    forward_us: Positive
    backward_us: Annotated[float, Meta(ge=0, le=sys.float_info.max)] | None
    samples: int
    sizes: Sequence[int]
    forward_flops: int
    backward_flops: int
    forward_bytes: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Measurement:
    """A benchmark's figures for one call, which is forward and backward where it trains."""

    median_us: Positive
    p10_us: Positive
    p90_us: Positive
    low_us: Positive  # these two bound the median with 95% confidence
    high_us: Positive
    control_us: Positive  # of a fixed workload that took its turn beside it
    rounds: Count
    method: str
    host_us: Finite | None  # to launch its work, on a GPU
    flops: Count
    bytes_moved: Count
    tflops: Finite
    gb_per_second: Finite
    tokens_per_second: Finite
    roof_tflops: Finite | None
    roof_gb_per_second: Finite | None
    roofline_share: Finite | None
    cold_compile_seconds: Finite | None
    warm_compile_seconds: Finite | None
    peak_bytes: Count
    saved_bytes: Count | None  # for the backward pass, beside the parameters
    relative_error: Finite | None  # of the output against the unquantised one, if it has weights


@dataclass(frozen=True, kw_only=True, slots=True)
class Audited:
    """What one GEMM of a model's layer computes, and what that costs on the real tensors."""

    recipe: str
    expected: str | None = None
    conventions: str = ""  # by the keys of `declare_recipe`
    flops: Count = 0  # in a checkpoint, for one token
    error: Finite | None = None  # of its result, relative to the unquantised one
    saturated: Finite | None = None  # these two are shares of the operand that has more
    underflowed: Finite | None = None
    staleness: Finite | None = None  # the real amax over the one that a static scale is for
    distance: Finite | None = None  # of its weight from the original, over the nearest rounding's


@dataclass(frozen=True, kw_only=True, slots=True)
class Row:
    cell: Cell
    outcome: Outcome
    reason: str = ""
    evidence: Evidence | None = None  # None where nothing ran
    path: str | None = None
    seconds: Finite = 0.0
    checks: tuple[CheckRecord, ...] = ()
    timing: Timing | None = None
    bench: Measurement | None = None
    compile_seconds: Finite | None = None  # of its first call
    log: str | None = None  # the end of what it printed
    largest: Mapping[str, int] | None = None  # the size that `numerics` judged, by dimension
    audit: Audited | None = None


@dataclass(frozen=True, kw_only=True)
class Environment:
    device: str  # "cpu" or "cuda"
    device_name: str
    generation: str
    undeclared: str | None = None  # its own architecture, where `generation` is only the nearest
    gpus: int = 0
    cuda: str | None = None
    python: str
    platform: str
    versions: Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Request:
    """What was asked for. `axes` holds the axis flags that were given, `subject` among them."""

    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    cells: Sequence[str] = ()  # by id, in place of the axes
    tier: str | None = None
    expect: Sequence[str] = ()
    targets: Sequence[str] = ()
    seed: int = 0
    own_shapes: Sequence[str] = field(default_factory=list)  # as `--shape` spells them
    ranks: int = 2  # of each cell whose variant has several
    timeout: float = 600.0
    bench: bool = True
    shard: Sequence[int] | None = None  # which, from 1, and of how many
    batch: str | None = None  # a name that the shards of one run share
    budget: float | None = None  # in seconds
    earlier: Sequence[str] = field(
        default_factory=list
    )  # runs whose cells a budget leaves to the end

    def __post_init__(self) -> None:
        shard = self.shard
        if shard is not None and not (len(shard) == 2 and 1 <= shard[0] <= shard[1] <= MOST_SHARDS):
            raise ValueError(f"there is no shard {'/'.join(map(str, shard))}")

    @property
    def simulation_timeout(self) -> float:
        """A simulation is far slower than its cell, and includes the import of the subject."""
        return max(3 * self.timeout, 30)


@dataclass(frozen=True, kw_only=True)
class Ruling:
    """An `accept` or a `retire` of an expectations file. It holds for nothing after its day."""

    kind: str
    reason: str
    date: Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\d$")]  # in UTC
    keys: Mapping[str, Sequence[str]] = field(default_factory=dict)  # with what each may be

    def names(self, facts: Mapping[str, Sequence[str]]) -> bool:
        return all(any(each in self.keys[key] for each in facts.get(key, ())) for key in self.keys)

    def reaches(self, moment: datetime.datetime) -> bool:
        return moment.date().isoformat() <= self.date


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One call of torch's scaled GEMM, on a real GPU and on its simulation."""

    call: str
    refused: str | None = None  # these two hold the error's words
    refused_in_simulation: str | None = None
    same_share: Finite | None = None  # of the results, bit for bit, where both gave them
    distance: Finite | None = None  # between them, relative to the GPU's norm

    @property
    def agrees(self) -> bool:
        return bool(self.refused and self.refused_in_simulation) or self.same_share == 1


@dataclass(frozen=True, kw_only=True)
class AuditedModel:
    """What an audit says of the whole model."""

    figures: Mapping[str, Finite] = field(default_factory=dict)
    notes: Sequence[str] = ()  # of what was not checked
    arguments: Sequence[str] = ()  # of `quantcheck audit`, if that made the run


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """`run.json`."""

    format: int = FORMAT
    kind: str = MATRIX
    started: str
    environment: Environment
    request: Request
    workers: int
    sources: Mapping[str, str]  # the `--subject` value for each subject's name
    unmatched_expectations: Sequence[str] = ()
    # What a history needs of the expectations files, which it may not have.
    rulings: Sequence[Ruling] = field(default_factory=list)
    skip_reasons: Sequence[str] = field(default_factory=list)
    home: str | None = None  # the user's folder, which published paths leave out
    # The subjects for which nothing but skips is an error.
    must_judge: Sequence[str] = field(default_factory=list)
    cells: Sequence[str]
    # Of the selection too, but not planned, since their subject does not declare them.
    undeclared_cells: Sequence[str] = field(default_factory=list)
    # Planned too, until the run's budget was spent.
    unreached_cells: Sequence[str] = field(default_factory=list)
    hardware: Sequence[Comparison] = field(default_factory=list)
    audit: AuditedModel | None = None

    @property
    def selected(self) -> set[str]:
        return {*self.cells, *self.undeclared_cells, *self.unreached_cells}

    def __post_init__(self) -> None:
        try:
            datetime.datetime.fromisoformat(self.started).astimezone(datetime.UTC)
        except (ValueError, OverflowError):
            raise ValueError(f"`started` must be a date and a time, not {self.started!r}") from None
        for name in ("cells", "undeclared_cells", "unreached_cells"):
            for cell_id in getattr(self, name):
                check_cell_id(name, cell_id)


def check_cell_id(name: str, text: str) -> None:
    if text.count("/") != len(AXES) - 1:
        raise ValueError(f"`{name}` holds {text!r}, which is not the id of a cell")
