"""Calls of torch's scaled GEMM, whose sums and refusals show if a simulation is true to a GPU."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.simulation.gemms import swizzled_size
from quantcheck.harness.execution.simulation.gpu import simulated
from quantcheck.harness.execution.targets.gemm_rules import E8M0, FP4
from quantcheck.harness.results.records import Comparison
from quantcheck.harness.spec.errors import Unsupported
from quantcheck.harness.spec.formats import E2M1, E4M3_FNUZ
from quantcheck.harness.spec.generations import Generation
from quantcheck.harness.spec.recipes import Gemm

_GEMMS = (Gemm.TENSOR, Gemm.ROW, Gemm.BLOCK_128, Gemm.MX, Gemm.MXFP4, Gemm.NVFP4)
_ROWS = 128
_WORDS = 200  # characters of a refusal


@dataclass(frozen=True)
class Trial:
    gemm: Gemm
    k: int = 256
    n: int = 128
    formats: tuple[str, str] = ("e4m3", "e4m3")
    out: str = "bfloat16"
    bias: str | None = None
    fast: bool = False
    same_sign: bool = False  # so that truncations add up
    row_major_b: bool = False

    @property
    def name(self) -> str:
        values = ((f.name, getattr(self, f.name), f.default) for f in fields(self)[1:])
        return ", ".join([self.gemm, *(f"{n}={v}" for n, v, usual in values if v != usual)])


_CHANGES = (
    *(
        {"out": "float32", "k": k, "fast": f}
        for k, f in itertools.product((256, 4096), (False, True))
    ),
    {"out": "float32", "k": 4096, "same_sign": True},
    {"k": 4096},
    {"k": 4096, "fast": True},
    {"out": "float16"},
    {"bias": "bfloat16"},
    {"bias": "float32"},
    {"bias": "bfloat16", "out": "float32"},
    {"k": 200},
    {"n": 120},
    {"row_major_b": True},
)
_FORMATS = (("e5m2", "e4m3"), ("e4m3", "e5m2"), ("e5m2", "e5m2"))


def trials(generation: Generation) -> Iterator[Trial]:
    """One call of each GEMM that it is said to lack, and many of each that it is said to have."""
    for usual in map(Trial, _GEMMS):
        yield usual
        if usual.gemm in generation.gemms:
            yield from (replace(usual, **change) for change in _CHANGES)  # type: ignore[arg-type]
            if usual.gemm.operands is not E2M1:
                yield from (replace(usual, formats=formats) for formats in _FORMATS)


def compared(
    generation: Generation,
    hardware: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    device: str = "cuda",
) -> Iterator[Comparison]:
    """A test puts another simulation in the place of the `hardware`."""
    for trial in trials(generation):
        with hardware():
            real = _outcome(trial, generation, device)
        try:
            with simulated(generation):
                modelled = _outcome(trial, generation, "cpu")
        except Unsupported:
            continue
        yield _comparison(trial, real, modelled)


def _comparison(trial: Trial, real: Tensor | str, modelled: Tensor | str) -> Comparison:
    if isinstance(real, str) or isinstance(modelled, str):
        refusals = [each if isinstance(each, str) else None for each in (real, modelled)]
        return Comparison(call=trial.name, refused=refusals[0], refused_in_simulation=refusals[1])
    distance = float(((real - modelled).norm() / real.norm()).nan_to_num(1.0, 1.0))
    same = float((real == modelled).double().mean())
    return Comparison(call=trial.name, same_share=same, distance=distance)


def _outcome(trial: Trial, generation: Generation, device: str) -> Tensor | str:
    """The result, or the words with which the call is refused."""
    rng = torch.Generator().manual_seed(0)
    a, b = (
        _codes(trial, rows, name, generation, rng).to(device)
        for rows, name in zip((_ROWS, trial.n), trial.formats, strict=True)
    )
    scale_a, scale_b = (each.to(device) for each in _scales(trial, generation, rng))
    bias = None
    if trial.bias:
        bias = torch.randn(trial.n, generator=rng).to(device, getattr(torch, trial.bias))
    second = b.t().contiguous() if trial.row_major_b else b.t()
    if trial.gemm.operands is E2M1:
        a, second = a.view(FP4), _as_fp4(second)
    try:
        result: Tensor = dispatch.scaled_mm(
            a,
            second,
            scale_a,
            scale_b,
            bias,
            out_dtype=getattr(torch, trial.out),
            use_fast_accum=trial.fast,
        )
        return result.cpu().double()
    except (RuntimeError, ValueError, TypeError) as error:
        return str(error).strip().partition("\n")[0][:_WORDS] or type(error).__name__


def _as_fp4(matrix: Tensor) -> Tensor:
    return matrix.view(FP4) if matrix.is_contiguous() else matrix.t().view(FP4).t()


def _codes(
    trial: Trial, rows: int, name: str, generation: Generation, rng: torch.Generator
) -> Tensor:
    if trial.gemm.operands is E2M1:
        codes = torch.randint(256, (rows, trial.k // 2), generator=rng, dtype=torch.uint8)
        return codes & 0x77 if trial.same_sign else codes
    values = torch.randn(rows, trial.k, generator=rng)
    suffix = "fnuz" if E4M3_FNUZ in generation.formats else "fn" * (name == "e4m3")
    return (values.abs() if trial.same_sign else values).to(
        getattr(torch, f"float8_{name}{suffix}")
    )


def _scales(trial: Trial, generation: Generation, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Powers of two, so that only the sum can round."""

    def drawn(*shape: int) -> Tensor:
        return torch.randint(-2, 2, shape, generator=rng).float().exp2()

    blocks = -(-trial.k // (trial.gemm.block or trial.k))
    match trial.gemm:
        case Gemm.TENSOR:
            return drawn(), drawn()
        case Gemm.ROW:
            return drawn(_ROWS, 1), drawn(1, trial.n)
        case Gemm.BLOCK_128:
            return drawn(blocks, _ROWS).t(), drawn(-(-trial.n // _ROWS), blocks).t()
    dtype = torch.float8_e4m3fn if trial.gemm is Gemm.NVFP4 else E8M0
    first, second = (
        drawn(rows * blocks if generation.is_amd else swizzled_size(rows, blocks)).to(dtype)
        for rows in (_ROWS, trial.n)
    )
    return first, second
