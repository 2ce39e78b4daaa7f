"""What every launch shares: the device, and autotuning."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from quantcheck.reference_impl.kernels.tuning import Tile

Maker = Callable[[Mapping[str, Any]], object]

_LARGEST_BUCKET = 4096
# For every launch. Triton 3.10 stops fusing multiply-adds by default, which would move last bits.
FUSED = MappingProxyType({"enable_fp_fusion": True})


def on_device_of(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever the arguments lie."""
    is_gpu = tensor.device.type == "cuda"
    return torch.cuda.device(tensor.device) if is_gpu else contextlib.nullcontext()


@functools.cache
def autotuned(
    kernel: Any, tiles: tuple[Tile, ...], key: tuple[str, ...], may_describe: bool, **made: Maker
) -> Any:
    """`made` are the arguments that depend on the tile, each from the launch's other arguments."""

    def config(tile: Tile) -> Any:
        settings = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k}
        settings |= {"DESCRIBED": tile.described, "RESIDENT": tile.resident}
        taken = {name: value for name, value in settings.items() if name in kernel.arg_names}
        return triton.Config(
            taken, num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers
        )

    configs = [config(tile) for tile in tiles if may_describe or not tile.described]
    return triton.autotune(configs, list(key))(triton.heuristics(made)(kernel))


def can_describe(*tensors: Tensor) -> bool:
    """The copy engine needs 16 bytes. Triton builds anew at 16 values, so this adds no build."""
    return all(
        tensor.numel() > 0
        and tensor.stride(-1) == 1
        and all(stride > 0 and stride % 16 == 0 for stride in tensor.stride()[:-1])
        and tensor.data_ptr() % 16 == 0
        for tensor in tensors
    )


def descriptor(launch: Mapping[str, Any], tensor: Tensor, rows: int, columns: int) -> Any:
    """Of tiles of its last two axes, if the launch has chosen descriptors. Past an edge is zero."""
    if not launch["DESCRIBED"]:
        return None
    return TensorDescriptor.from_tensor(tensor, [*[1] * (tensor.dim() - 2), rows, columns])


def bucket(tokens: int) -> int:
    """Stands for a token count in a tuning key, so that few counts are ever timed."""
    return min(1 << max(tokens - 1, 0).bit_length(), _LARGEST_BUCKET)
