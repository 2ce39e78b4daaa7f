"""A module like TransformerEngine's `LayerNormLinear` or `LayerNormMLP`, as the matrix's op.

The oracle needs all of a chain's first product to give the second. So the module is called with
all but a few runs of its hidden or output features set to zero, and the rest is the op's problem.
"""

import contextlib
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from quantcheck.harness.audit import state
from quantcheck.harness.audit.fused.aim import BETA, GAMMA, aim
from quantcheck.harness.audit.gradients import gradients, recording
from quantcheck.harness.audit.layers import Visit, decoded, is_coded, is_master, joined
from quantcheck.harness.audit.original import Original
from quantcheck.harness.audit.products import unwatched
from quantcheck.harness.compat import dispatch
from quantcheck.harness.execution.module.contents import walk
from quantcheck.harness.ops import OPS
from quantcheck.harness.ops.base import History, Op, Sample
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.chain.activations import ACTIVATIONS
from quantcheck.harness.spec.errors import describe
from quantcheck.harness.spec.recipes import Recipe

_PREFIXES = {"layernorm_linear": ("",), "layernorm_mlp": ("fc1_", "fc2_")}
_LOUD_RUN, _LOUDER = 16, 2.0**24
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


@contextlib.contextmanager
def _refusable(words: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise RefusedError(f"{words}, and raises {describe(error)}") from None


class Results(NamedTuple):
    """Of one call, in the sampled features."""

    sample: Sample
    tensors: dict[str, Tensor | None]


def op_of(module: nn.Module) -> Op | None:
    """Where it has that op's parameters, and an activation that the oracle knows."""
    own = dict(module.named_parameters(recurse=False))
    for name, prefixes in _PREFIXES.items():
        needed = [own.get(each) for each in (GAMMA, *(f"{p}weight" for p in prefixes))]
        if all(each is not None and _can_be_replaced(each) for each in needed):
            activation = _settings(module).get("activation")
            return OPS[name] if len(prefixes) == 1 or activation in ACTIVATIONS else None
    return None


def _can_be_replaced(parameter: Tensor) -> bool:
    return is_coded(parameter) or (type(parameter) is nn.Parameter and is_master(parameter))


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
    def __init__(self, visit: Visit, original: Original | None) -> None:
        op = op_of(module := visit.owner)
        assert op
        self.op, self._visit, self._prefixes = op, visit, _PREFIXES[op.name]
        self.weights = [f"{prefix}weight" for prefix in self._prefixes]
        biases = [f"{prefix}bias" for prefix in self._prefixes]
        held = dict(module.named_parameters(recurse=False))
        names = [GAMMA, BETA, *self.weights, *biases[: None if visit.adds_bias else -1]]
        self.params = {name: held[name] for name in names if name in held and held[name].numel()}
        normalization = "LayerNorm" if BETA in self.params else "RMSNorm"
        self.options = {**_settings(module), "normalization": normalization}
        self.flops = 2 * len(visit.input) * sum(self.params[n].numel() for n in self.weights)
        with unwatched():
            self._values = {name: self._unquantised(name, original) for name in self.params}
            self.aim = aim(visit.input, visit.output.detach(), self._values, self.options)
        kept, first = self.aim.features, self._values[self.weights[0]]
        self.is_sampled = not kept.all()
        rows = 0, kept.tile(len(first) // len(kept))
        self._kept = dict.fromkeys((self.weights[0], biases[0]), rows)
        self._kept[self.weights[1] if self.weights[1:] else OUTPUT] = 1, kept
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

    def _unquantised(self, name: str, original: Original | None) -> Tensor:
        """A weight that is stored quantised is made again, from the original's if there is one."""
        held = self.params[name].detach()
        own = original.get(joined(self._visit.weight.parameter, name)) if original else None
        if is_coded(held) and own is not None and own.shape == held.shape:
            return decoded(own.detach()).to(held.device, held.dtype)
        return decoded(held)

    def repeated(self) -> Tensor:
        """The real call, as it is made for all others."""
        with self._holding(self._values):
            return self._called(self._visit.input.clone()).detach()

    def at_the_real_size(self, x: Tensor) -> Results:
        """`x` has the aimed tokens. The others are copies of those, so the amaxes are the same."""
        tokens = self.aim.tokens.to(x.device)
        rows = x[torch.arange(len(tokens), device=x.device) % len(x)].index_put((tokens,), x)
        sample, tensors = self.called(rows, None, is_loud=False)
        y, tokens = tensors[OUTPUT], tokens.cpu()
        assert y is not None
        return Results(replace(sample, args=(sample.args[0][tokens],)), {OUTPUT: y[tokens]})

    def called(self, x: Tensor, gradient: Tensor | None, *, is_loud: bool) -> Results:
        """It gives the gradients of the input and of the weights too, if it gets the output's."""
        values = {name: self._masked(name, each) for name, each in self._values.items()}
        values |= self._with_a_loud_run(values) if is_loud else {}
        leaves = {"input": x.clone().requires_grad_(gradient is not None)}
        with self._holding(values) as held, contextlib.ExitStack() as stack:
            leaves |= {name: held[name] for name in self.weights if held[name].requires_grad}
            if gradient is not None:
                stack.enter_context(recording())
            y = self._called(leaves["input"])
            found = {} if gradient is None else self._gradients(y, leaves, gradient)
        with dispatch.unwatched():
            tensors = {f"grad_{n}": g if g is None else self._cut(n, g) for n, g in found.items()}
            sample = Sample(
                (self._cut("input", x).to(y.dtype),),
                {name: self._cut(name, each).to(y.dtype) for name, each in values.items()},
                {} if gradient is None else {OUTPUT: self._cut(OUTPUT, gradient)},
            )
            return Results(sample, {OUTPUT: self._cut(OUTPUT, y), **tensors})

    @contextlib.contextmanager
    def _holding(self, values: Mapping[str, Tensor]) -> Iterator[dict[str, Tensor]]:
        """Nothing is written to its own parameters."""
        self._before.restore()
        held: dict[str, Tensor] = dict(self.params)
        with contextlib.ExitStack() as stack:
            for name, parameter in self.params.items():
                if is_coded(parameter):
                    stack.callback(setattr, self._visit.owner, name, parameter)
                    with _refusable("it takes no other weight"), torch.no_grad():
                        held[name] = copy.deepcopy(parameter)
                        held[name].copy_(values[name])
                        setattr(self._visit.owner, name, held[name])
                else:
                    stack.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = values[name]
            yield held

    def _called(self, x: Tensor) -> Tensor:
        with _refusable("it takes no other input"):  # than those of its model
            return self._visit.call(x)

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
        changed = {n: values[n].clone() for n in (GAMMA, BETA, self.weights[0]) if n in values}
        changed[self.weights[0]][:, :_LOUD_RUN] *= _LOUDER
        changed[GAMMA][:_LOUD_RUN] = -float(bool(self.options.get("zero_centered_gamma")))
        if BETA in changed:
            changed[BETA][:_LOUD_RUN] = 0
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
