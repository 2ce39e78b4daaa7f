"""Activation checkpointing that recomputes under the forward's recipe and scales."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

from reference_impl import fallback
from reference_impl.compat import eager_only
from reference_impl.modules.gate import recipe_reason
from reference_impl.settings import Override, Scales, settings

_R = TypeVar("_R")


def checkpoint(function: Callable[..., _R], *args: Any) -> _R:
    """`function(*args)`, which saves nothing and runs again in backward."""
    if torch.compiler.is_compiling():
        reason = recipe_reason(settings.recipe)
        if reason is None:
            return _checkpoint(function, args, compiling=True)
        fallback.fall_back_to_eager(reason)
    return _checkpoint_eagerly(function, args, compiling=False)


def _checkpoint(function: Callable[..., _R], args: tuple[Any, ...], compiling: bool) -> _R:
    recipe, offload = settings.recipe, settings.offload
    records: list[Scales] = []

    def run(*args: Any) -> _R:
        if torch.compiler.is_compiling():
            return function(*args)  # the compiler repeats the graph, with the recipe built in
        if records:
            # The hook has seen these operands, and the amaxes are in the history.
            context = Override(
                recipe=recipe, offload=offload, operand_hook=None, replayed_scales=records[0]
            )
        else:
            records.append({})
            # After a graph break in `function`, torch runs all of it where Dynamo cannot see.
            context = Override(
                recorded_scales=(*settings.recorded_scales, records[0]),
                left_graph=compiling or settings.left_graph,
            )
        with context:
            return function(*args)

    result: _R = torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=False)
    return result


_checkpoint_eagerly = eager_only(_checkpoint)
