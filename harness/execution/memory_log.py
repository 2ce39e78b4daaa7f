"""Every state of the memory that a call touches, which also shows writes that no mode can see."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_Layout = tuple[torch.dtype, torch.Size, tuple[int, ...], int]  # the strides, and the offset


class Written(NamedTuple):
    values: Tensor  # flat, in the order of memory, and on the CPU
    compiled: bool  # whether a compiled region wrote them


@dataclass
class _Buffer:
    compiled: bool  # when it was last looked at
    contents: Tensor | None = None
    layouts: dict[_Layout, None] = field(default_factory=dict)  # an ordered set


class MemoryLog:
    """It keeps each storage alive, so that no result is lost to a later allocation."""

    def __init__(self, is_compiled: Callable[[], bool]) -> None:
        self._is_compiled = is_compiled
        self._buffers: dict[torch.UntypedStorage, _Buffer] = {}
        self._states: list[tuple[_Buffer, Tensor, bool]] = []

    def wrote(self, tensor: Tensor) -> None:
        """Just now."""
        self.viewed(tensor).compiled = self._is_compiled()
        self._has_changed(tensor.untyped_storage())

    def viewed(self, tensor: Tensor) -> _Buffer:
        buffer = self._buffers.setdefault(tensor.untyped_storage(), _Buffer(self._is_compiled()))
        layout = tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset())
        buffer.layouts[layout] = None
        return buffer

    def has_changed(self, tensor: Tensor) -> bool:
        """Since the last look, or else it is new."""
        self.viewed(tensor)
        return self._has_changed(tensor.untyped_storage())

    def written(self, smallest: int) -> Iterator[Written]:
        """Each distinct tensor of at least that many elements, the earliest first."""
        for storage in self._buffers:
            self._has_changed(storage)
        known = set()
        for buffer, contents, compiled in self._states:
            storage = contents.cpu().untyped_storage()
            for dtype, shape, strides, offset in buffer.layouts:
                axes = sorted(zip(strides, shape, strict=True), reverse=True)
                end = offset + 1 + sum(stride * (size - 1) for stride, size in axes)
                if shape.numel() < smallest or end * dtype.itemsize > storage.nbytes():
                    continue
                strides, sizes = zip(*axes, strict=True)
                view = torch.empty(0, dtype=torch.uint8 if dtype.itemsize == 1 else dtype)
                values = view.set_(storage, offset, sizes, strides).contiguous().view(-1)
                if (key := (dtype, values.view(torch.uint8).numpy().tobytes())) not in known:
                    known.add(key)
                    yield Written(values.view(dtype), compiled)

    def _has_changed(self, storage: torch.UntypedStorage) -> bool:
        if not _has_memory(storage):
            return False
        buffer, now = self._buffers[storage], bytes_of(storage)
        changed = buffer.contents is None or not _same(buffer.contents, now)
        if changed:
            buffer.contents = now.clone()
            # A launch that nobody saw ran where its result was allocated, or handed to an op.
            self._states.append((buffer, buffer.contents, buffer.compiled))
        buffer.compiled = self._is_compiled()
        return changed


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _has_memory(storage: torch.UntypedStorage) -> bool:
    try:
        return storage.device.type != "meta" and storage.data_ptr() != 0
    except RuntimeError:  # that of a subclass which only wraps other tensors
        return False


def _same(first: Tensor, second: Tensor) -> bool:
    if len(first) == len(second) and len(first) % 8 == 0:  # which is eight times as fast
        first, second = first.view(torch.int64), second.view(torch.int64)
    return torch.equal(first, second)
