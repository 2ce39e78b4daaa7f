"""Making the CPU's autocast cast as CUDA's does, which covers more operators."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from quantcheck.harness.compat import dispatch, pytree
from quantcheck.harness.execution.simulation.stand_ins import thread

# The dispatcher says which operators CUDA casts, but not to what. All others get float32.
_TO_AUTOCAST_DTYPE = (
    "_convolution _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell "
    "addmv addr chain_matmul convolution cudnn_convolution cudnn_convolution_transpose einsum "
    "gru_cell linalg_multi_dot lstm_cell mv rnn_relu_cell rnn_tanh_cell"
)
_TO_WIDEST_INPUT = "addcdiv addcmul atan2 bilinear cross dot index_put scatter_add tensordot vdot"


@contextlib.contextmanager
def cuda_autocast() -> Iterator[None]:
    own = torch.get_autocast_dtype("cpu")
    if not torch.is_autocast_enabled("cpu"):
        torch.set_autocast_dtype("cpu", torch.get_autocast_dtype("cuda"))
    try:
        with dispatch.autocasting(dispatch.autocast_only_on_cuda(), _cast):
            yield
    finally:
        torch.set_autocast_dtype("cpu", own)


def _cast(operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
    if thread.target is None:  # another thread, which keeps its CPU
        return args, kwargs
    name, dtype = operator.overloadpacket.__name__, torch.float32
    if name in _TO_AUTOCAST_DTYPE.split() or (
        name in _TO_WIDEST_INPUT.split() and all(t.dtype != dtype for t in pytree.tensors_in(args))
    ):
        dtype = torch.get_autocast_dtype("cpu")

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return pytree.map_tensors(cast, (args, kwargs))
