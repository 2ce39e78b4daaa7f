"""Visiting each layer while a model runs, with the products of bare parameters among them."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from quantcheck.harness.audit.activations import Activations
from quantcheck.harness.audit.engine_modules import Experts, Normed
from quantcheck.harness.audit.fused.module import op_of
from quantcheck.harness.audit.grids import lies_on_a_grid
from quantcheck.harness.audit.layers import (
    Visit,
    Weight,
    is_no_gemm,
    layer_name,
    linear_modules,
    rows_of,
)
from quantcheck.harness.audit.modules import ModuleLayer
from quantcheck.harness.audit.origins import Origin, Origins
from quantcheck.harness.compat import pytree

# It may give other rows for the output, with which the model then goes on.
Visitor = Callable[[Visit], Tensor | None]


class _Places(NamedTuple):
    """Of a function's arguments."""

    input: int
    weight: int
    bias: int | None = None
    sum_first: bool = True  # in the weight


_GEMMS = {
    "linear": _Places(0, 1, 2, sum_first=False),
    "addmm": _Places(1, 2, 0),
    **dict.fromkeys(("mm", "bmm", "matmul", "__matmul__", "_grouped_mm"), _Places(0, 1)),
}
_OTHER_GEMMS = (
    *("einsum", "tensordot", "baddbmm", "addbmm", "mv", "addmv", "inner", "bilinear"),
    *("_scaled_mm", "_scaled_grouped_mm", "_int_mm", "__rmatmul__"),
)


@dataclass
class Sightings:
    """Of what has run, and was not visited."""

    called: set[str] = field(default_factory=set)  # modules that say that they are layers
    multiplied: set[str] = field(default_factory=set)  # parameters that have reached a product
    mixed: set[str] = field(default_factory=set)  # and those that have met other values elsewhere


class Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module, visitor: Visitor, seen: Sightings) -> None:
        super().__init__()
        self.visitor, self.seen = visitor, seen
        self.products = 0  # that were visited
        self.is_busy = False  # inside a layer, or its visit
        self.activations = Activations()
        self._model, self._origins = model, Origins(model, seen.mixed)

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in linear_modules(self._model).items():
                ModuleLayer(name, module, self).hook(stack)
            for name, module in self._model.named_modules():
                if hasattr(module, "num_gemms") and hasattr(module, "weight0"):
                    Experts(name, module, self).hook(stack)
                elif op_of(module):
                    Normed(name, module, self).hook(stack)
            yield

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_busy:
            return self.activations.run(func, args, kwargs)
        if func is F.multi_head_attention_forward:  # which would hide its two layers
            with mock.patch.object(F, "has_torch_function", return_value=False), self:
                return func(*args, **kwargs)
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if isinstance(result, Tensor) and (name in _GEMMS or name in _OTHER_GEMMS):
            self.is_busy = True
            try:
                return self._product(func, name, args, kwargs, result) if result.numel() else result
            finally:
                self.is_busy = False
        if getattr(func, "namespace", "aten") != "aten":
            given = self._parameters_in((args, kwargs))
            self.seen.multiplied.update(o.parameter for o in given if not is_no_gemm(o.owner))
        self._origins.follow(name, args, kwargs, result)
        return result

    def _parameters_in(self, arguments: object) -> Iterator[Origin]:
        matrices = (each for each in pytree.tensors_in(arguments) if each.squeeze().dim() > 1)
        return filter(None, map(self._origins.behind, matrices))

    def _product(self, func: Any, name: str, args: Any, kwargs: Any, result: Tensor) -> Tensor:
        found = None
        if name in _GEMMS:
            found = self._visited(func, _GEMMS[name], list(args), kwargs, result)
        elif name == "einsum" and (operands := self._as_matmul(*args)):
            found = self._visited(torch.matmul, _GEMMS["matmul"], operands, {}, result)
        if found is None:
            self.seen.multiplied.update(o.parameter for o in self._parameters_in((args, kwargs)))
        return result if found is None else found

    def _as_matmul(self, equation: object, *given: Any) -> list[Tensor] | None:
        operands = pytree.tensors_in(given)
        terms = re.split(",|->", str(equation).replace(" ", ""))
        if len(operands) != 2 or len(terms) != 3:
            return None
        for place in (0, 1):
            x, weight, result = terms[place], terms[1 - place], terms[2]
            stack, inner, outer = x[: len(weight) - 2], x[-1:], result[-1:]
            if (
                x[:-1] == result[:-1]
                and "." not in weight
                and self._origins.behind(operands[1 - place])
            ):
                if weight == stack + inner + outer:
                    return [operands[place], operands[1 - place]]
                if weight == stack + outer + inner:
                    return [operands[place], self._origins.transposed(operands[1 - place])]
        return None

    def _visited(
        self, func: Any, places: _Places, args: list[Any], kwargs: Any, result: Tensor
    ) -> Tensor | None:
        """None where it is no layer's product that could be judged."""
        has_others = kwargs.keys() - {"bias", "offs", "out_dtype"}
        if len(args) <= max(places.input, places.weight) or has_others:
            return None
        x, weight = args[places.input], args[places.weight]
        origin = self._origins.of_a_weight(weight)
        if not origin and places.bias is None and not kwargs and weight.dim() >= x.dim() > 1:
            # A weight times columns, which may be a batch of one token each.
            def swapped(rows: Tensor, matrices: Tensor) -> Any:
                return func(matrices.mT, rows.mT).mT

            if not self._origins.of_a_weight(matrices := self._origins.transposed(x)):
                return None
            found = self._visited(swapped, places, [weight.mT, matrices], {}, result.mT)
            return None if found is None else found.mT
        if not origin or weight.dim() not in (2, 3):
            return None
        # Its owner has quantised both, so the input's cast is out of reach.
        if origin.source is not None and lies_on_a_grid(rows_of(x)):
            return None
        bias = kwargs.get("bias")
        if places.bias is not None and len(args) > places.bias:
            bias = args[places.bias]
        if bias is not None and bias.dim() != 1:
            return None
        product = _Product(func, places, args, kwargs, origin, bias)
        inputs, outputs = rows_of(x).detach(), rows_of(result)
        groups = list(product.groups(len(inputs)))
        self.products += len(groups)
        for index, expert, rows in groups:
            changed = self.visitor(product.visit(index, expert, inputs[rows], outputs[rows]))
            if changed is not None:
                outputs = outputs.index_copy(0, rows, changed)
                result = outputs.reshape(result.shape)
        return result if groups else None


class _Product(NamedTuple):
    """One call of a function that multiplies by a parameter, or by a stack of experts."""

    func: Any
    places: _Places
    args: list[Any]
    kwargs: dict[str, Any]
    origin: Origin
    bias: Tensor | None

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.args[self.places.weight]
        return weight

    def groups(self, count: int) -> Iterator[tuple[int | None, int | None, Tensor]]:
        """Each matrix's index in the argument and in the parameter, and the rows that it gets."""
        rows, expert = torch.arange(count, device=self.weight.device), self.origin.expert
        if isinstance(expert, Tensor):
            for each in expert.unique().tolist() if len(expert) == count else ():
                yield int(rows[expert == each][0]), each, rows[expert == each]
        elif self.weight.dim() == 2:
            yield None, expert, rows
        elif (ends := self.kwargs.get("offs")) is not None:
            for each, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
                yield each, each, rows[start:end]
        elif self.args[self.places.input].shape[:-2] == self.weight.shape[:1]:
            yield from ((e, e, part) for e, part in enumerate(rows.chunk(len(self.weight))))

    def visit(self, index: int | None, expert: int | None, x: Tensor, y: Tensor) -> Visit:
        def oriented(tensor: Tensor) -> Tensor:
            matrix = tensor if index is None else tensor[index]
            return matrix.t() if self.places.sum_first else matrix

        parameter, owner, _, transposed, part, source, is_decoded = self.origin
        is_transposed = None if is_decoded else self.places.sum_first != transposed
        source = None if is_decoded else source
        weight = Weight(
            parameter, self.weight, expert, is_transposed, oriented, part=part, source=source
        )
        call = functools.partial(self._call, index)
        return Visit(layer_name(parameter, expert, part=part), x, y, call, weight, self.bias, owner)

    def _call(self, index: int | None, rows: Tensor) -> Tensor:
        args, kwargs, place = list(self.args), dict(self.kwargs), self.places.input
        args[place] = rows
        if index is not None and "offs" in kwargs:
            ends = kwargs["offs"]
            kwargs["offs"] = (torch.arange(len(ends)).to(ends) >= index).to(ends) * len(rows)
        elif index is not None:
            args[place], args[self.places.weight] = rows[None], self.weight[index : index + 1]
        return rows_of(self.func(*args, **kwargs))
