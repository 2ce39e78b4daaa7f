"""A module like TransformerEngine's `LayerNormLinear` or `LayerNormMLP`, as the matrix's op.

The oracle needs all of a chain's first product to give the second. So the module is called with
all but a few runs of its hidden or output features set to zero, and the rest is the op's problem.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import state
from quantcheck.harness.audit.gradients import gradients, recording
from quantcheck.harness.audit.layers import Visit, is_master
from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.module.contents import walk
from quantcheck.harness.ops import OPS
from quantcheck.harness.ops.base import History, Op, Sample
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.chain.activations import ACTIVATIONS
from quantcheck.harness.spec.errors import describe
from quantcheck.harness.spec.recipes import Recipe

_GAMMA, _BETA = "layer_norm_weight", "layer_norm_bias"
_PREFIXES = {"layernorm_linear": ("",), "layernorm_mlp": ("fc1_", "fc2_")}
_LOUD_RUN, _LOUDER = 16, 2.0**24
_RUN = 128  # features: the longest block
_SETTING = re.compile(
    r"(?:^|\.)(eps|zero_centered_gamma|activation(?=$|_function\.name$))[^.]*(\.name)?$"
)
# TransformerEngine keeps delayed scales in two vectors, with these places for each GEMM.
_VECTORS = {
    "scaling_fwd": ("input", "weight", "output"),
    "scaling_bwd": ("grad_output", "grad_input"),
}


class RefusedError(Exception):
    pass


class Results(NamedTuple):
    """Of one call, in the sampled features."""

    sample: Sample
    tensors: dict[str, Tensor | None]


def op_of(module: nn.Module) -> Op | None:
    """Where it has that op's parameters, unquantised, and an activation that the oracle knows."""
    own = dict(module.named_parameters(recurse=False))
    for name, prefixes in _PREFIXES.items():
        needed = [own.get(each) for each in (_GAMMA, *(f"{p}weight" for p in prefixes))]
        if all(type(each) is nn.Parameter and is_master(each) for each in needed):
            activation = _settings(module).get("activation")
            return OPS[name] if len(prefixes) == 1 or activation in ACTIVATIONS else None
    return None


def _settings(module: nn.Module) -> dict[str, object]:
    items = (item for item in walk({"": module}) if isinstance(item.value, str | bool | float))
    return {match[1]: item.value for item in items if (match := _SETTING.search(item.path))}


def _delayed_scales(module: nn.Module, prefixes: Sequence[str]) -> Iterator[tuple[str, float]]:
    for item in walk({"": module}):
        if isinstance(item.value, Tensor) and item.path.endswith(".scale"):
            holder = ["", *re.findall(r"\w+", item.path)][-2]
            names = [prefix + role for prefix in prefixes for role in _VECTORS.get(holder, ())]
            yield from zip(names or [holder], item.value.flatten().tolist(), strict=False)


class Fused:
    def __init__(self, visit: Visit) -> None:
        op = op_of(module := visit.owner)
        assert op
        self.op, self._visit, self._prefixes = op, visit, _PREFIXES[op.name]
        self.weights = [f"{prefix}weight" for prefix in self._prefixes]
        biases = [f"{prefix}bias" for prefix in self._prefixes]
        held = dict(module.named_parameters(recurse=False))
        names = [_GAMMA, _BETA, *self.weights, *biases[: None if visit.adds_bias else -1]]
        self.params = {name: held[name] for name in names if name in held and held[name].numel()}
        normalization = "LayerNorm" if _BETA in self.params else "RMSNorm"
        self.options = {**_settings(module), "normalization": normalization}
        self.flops = 2 * len(visit.input) * sum(self.params[n].numel() for n in self.weights)
        first, last = (self.params[self.weights[at]] for at in (0, -1))
        count = len(first) if first is last else last.shape[1]
        loudest = int(first.detach().abs().amax(dim=1).argmax()) % count
        runs = torch.tensor([0, loudest, count - 1]) // _RUN
        kept = torch.isin(torch.arange(count) // _RUN, runs).to(first.device)
        self.is_sampled = not kept.all()
        self._kept = dict.fromkeys(
            (self.weights[0], biases[0]), (0, kept.tile(len(first) // count))
        )
        self._kept[OUTPUT if first is last else self.weights[-1]] = 1, kept

        self._before = state.saved(module)
        self._scales = dict(_delayed_scales(module, self._prefixes))

    def history(self, recipe: Recipe) -> History:
        """The amaxes for which its delayed scales stand."""
        return {
            prefix + role: (cast.max / scale,)
            for prefix in self._prefixes
            for role, cast in recipe.casts.items()
            if (scale := self._scales.get(prefix + role))
        }

    def called(self, x: Tensor, gradient: Tensor | None, *, is_loud: bool) -> Results:
        """It gives the gradients of the input and of the weights too, if it gets the output's."""
        self._before.restore()
        values = {name: self._masked(name, each.data) for name, each in self.params.items()}
        values |= self._with_a_loud_run(values) if is_loud else {}
        leaves = {"input": x.clone().requires_grad_(gradient is not None)}
        leaves |= {n: self.params[n] for n in self.weights if self.params[n].requires_grad}
        with contextlib.ExitStack() as stack:
            for name, parameter in self.params.items():
                stack.callback(setattr, parameter, "data", parameter.data)
                parameter.data = values[name]
            if gradient is not None:
                stack.enter_context(recording())
            try:
                y = self._visit.call(leaves["input"])
            except Exception as error:  # it may take only the calls of its model
                raise RefusedError(
                    f"it takes no other input, and raises {describe(error)}"
                ) from None
            found = {} if gradient is None else self._gradients(y, leaves, gradient)
        with dispatch.unwatched():
            tensors = {f"grad_{n}": g if g is None else self._cut(n, g) for n, g in found.items()}
            sample = Sample(
                (self._cut("input", x).to(y.dtype),),
                {name: self._cut(name, each).to(y.dtype) for name, each in values.items()},
                {} if gradient is None else {OUTPUT: self._cut(OUTPUT, gradient)},
            )
            return Results(sample, {OUTPUT: self._cut(OUTPUT, y), **tensors})

    def _gradients(
        self, y: Tensor, leaves: Mapping[str, Tensor], given: Tensor
    ) -> dict[str, Tensor | None]:
        try:
            found = gradients(y, [*leaves.values()], self._masked(OUTPUT, given), self._visit.owner)
        except RuntimeError:  # it has none, or the model's own backward pass reports this
            return dict.fromkeys(leaves)
        return dict(zip(leaves, found, strict=True))

    def _with_a_loud_run(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The norm gives zeros there, so it only makes its block's other values vanish."""
        changed = {n: values[n].clone() for n in (_GAMMA, _BETA, self.weights[0]) if n in values}
        changed[self.weights[0]][:, :_LOUD_RUN] *= _LOUDER
        changed[_GAMMA][:_LOUD_RUN] = -float(bool(self.options.get("zero_centered_gamma")))
        if _BETA in changed:
            changed[_BETA][:_LOUD_RUN] = 0
        return changed

    def _masked(self, name: str, tensor: Tensor) -> Tensor:
        if name not in self._kept or not self.is_sampled:
            return tensor
        axis, kept = self._kept[name]
        return tensor.masked_fill(~kept.view(-1, *[1] * (tensor.dim() - 1 - axis)), 0)

    def _cut(self, name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.detach()
        if name in self._kept:
            axis, kept = self._kept[name]
            tensor = tensor.index_select(axis, kept.nonzero()[:, 0])
        return tensor.cpu()
