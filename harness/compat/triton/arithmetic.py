"""Arithmetic for Triton's interpreter that rounds as a GPU does, for Triton 3.6 to 3.9.

The interpreter holds bfloat16 and FP8 values as integers. Left alone, it adds and multiplies
those integers, truncates to bfloat16, loses carries and NaN in FP8 casts, and misreads NVFP4.
"""

import functools
from collections.abc import Callable, Iterator
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import interpreter as _interpreter
from triton._C.libtriton import ir
from triton.runtime.interpreter import (
    InterpreterBuilder,
    ReduceOps,
    ScanOps,
    TensorHandle,
    _get_np_dtype,
)

HELD_AS_INTEGERS = MappingProxyType(
    {
        "bf16": torch.bfloat16,
        "fp8e4nv": torch.float8_e4m3fn,
        "fp8e5": torch.float8_e5m2,
        "fp8e4b8": torch.float8_e4m3fnuz,
        "fp8e5b16": torch.float8_e5m2fnuz,
    }
)
E2M1_VALUES = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel().astype(np.float32)
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan).astype(np.float32)


class CorrectedBuilder(InterpreterBuilder):  # type: ignore[misc]
    def get_bf16(self, value: float) -> Any:
        return narrow(self.get_fp32(value), tl.bfloat16)

    def cast_impl(self, source: Any, target: Any) -> Any:
        if _is_held_as_integers(target):
            return narrow(super().cast_impl(widen(source), tl.float32), target)
        source = widen(source)
        if source.dtype.scalar.is_floating() and target.scalar.is_int():
            return to_integers(source.data, target)
        return super().cast_impl(source, target)

    def create_add(self, first: Any, second: Any) -> Any:
        return self.binary_op(first, second, np.bitwise_xor if _is_bit(first) else np.add)

    def create_sub(self, first: Any, second: Any) -> Any:
        return self.binary_op(first, second, np.bitwise_xor if _is_bit(first) else np.subtract)

    def create_fp_to_fp(self, source: Any, target: Any, rounding: Any) -> Any:
        if rounding == ir.ROUNDING_MODE.RTZ:
            return super().create_fp_to_fp(source, target, rounding)
        return self.cast_impl(source, target)

    def binary_op(self, first: Any, second: Any, operation: Any) -> Any:
        result = _in_float32(super().binary_op, (first, second), operation)
        # A comparison keeps its operands' type, in which a scalar one would then be broadcast.
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    def unary_op(self, value: Any, operation: Any) -> Any:
        return _in_float32(super().unary_op, (value,), operation)

    def create_fma(self, *values: Any) -> Any:
        return _in_float32(_fused, values)

    def create_atomic_rmw(self, kind: Any, pointers: Any, values: Any, *rest: Any) -> Any:
        if values.dtype.scalar != tl.bfloat16:
            return super().create_atomic_rmw(kind, pointers, values, *rest)
        # Only `atomic_add` takes bfloat16. Each round adds to an address once.
        waiting, old = np.array(rest[0].data), np.zeros_like(values.data)
        while waiting.any():
            firsts = np.unique(pointers.data[waiting], return_index=True)[1]
            now = np.zeros_like(waiting)
            now.flat[np.flatnonzero(waiting)[firsts]] = True
            old = _interpreter.load(pointers.data, now, old, old.dtype)
            added = self.create_fadd(TensorHandle(old, tl.bfloat16), values)
            _interpreter.store(pointers.data, added.data, now)
            waiting &= ~now
        return TensorHandle(old, tl.bfloat16)

    def create_descriptor_load(
        self, descriptor: Any, indices: Any, *rest: Any, **named: Any
    ) -> Any:
        loaded = super().create_descriptor_load(descriptor, indices, *rest, **named)
        inside = functools.partial(descriptor.materialize_pointers, indices)
        return _padded(loaded, descriptor.padding, inside)

    def create_tensor_pointer_load(self, block: Any, checked: Any, padding: Any, *rest: Any) -> Any:
        loaded = super().create_tensor_pointer_load(block, checked, padding, *rest)
        return _padded(loaded, padding, functools.partial(block.materialize_pointers, checked))

    def create_maxnumf(self, first: Any, second: Any) -> Any:
        return self.binary_op(first, second, np.fmax)

    def create_minnumf(self, first: Any, second: Any) -> Any:
        return self.binary_op(first, second, np.fmin)

    def create_clampf(self, value: Any, lowest: Any, highest: Any, propagate_nan: Any) -> Any:
        if propagate_nan == ir.PROPAGATE_NAN.NONE:
            return self.create_minnumf(self.create_maxnumf(value, lowest), highest)
        return self.create_minimumf(self.create_maximumf(value, lowest), highest)

    def create_dot(self, a: Any, b: Any, total: Any, *precision: Any) -> Any:
        if total.dtype.scalar != tl.float32:
            return super().create_dot(widen(a), widen(b), total, *precision)
        return _multiply_add(widen(a).data, widen(b).data, total)

    def create_dot_scaled(self, *arguments: Any) -> Any:
        a, a_scales, _, b, b_scales, _, _, a_packs_k, b_packs_k, total = arguments
        transposed = TensorHandle(b.data.swapaxes(-1, -2), b.dtype)
        second = _decoded(transposed, b_scales, b_packs_k).swapaxes(-1, -2)
        return _multiply_add(_decoded(a, a_scales, a_packs_k), second, total)


def reductions() -> Iterator[tuple[Any, str, Any]]:
    """The reductions and scans that go straight to NumPy, each with its owner and its name."""
    for owner, names in {ReduceOps: ("sum", "min_max"), ScanOps: ("cumsum", "cumprod")}.items():
        yield from ((owner, name, _on_values(getattr(owner, name))) for name in names)


def _on_values(usual: Callable[..., Any]) -> Callable[..., Any]:
    def reduce(reduction: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_held_as_integers(given.dtype):
            return usual(reduction, given, *args, **kwargs)

        def narrowed(result: Any) -> Any:
            is_index = result.dtype != tl.float32
            return result if is_index else _retyped(result, narrow(result.handle, given.dtype))

        found = usual(reduction, _retyped(given, widen(given.handle)), *args, **kwargs)
        return narrowed(found) if isinstance(found, tl.tensor) else list(map(narrowed, found))

    return reduce


def _retyped(tensor: Any, handle: Any) -> Any:
    is_block = tensor.type.is_block()
    return tl.tensor(
        handle, tl.block_type(handle.dtype, tensor.shape) if is_block else handle.dtype
    )


def widen(handle: Any) -> Any:
    if not _is_held_as_integers(handle.dtype):
        return handle
    return TensorHandle(_values(handle.dtype.scalar.name).take(handle.data), tl.float32)


def narrow(handle: Any, target: Any) -> Any:
    """To nearest even. FP8 saturates, as `cvt.rn.satfinite` does."""
    dtype, values = HELD_AS_INTEGERS[target.scalar.name], _as_tensor(handle.data)
    if dtype.itemsize == 1:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return TensorHandle(values.to(dtype).view(_unsigned(dtype)).numpy(), target.scalar)


def to_integers(values: Any, target: Any) -> Any:
    """As `cvt.rzi` does: NaN gives 0, and others saturate, but to no fewer than 16 bits."""
    dtype = _get_np_dtype(target.scalar)
    converted = np.dtype(f"{dtype.kind}{max(dtype.itemsize, 2)}")
    ends, wide = np.iinfo(converted), np.nan_to_num(values.astype(np.float64))
    # A float64 cannot hold the largest 64-bit integer.
    result = np.where(wide >= ends.max, ends.max, wide.clip(ends.min, ends.max).astype(converted))
    return TensorHandle(result.astype(dtype), target.scalar)


def _padded(loaded: Any, padding: Any, pointers_and_mask: Callable[[], Any]) -> Any:
    """The interpreter's padding of NaN is 0 in a format that it holds as integers."""
    if padding != ir.PADDING_OPTION.PAD_NAN or not _is_held_as_integers(loaded.dtype):
        return loaded
    mask = pointers_and_mask()[1]
    inside = mask if isinstance(mask, np.ndarray) else mask.data
    values = np.where(inside, widen(loaded).data, np.float32(np.nan))
    return narrow(TensorHandle(values, tl.float32), loaded.dtype)


def _is_bit(handle: Any) -> bool:
    return bool(handle.data.dtype == np.bool_)


def _is_held_as_integers(dtype: Any) -> bool:
    return dtype.scalar.name in HELD_AS_INTEGERS


def _in_float32(compute: Callable[..., Any], handles: tuple[Any, ...], *rest: Any) -> Any:
    if not _is_held_as_integers(handles[0].dtype):
        return compute(*handles, *rest)
    result = compute(*map(widen, handles), *rest)
    return result if result.data.dtype == np.bool_ else narrow(result, handles[0].dtype)


def _fused(x: Any, y: Any, z: Any) -> Any:
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype)


def _multiply_add(a: Any, b: Any, total: Any) -> Any:
    # torch keeps to the worker's one thread, which numpy's BLAS would not.
    return TensorHandle((_as_tensor(a) @ _as_tensor(b)).numpy() + total.data, tl.float32)


def _decoded(values: Any, scales: Any, packs_k: bool) -> Any:
    """An operand of `dot_scaled`, with the summed dimension last."""
    if values.dtype.scalar == tl.uint8:
        packed = values.data if packs_k else values.data.swapaxes(-1, -2)
        codes = np.stack([packed & 0xF, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
        data = E2M1_VALUES[codes] if packs_k else E2M1_VALUES[codes].swapaxes(-1, -2)
    else:
        data = widen(values).data
    if scales is None:
        return data
    is_e8m0 = scales.dtype.scalar.is_int()
    factors = _E8M0[scales.data.view(np.uint8)] if is_e8m0 else widen(scales).data
    return data * factors.repeat(data.shape[-1] // factors.shape[-1], axis=-1)


@functools.cache
def _values(name: str) -> Any:
    dtype = HELD_AS_INTEGERS[name]
    return torch.arange(256**dtype.itemsize).to(_unsigned(dtype)).view(dtype).float().numpy()


def _unsigned(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype.itemsize == 1 else torch.uint16


def _as_tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
