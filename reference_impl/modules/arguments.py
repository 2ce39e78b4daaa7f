"""The rules that a module's arguments must obey.

Messages hold no size that can be symbolic, so that Dynamo can quote them under `fullgraph=True`.
"""

from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from quantcheck.reference_impl.compat import autocast_dtype
from quantcheck.reference_impl.modules.parallel import Split
from quantcheck.reference_impl.recipes import Recipe

# Upstream's arguments for overlapping communication, and the like, that all four modules have.
PARALLEL_DEFAULTS: Mapping[str, object] = MappingProxyType(
    {
        "get_rng_state_tracker": None,
        "ub_overlap_ag": False,
        "ub_overlap_rs": False,
        "ub_name": None,
    }
)
# Those that all but GroupedLinear have.
DENSE_DEFAULTS: Mapping[str, object] = MappingProxyType(
    {
        **PARALLEL_DEFAULTS,
        "ub_overlap_rs_dgrad": False,
        "ub_bulk_dgrad": False,
        "ub_bulk_wgrad": False,
        "symmetric_ar_type": None,
    }
)


def require_defaults(
    owner: str, given: Mapping[str, object], defaults: Mapping[str, object]
) -> None:
    for name, value in given.items():
        if name not in defaults:
            raise TypeError(f"{owner}() got an unexpected keyword argument {name!r}")
        if value != defaults[name]:
            raise NotImplementedError(f"only {name}={defaults[name]!r} is supported")


def require_width(inp: Tensor, name: str, width: int) -> None:
    if inp.dim() == 0 or inp.shape[-1] != width:
        raise ValueError(f"the input's last dimension must be {name}={width}")


def require_shape(name: str, parameter: Tensor, shape: tuple[int, ...]) -> None:
    if parameter.shape != shape:
        raise ValueError(f"{name} must have the shape that the module was built with, {shape}")


def activation_dtype(inp: Tensor, parameters: Mapping[str, Tensor]) -> torch.dtype:
    """`torch.autocast`'s dtype, or else the one that the input and the parameters share."""
    if not inp.dtype.is_floating_point:
        raise TypeError(f"the input must have a floating-point dtype, not {inp.dtype}")
    if (dtype := autocast_dtype(inp.device)) is not None:
        return dtype
    for name, parameter in parameters.items():
        if parameter.dtype != inp.dtype:
            raise TypeError(
                f"outside torch.autocast the input ({inp.dtype}) must have the parameters' dtype "
                f"({name} is {parameter.dtype})"
            )
    return inp.dtype


def shaped_like(inp: Tensor, output: Tensor, split: Split | None) -> Tensor:
    """Sequence parallelism splits the first dimension."""
    leading = [*inp.shape[:-1]]
    if split is not None and split.sequence:
        leading[0] = split.output_tokens(leading[0])
    return output.view(*leading, output.shape[1])


def require_features(recipe: Recipe, shape: tuple[int, int]) -> None:
    size = recipe.alignment
    if shape[0] % size or shape[1] % size:
        name = type(recipe).__name__
        raise ValueError(f"{name} needs in_features and out_features divisible by {size}")


def require_trainable(recipe: Recipe) -> None:
    if not recipe.trainable:
        name = type(recipe).__name__
        raise ValueError(f"{name} has no backward pass: call the module under torch.no_grad()")


def require_tokens(recipe: Recipe, tokens: int) -> None:
    """For the weight gradient, the only GEMM that sums over tokens."""
    size = recipe.alignment
    if tokens % size:
        name = type(recipe).__name__
        raise ValueError(f"{name} needs a token count divisible by {size} for training")
