"""Time the reference's Triton kernels against torch's own operators, on a GPU with FP8.

Run `python -m benchmarks.kernels_vs_torch`. Each side is replayed from a CUDA graph, so the times
are the device's alone, and `quantcheck bench` adds the host's. A ratio is torch's median time over
the kernel's, so above 1 the kernel is faster. A quantiser stands beside a copy of as many bytes as
it must read and write, so its ratio is its share of the bandwidth that a copy reaches.
"""

import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import click
import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.reference_impl.activations import ActivationFunction
from quantcheck.reference_impl.gemm import gemm as torch_gemm
from quantcheck.reference_impl.kernels import rows
from quantcheck.reference_impl.kernels.attention import attention_op
from quantcheck.reference_impl.kernels.gemm import gemm
from quantcheck.reference_impl.kernels.grouped_gemm import grouped_gemm
from quantcheck.reference_impl.kernels.quantize import quantize
from quantcheck.reference_impl.normalization import Norm
from quantcheck.reference_impl.quantizers.base import QuantizedMatrix
from quantcheck.reference_impl.quantizers.blocks import WHOLE
from quantcheck.reference_impl.quantizers.fp8 import Float8Quantizer
from quantcheck.reference_impl.recipes import NAMED_RECIPES

_ROUNDS = 5
_FP8 = torch.float8_e4m3fn
# Both sides round to FP8 at worst. This only stops a timing of the wrong thing: the matrix judges.
_DISAGREEMENT = 0.05
_QUANTISED = ("fp8_current", "fp8_delayed", "fp8_rowwise", "fp8_block", "mxfp8", "nvfp4")


class Pair(NamedTuple):
    name: str
    ours: Callable[[], Tensor]
    theirs: Callable[[], Tensor]
    alike: bool = True  # in their results


def pairs(size: int, device: torch.device) -> Iterator[Pair]:
    for each in (size, 2 * size):
        yield _gemm(each, "fp8_current", True, device)
        yield _gemm(each, "fp8_current", False, device)
    yield _gemm(size, "fp8_block", False, device)
    for fast in (True, False):
        yield _grouped_gemm(size, 8, fast, device)
    for tokens in (size, 2 * size):
        yield _attention(1, tokens, tokens, device)
    yield _attention(1, 1, 8 * size, device)
    yield _attention(64, 1, size, device)


def quantisers(size: int, device: torch.device) -> Iterator[Pair]:
    x = _drawn(device, 2 * size, 2 * size)
    for recipe in _QUANTISED:
        quantizer = NAMED_RECIPES[recipe].quantizers(device).input
        for both in (False, True):
            call = functools.partial(quantize, quantizer, x, columnwise=both)
            name = f"quantise {tuple(x.shape)}, {recipe}, {'both copies' if both else 'one copy'}"
            yield _beside_a_copy(name, x, lambda call=call: [c.data for c in call()])  # type: ignore[misc]
    norm, gain = Norm("RMSNorm", 1e-5, False), _drawn(device, size)
    fused = {
        "RMSNorm": rows.Rows(_drawn(device, 2 * size, size), None, norm, None, gain),
        "SwiGLU": rows.Rows(_drawn(device, 2 * size, 7 * size), ActivationFunction("swiglu")),
    }
    for what, given in fused.items():
        for scales, width in (("row", WHOLE), ("128", 128)):
            compute = functools.partial(rows.compute, given, Float8Quantizer(block=(1, width)))
            name = f"{what} {given.shape}, to FP8 with a scale for each {scales}"
            yield _beside_a_copy(name, given.x, compute)


def _drawn(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16)


def _beside_a_copy(name: str, x: Tensor, call: Callable[[], list[Tensor]]) -> Pair:
    moved = x.nbytes + sum(result.nbytes for result in call())
    source = _drawn(x.device, moved // 4)
    return Pair(name, lambda: call()[0], source.clone, alike=False)


def _gemm(size: int, recipe: str, fast: bool, device: torch.device) -> Pair:
    quantizers = NAMED_RECIPES[recipe].quantizers(device)
    a, b = (q.rowwise(_drawn(device, size, size)) for q in (quantizers.input, quantizers.weight))
    ours, theirs = (
        functools.partial(call, a, b, torch.bfloat16, fast_accumulation=fast)
        for call in (gemm, torch_gemm)
    )
    return Pair(f"GEMM {size}³, {recipe}, {'fast' if fast else 'promoted'}", ours, theirs)


def _grouped_gemm(size: int, groups: int, fast: bool, device: torch.device) -> Pair:
    quantizer = Float8Quantizer(block=(1, WHOLE))
    a, flat = (quantizer.rowwise(_drawn(device, n * size, size)) for n in (2, groups))
    b = QuantizedMatrix(quantizer, *(t.unflatten(0, (groups, size)) for t in flat.tensors()))
    # Uneven groups, in multiples of 16.
    shares = torch.arange(1, groups + 1, device=device) ** 2
    ends = (shares * 2 * size // groups**2 // 16 * 16).int()
    arguments = a.data, b.data.mT, a.scales.flatten(), b.scales.squeeze(2), ends
    return Pair(
        f"grouped GEMM {2 * size}x{size}x{size}, {groups} groups, {'fast' if fast else 'promoted'}",
        lambda: grouped_gemm(a, b, ends, torch.bfloat16, fast_accumulation=fast),
        lambda: torch._scaled_grouped_mm(*arguments, use_fast_accum=fast),
    )


def _attention(sequences: int, queries: int, slots: int, device: torch.device) -> Pair:
    """With Llama 3 8B's heads and an FP8 output. Only ours can decode from an FP8 cache."""
    query, decodes = _drawn(device, sequences, queries, 32, 128), queries == 1
    wide = [_drawn(device, sequences, slots, 8, 128).to(_FP8).bfloat16() for _ in range(2)]
    held = [cache.to(_FP8) for cache in wide] if decodes else wide
    starts = torch.arange(sequences + 1, device=device) * queries
    lengths = torch.full((sequences,), slots, device=device)
    one = torch.ones((), device=device) if decodes else None
    scale = torch.full((), 0.001 if decodes else 0.01, device=device)

    def fused() -> Tensor:
        flat = query.flatten(0, 1)
        output = torch.empty_like(flat, dtype=_FP8)
        attention_op(flat, *held, starts, lengths, output, True, one, one, scale, None, None)
        return output

    def unfused() -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (query, *wide))
        output = F.scaled_dot_product_attention(q, k, v, is_causal=not decodes, enable_gqa=True)
        cast = _compiled_cast() if device.type == "cuda" else _cast
        return cast(output.transpose(1, 2).flatten(0, 1), scale)

    name = f"decode {sequences} × {slots} slots" if decodes else f"prefill {queries} tokens"
    return Pair(name, fused, unfused)


def _cast(values: Tensor, scale: Tensor) -> Tensor:
    return (values.float() / scale).clamp(-448, 448).to(_FP8)


@functools.cache
def _compiled_cast() -> Callable[[Tensor, Tensor], Tensor]:
    """One kernel, as a serving stack has it."""
    return torch.compile(_cast, dynamic=False)


def _measured(pair: Pair) -> dict[str, object]:
    from triton.testing import do_bench

    got, expected = pair.ours(), pair.theirs()
    if pair.alike:
        got, expected = got.float(), expected.float()
        if not (got - expected).norm() <= _DISAGREEMENT * expected.norm():
            raise click.ClickException(f"{pair.name}: the two results disagree")
    graphs, on_host = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()], []
    for graph, side in zip(graphs, (pair.ours, pair.theirs), strict=True):
        started = time.perf_counter()
        for _ in range(10):
            side()
        on_host.append(round((time.perf_counter() - started) * 1e5))
        with torch.cuda.graph(graph):
            side()
    # In turns, so that a drift in clocks reaches both.
    rounds = [
        [do_bench(graph.replay, 5, 20, return_mode="median") * 1e3 for graph in graphs]
        for _ in range(_ROUNDS)
    ]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{pair.name:64}{ours:10.1f}{theirs:10.1f}{theirs / ours:7.2f}", flush=True)
    times = {"kernel_us": round(ours, 1), "torch_us": round(theirs, 1), "host_us": on_host}
    return {"name": pair.name, "ratio": round(theirs / ours, 3), **times}


@click.command(help=__doc__)
@click.option("--size", default=4096, show_default=True, help="Some rows have twice this.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="A JSON file.")
def main(size: int, out: Path | None) -> None:
    if not torch.cuda.is_available():
        raise click.UsageError("this benchmark needs a GPU: the interpreter is never timed")
    import triton

    device, card = torch.device("cuda"), torch.cuda.get_device_name()
    machine = {"card": card, "torch": torch.__version__, "triton": triton.__version__}
    print(*machine.values(), "with a cold L2", sep=", ")
    print(f"{'':64}{'kernel µs':>10}{'torch µs':>10}{'ratio':>7}")
    found = [_measured(pair) for make in (pairs, quantisers) for pair in make(size, device)]
    if out:
        out.write_text(json.dumps(machine | {"rows": found}, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
