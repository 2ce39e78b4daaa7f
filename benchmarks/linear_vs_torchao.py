"""Time forward plus backward of the reference Linear against torchao's, on the CPU.

Run `python benchmarks/linear_vs_torchao.py`. Both emulate the GEMM. A ratio is torchao's median
over the reference's, so above 1 the reference is faster.
"""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import click
import torch
from torch import Tensor, nn

from quantcheck import reference

Step = Callable[[], object]
Clock = Callable[[], float]

_FLOAT8 = {"fp8_current": "tensorwise", "fp8_rowwise": "rowwise"}
_MX = {"mxfp8": "RCEIL", "mxfp8_floor": "FLOOR"}
_RECIPES = (*_FLOAT8, *_MX)
_MODES = ("eager", "compiled")
_SECONDS_PER_ROW = 2.5
_FEWEST_ROUNDS = 3
# With hardware support a bfloat16 matmul is no slower than float32, and without it far slower.
_SLOW_MATMUL = 3.0


def torchao_linear(recipe: str, size: int, dtype: torch.dtype) -> nn.Module:
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear
    from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.quantization.quantize_.common import KernelPreference

    layer: nn.Module
    if recipe in _FLOAT8:
        config = replace(Float8LinearConfig.from_recipe_name(_FLOAT8[recipe]), emulate=True)
        layer = Float8Linear(size, size, config=config, dtype=dtype)
    else:
        layer = MXFP8Linear(
            size,
            size,
            kernel_preference=KernelPreference.EMULATED,
            scale_calculation_mode=ScaleCalculationMode[_MX[recipe]],
            dtype=dtype,
        )
    return layer


def build_steps(recipe: str, mode: str, size: int, dtype: torch.dtype) -> list[Step]:
    """The reference's step, then torchao's, on the same parameters and inputs."""
    ours = reference.Linear(size, size, params_dtype=dtype, device="cpu")
    theirs = torchao_linear(recipe, size, dtype)
    theirs.weight, theirs.bias = ours.weight, ours.bias
    x = torch.randn(size, size, dtype=dtype, requires_grad=True)
    grad_output = torch.randn(size, size, dtype=dtype)

    def quantized(x: Tensor) -> Any:
        with reference.autocast(recipe=recipe):
            return ours(x)

    def step(forward: Callable[[Tensor], Any]) -> Step:
        call = torch.compile(forward, fullgraph=True) if mode == "compiled" else forward
        return lambda: torch.autograd.grad(call(x), [x, *ours.parameters()], grad_output)

    return [step(quantized), step(theirs)]


def medians(steps: Sequence[Step], clock: Clock, seconds: float) -> list[float]:
    """The steps take turns, so that a change in the machine's load reaches them all."""
    samples: list[list[float]] = [[] for _ in steps]
    deadline = clock() + seconds
    while len(samples[0]) < _FEWEST_ROUNDS or clock() < deadline:
        for step, times in zip(steps, samples, strict=True):
            start = clock()
            step()
            times.append(clock() - start)
    return [statistics.median(times) for times in samples]


def bfloat16_matmul_slowdown(clock: Clock) -> float:
    wide = torch.randn(256, 256)
    narrow = wide.bfloat16()
    slow, fast = medians([lambda: narrow @ narrow, lambda: wide @ wide], clock, seconds=0.2)
    return slow / fast


def measure(recipe: str, mode: str, size: int, dtype: torch.dtype, clock: Clock) -> str:
    torch.compiler.reset()
    ours, theirs = build_steps(recipe, mode, size, dtype)
    ours()
    try:
        theirs()
    except RuntimeError as error:
        if mode == "eager":
            raise
        (alone,) = medians([ours], clock, _SECONDS_PER_ROW / 2)
        return f"{alone * 1e3:14.1f}  torchao does not compile: {str(error).splitlines()[0][:70]}"
    first, second = medians([ours, theirs], clock, _SECONDS_PER_ROW)
    return f"{first * 1e3:14.1f}{second * 1e3:12.1f}{second / first:8.2f}"


@click.command(help=__doc__)
@click.option("--size", default=1024, show_default=True, help="M, N and K; a multiple of 32.")
@click.option("--threads", default=1, show_default=True)
@click.option("--recipe", "recipes", multiple=True, type=click.Choice(_RECIPES), default=_RECIPES)
@click.option("--mode", "modes", multiple=True, type=click.Choice(_MODES), default=_MODES)
@click.option("--cpu-time", is_flag=True, help="Count CPU time, which other load disturbs less.")
def main(size: int, threads: int, recipes: list[str], modes: list[str], cpu_time: bool) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    logging.disable()  # a failed compile logs pages, and has its row in the table
    # Inductor's cache cannot tell when a custom op has changed, so start with an empty one.
    cache = click.get_current_context().with_resource(tempfile.TemporaryDirectory())
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    clock = time.process_time if cpu_time else time.perf_counter
    slowdown = bfloat16_matmul_slowdown(clock)
    print(
        f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{threads} thread(s), {size}x{size}x{size}, median {'CPU' if cpu_time else 'wall'} time"
    )
    print(f"{'recipe':13}{'dtype':10}{'mode':9}{'reference ms':>14}{'torchao ms':>12}{'ratio':>8}")
    for recipe in recipes:
        for mode in modes:
            # torchao emulates the MX GEMM in the activation dtype, and the others in float32.
            unfair = recipe in _MX and slowdown > _SLOW_MATMUL
            for name in ("bfloat16", "float32") if unfair else ("bfloat16",):
                row = measure(recipe, mode, size, getattr(torch, name), clock)
                mark = " *" if unfair and name == "bfloat16" and row[-1].isdigit() else ""
                print(f"{recipe:13}{name:10}{mode:9}{row}{mark}", flush=True)
    if slowdown > _SLOW_MATMUL and set(recipes) & set(_MX):
        print(
            f"* torchao multiplies in bfloat16 here, which takes this CPU {slowdown:.0f} times as "
            "long as float32.\n  The ratio measures little else: the float32 row is the fair one."
        )


if __name__ == "__main__":
    main()
