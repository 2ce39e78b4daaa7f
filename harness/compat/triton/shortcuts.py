"""Remembering the types, which Triton's interpreter works out again for each operation.

Triton's own code still makes each of them, once. A type's name says all that decides the rest.
"""

from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton.runtime import interpreter

_make_block_type, _make_tensor = tl.block_type.__init__, tl.tensor.__init__
_find_numpy_dtype = interpreter._get_np_dtype

_block_fields: dict[object, dict[str, Any]] = {}
_tensor_fields: dict[str, dict[str, Any]] = {}
_numpy_dtypes: dict[str, Any] = {}


def patches() -> Iterator[tuple[Any, str, Any]]:
    yield tl.block_type, "__init__", _block_type
    yield tl.tensor, "__init__", _tensor
    yield interpreter, "_get_np_dtype", _numpy_dtype


def _block_type(self: Any, element_ty: Any, shape: Any) -> None:
    sizes = [s.value if type(s) is tl.constexpr else s for s in getattr(shape, "values", shape)]
    key = str(element_ty), type(shape), repr(sizes)  # 16.0 is no size, though it equals one
    if (fields := _block_fields.get(key)) is None:
        _make_block_type(self, element_ty, shape)
        fields = _block_fields[key] = dict(vars(self))
    vars(self).update(fields, element_ty=element_ty)


def _tensor(self: Any, handle: Any, type: Any) -> None:
    if (fields := _tensor_fields.get(type.name)) is None:
        _make_tensor(self, None, type)
        fields = _tensor_fields[type.name] = dict(vars(self))
    vars(self).update(fields, handle=handle, type=type, dtype=type.scalar)


def _numpy_dtype(dtype: Any) -> Any:
    if (found := _numpy_dtypes.get(dtype.name)) is None:
        found = _numpy_dtypes[dtype.name] = _find_numpy_dtype(dtype)
    return found
