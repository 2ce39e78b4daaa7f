"""The public way to audit a model. It imports torch only when it is called."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from quantcheck.harness.audit.report import AuditReport
from quantcheck.harness.execution.module.calls import Arguments, as_calls
from quantcheck.harness.spec.axes import DYNAMO_MODES, MODES
from quantcheck.harness.spec.errors import unknown
from quantcheck.harness.spec.recipes import Recipe

if TYPE_CHECKING:
    from torch import Tensor, nn


def audit(
    model: nn.Module,
    *calls: Arguments,
    original: nn.Module | Mapping[str, Tensor] | None = None,
    recipe: str | Recipe | Mapping[str, str | Recipe] | None = None,
    mode: str = "eager",
) -> AuditReport:
    """Judge each linear layer and expert of a model, on its real tensors and on inputs of our own.

    The model is left as it was. [Audit a model](../how-to/audit-a-model.md) explains the report.

    Args:
        model: Any module, on any device, or inside `simulate`.
        *calls: Each is a tuple of arguments, a dictionary of keyword arguments, or a `Call`.
        original: The model before it was quantised, or its state dict.
        recipe: What each layer must compute: a name, a declared recipe, or a mapping to those from
            patterns of layer names. Without it, each layer's recipe is identified.
        mode: `eager`, `aot_eager`, `default`, `reduce-overhead` or `max-autotune`.

    Examples:
        ```python
        recipe = {"*": "w8a8_int8", "lm_head": "unquantised"}
        report = quantcheck.audit(model, {"input_ids": tokens}, original=original, recipe=recipe)
        assert report.ok, report
        ```
    """
    from torch import nn

    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, saw {type(model).__name__}")
    if mode not in DYNAMO_MODES:
        raise unknown("mode", mode, DYNAMO_MODES)
    given = as_calls(model, calls)
    from quantcheck.harness.audit.model import audit_model

    return AuditReport(audit_model(model, given, original, recipe, MODES[mode]))
