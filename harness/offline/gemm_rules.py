"""What torch's scaled GEMMs demand on a GPU, after aten/src/ATen/native/cuda/ScaledBlas.cpp.

The CPU kernels demand almost none of it. The meta functions miss some rules, differ between
releases, and refuse a partial 128-block that CUDA takes.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.torch_version import TorchVersion

from harness.spec.generations import Generation
from harness.spec.recipes import Gemm

_ALIGNMENT = 16  # bytes
_SIXTEEN_BIT = (torch.bfloat16, torch.float16)
_FP4 = torch.float4_e2m1fn_x2
_Kind = F.ScalingType
_PAIRS: Mapping[tuple[Any, Any], Gemm] = {
    (_Kind.TensorWise, _Kind.TensorWise): Gemm.TENSOR,
    (_Kind.RowWise, _Kind.RowWise): Gemm.ROW,
    (_Kind.BlockWise1x128, _Kind.BlockWise128x128): Gemm.BLOCK_128,
    (_Kind.BlockWise128x128, _Kind.BlockWise1x128): Gemm.BLOCK_128,
    (_Kind.BlockWise1x128, _Kind.BlockWise1x128): Gemm.BLOCK_128,
    (_Kind.BlockWise1x32, _Kind.BlockWise1x32): Gemm.MX,
    (_Kind.BlockWise1x16, _Kind.BlockWise1x16): Gemm.NVFP4,
}


class _Scales(NamedTuple):
    """What one operand's scales must be. Without a shape, only the count of elements matters."""

    dtype: torch.dtype
    shape: tuple[int, int] | int
    column_major: bool = False

    def fits(self, scales: Tensor) -> bool:
        if scales.dtype != self.dtype:
            return False
        if isinstance(self.shape, int):
            return scales.numel() == self.shape and scales.is_contiguous()
        dense = scales.t() if self.column_major and scales.dim() == 2 else scales
        return scales.shape == self.shape and dense.is_contiguous()

    def __str__(self) -> str:
        if isinstance(self.shape, int):
            return f"{self.shape} contiguous {self.dtype} value(s)"
        return f"{self.dtype} {self.shape}, {'column' if self.column_major else 'row'}-major"


def scaled_mm(arguments: Mapping[str, Any], target: Generation) -> Iterator[str]:
    """The rules that a call of `_scaled_mm` or `_scaled_mm_v2` breaks."""
    a, b = arguments["self"], arguments["mat2"]
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        yield f"the operands must be [M, K] and [K, N], not {tuple(a.shape)} and {tuple(b.shape)}"
        return
    yield from _layout("first", "row", a, a)
    yield from _layout("second", "column", b, b.t())
    if a.shape[1] % _ALIGNMENT or b.shape[1] % _ALIGNMENT:
        yield f"K and N must be multiples of 16 bytes, not {a.shape[1]} and {b.shape[1]}"
    yield from _dtypes(a, b, target)
    if arguments["use_fast_accum"] and _FP4 in (a.dtype, b.dtype):
        yield "FP4 has no fast accumulation"
    out_dtype = arguments["out_dtype"] or a.dtype
    if (bias := arguments["bias"]) is not None:
        yield from _bias(bias, b.shape[1], out_dtype)

    gemm, problems = (_named_scales if "recipe_a" in arguments else _implied_scales)(
        arguments, target
    )
    yield from problems
    if gemm is not None and gemm not in target.gemms:
        yield f"{target.name} has no {gemm} GEMM"
    if gemm is Gemm.BLOCK_128 and arguments["use_fast_accum"]:
        yield "128-blocks have no fast accumulation"
    if gemm is Gemm.ROW:
        yield from _rowwise(b.dtype, out_dtype, target)


def scaled_grouped_mm(arguments: Mapping[str, Any], target: Generation) -> Iterator[str]:
    """Beyond what its meta function checks."""
    a, b = arguments["self"], arguments["mat2"]
    yield from _dtypes(a, b, target)
    if a.shape[-1] != b.shape[-2]:
        yield f"cannot sum {a.shape[-1]} columns against {b.shape[-2]} rows"
    if a.shape[-1] % _ALIGNMENT or b.shape[-1] % _ALIGNMENT:
        yield f"K and N must be multiples of 16, not {a.shape[-1]} and {b.shape[-1]}"
    gemm = Gemm.ROW if arguments["scale_a"].dtype == torch.float32 else Gemm.MX
    if gemm not in target.grouped_gemms:
        yield f"{target.name} has no grouped {gemm} GEMM"


def _rowwise(second: torch.dtype, out_dtype: torch.dtype, target: Generation) -> Iterator[str]:
    """Only sm90 has cuBLAS's kernel. The others have CUTLASS's or ROCm's, which take less."""
    by_cublas = Gemm.BLOCK_128 in target.gemms
    allowed = [torch.bfloat16] if target.is_amd else [*_SIXTEEN_BIT]
    if by_cublas or (not target.is_amd and TorchVersion(torch.__version__) >= "2.12"):
        allowed.append(torch.float32)
    if out_dtype not in allowed:
        yield f"a row-wise GEMM cannot write {out_dtype} on {target.name}"
    if "e5m2" in str(second) and not by_cublas:
        yield f"a row-wise GEMM's second operand must be E4M3 on {target.name}"


def _layout(which: str, order: str, operand: Tensor, rows: Tensor) -> Iterator[str]:
    """`rows` is the operand with the summed dimension last."""
    if not rows.numel():
        return
    if rows.stride(1) != 1 or (len(rows) > 1 and rows.stride(0) < rows.shape[1]):
        yield f"the {which} operand must be {order}-major, but has strides {operand.stride()}"
    elif (len(rows) > 1 and rows.stride(0) % _ALIGNMENT) or rows.storage_offset() % _ALIGNMENT:
        yield (
            f"the {which} operand's {order}s must start on 16-byte boundaries, but it has strides "
            f"{operand.stride()} and offset {operand.storage_offset()}"
        )


def _dtypes(a: Tensor, b: Tensor, target: Generation) -> Iterator[str]:
    allowed = [getattr(torch, fmt.torch_name) for fmt in target.formats]
    for dtype in dict.fromkeys((a.dtype, b.dtype)):
        if dtype not in allowed:
            yield f"{target.name} cannot multiply {dtype}"
    if a.dtype == b.dtype == torch.float8_e5m2 and not target.is_amd:
        yield "two E5M2 operands cannot be multiplied"


def _bias(bias: Tensor, columns: int, out_dtype: torch.dtype) -> Iterator[str]:
    if bias.numel() != columns:
        yield f"the bias must have {columns} values, not {bias.numel()}"
    if out_dtype == torch.float32:
        yield "a float32 result takes no bias"
    elif bias.dtype not in ((out_dtype,) if out_dtype in _SIXTEEN_BIT else _SIXTEEN_BIT):
        yield f"the bias of a {out_dtype} result cannot be {bias.dtype}"


def _implied_scales(
    arguments: Mapping[str, Any], target: Generation
) -> tuple[Gemm | None, list[str]]:
    """`_scaled_mm` tells the kind of scaling from the scales themselves."""
    a, b, given = arguments["self"], arguments["mat2"], (arguments["scale_a"], arguments["scale_b"])
    for (first, second), gemm in _PAIRS.items():
        wanted = _wanted(first, a), _wanted(second, b.t())
        # The second operand's 2-D scales come transposed, as it does itself.
        turned = given[1].t() if given[1].dim() == 2 and given[1].itemsize > 1 else given[1]
        if wanted[0].fits(given[0]) and wanted[1].fits(turned):
            return gemm, []
    return None, [
        f"scales of {_spoken(given[0])} and {_spoken(given[1])} fit no kind of scaling for "
        f"operands of {tuple(a.shape)} and {tuple(b.shape)}"
    ]


def _named_scales(
    arguments: Mapping[str, Any], target: Generation
) -> tuple[Gemm | None, list[str]]:
    kinds = [[_Kind(value) for value in arguments[f"recipe_{side}"]] for side in "ab"]
    gemm = _PAIRS.get((kinds[0][0], kinds[1][0]))
    levels: Sequence[Any] = ([], [_Kind.TensorWise]) if gemm is Gemm.NVFP4 else ([],)
    if gemm is None or kinds[0][1:] != kinds[1][1:] or kinds[0][1:] not in levels:
        names = (" + ".join(kind.name for kind in side) for side in kinds)
        return None, [f"no kernel scales one operand by {next(names)} and one by {next(names)}"]
    microscaled, problems = gemm in (Gemm.MX, Gemm.NVFP4), []
    if microscaled and target.is_amd:
        return gemm, []  # the layout depends on the ROCm release
    matrices = arguments["self"], arguments["mat2"].t()
    for side, matrix, side_kinds in zip("ab", matrices, kinds, strict=True):
        if len(arguments[f"scale_{side}"]) != len(side_kinds):
            problems.append(f"scale_{side} must have a tensor for each of its recipes")
        for kind, scales in zip(side_kinds, arguments[f"scale_{side}"], strict=False):
            wanted = _wanted(kind, matrix)
            if kind == _Kind.RowWise and side == "b":
                wanted = wanted._replace(shape=(1, len(matrix)))
            if kind == _Kind.BlockWise128x128:
                shape = _round_up(_blocks(matrix.shape[1], 128), 4), _blocks(len(matrix), 128)
                wanted = _Scales(torch.float32, shape, column_major=True)
            if not wanted.fits(scales):
                problems.append(f"{kind.name} scale_{side} must be {wanted}, not {_spoken(scales)}")
        swizzled = list(arguments[f"swizzle_{side}"])[:1] == [F.SwizzleType.SWIZZLE_32_4_4.value]
        if microscaled and not swizzled:
            problems.append(f"scale_{side} must be swizzled, as SWIZZLE_32_4_4")
    return gemm, problems


def _wanted(kind: Any, matrix: Tensor) -> _Scales:
    rows, summed = len(matrix), matrix.shape[1] * (2 if matrix.dtype == _FP4 else 1)

    def swizzled(dtype: torch.dtype, block: int) -> _Scales:
        return _Scales(dtype, _round_up(rows, 128) * _round_up(_blocks(summed, block), 4))

    return {
        _Kind.TensorWise: _Scales(torch.float32, 1),
        _Kind.RowWise: _Scales(torch.float32, (rows, 1)),
        _Kind.BlockWise1x128: _Scales(torch.float32, (rows, _blocks(summed, 128)), True),
        _Kind.BlockWise128x128: _Scales(torch.float32, (_blocks(rows, 128), _blocks(summed, 128))),
        _Kind.BlockWise1x32: swizzled(torch.float8_e8m0fnu, 32),
        _Kind.BlockWise1x16: swizzled(torch.float8_e4m3fn, 16),
    }[kind]


def _spoken(scales: Tensor) -> str:
    return f"{scales.dtype} {tuple(scales.shape)} with strides {scales.stride()}"


def _blocks(length: int, block: int) -> int:
    return -(-length // block)


def _round_up(length: int, multiple: int) -> int:
    return _blocks(length, multiple) * multiple
