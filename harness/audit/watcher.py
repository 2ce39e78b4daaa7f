"""Visiting each layer while a model runs, with the products of bare parameters among them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from quantcheck.harness.audit import state
from quantcheck.harness.audit.layers import (
    Visit,
    Weight,
    joined,
    layer_name,
    linear_modules,
    matrices_of,
    rows_of,
)
from quantcheck.harness.audit.modules import ModuleLayer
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
_OTHER_GEMMS = ("einsum", "tensordot", "baddbmm", "_scaled_mm", "_int_mm", "__rmatmul__")
_TRANSPOSING = ("t", "T", "mT", "transpose")
_KEEPING = ("to", "type_as", "contiguous", "bfloat16", "half", "float")


class _Origin(NamedTuple):
    parameter: str
    owner: nn.Module
    expert: int | Tensor | None = None  # a tensor where each token has gathered its own
    transposed: bool = False


class Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module, visitor: Visitor) -> None:
        super().__init__()
        self.visitor = visitor
        self.is_busy = False  # inside a layer, or its visit
        self.multiplied: set[str] = set()  # the parameters whose values have reached a product
        self._model, self._origins = model, WeakIdKeyDictionary()
        self._derived = WeakIdKeyDictionary()  # from one parameter alone, as by quantising it
        for prefix, module in model.named_modules():
            for name, matrix in matrices_of(module).items():
                if isinstance(matrix, nn.Parameter):
                    self._origins.setdefault(matrix, _Origin(joined(prefix, name), module))

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, module in linear_modules(self._model).items():
                ModuleLayer(name, module, self).hook(stack)
            for name, module in self._model.named_modules():
                if hasattr(module, "num_gemms") and hasattr(module, "weight0"):
                    _Experts(name, module, self).hook(stack)
            yield

    def __torch_function__(
        self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self.is_busy:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:  # which would hide its two layers
            with mock.patch.object(F, "has_torch_function", return_value=False), self:
                return func(*args, **kwargs)
        result, name = func(*args, **kwargs), getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        self._trace(func, name, pytree.tensors_in((args, kwargs)), result)
        if name in _GEMMS and isinstance(result, Tensor) and result.numel():
            self.is_busy = True
            try:
                return self._visited(func, _GEMMS[name], list(args), kwargs, result)
            finally:
                self.is_busy = False
        if args and (origin := self._origin(args[0])):
            self._follow(name, origin, args, result)
        return result

    def _trace(self, func: Any, name: str, given: list[Tensor], result: Any) -> None:
        """Notes a weight's product also where it is no layer's that could be judged."""
        sources = [((o := self._origin(t)) and o.parameter) or self._derived.get(t) for t in given]
        if not any(sources) or not isinstance(result, Tensor):
            return
        is_custom = getattr(func, "namespace", "aten") != "aten"
        if name in _GEMMS or name in _OTHER_GEMMS or is_custom:
            self.multiplied.update(filter(None, sources))
            return
        whole = {s for s, t in zip(sources, given, strict=True) if t.numel() >= result.numel()}
        if len(whole) == 1:
            self._derived[result] = whole.pop() if "embedding" not in name else None

    def _origin(self, value: object) -> _Origin | None:
        return self._origins.get(value) if isinstance(value, Tensor) else None

    def _follow(self, name: str, origin: _Origin, args: Any, result: Any) -> None:
        matrix, rest = args[0], args[1:]
        is_stack = name in ("__getitem__", "select", "unbind") and matrix.dim() == 3
        if name in _KEEPING and result is not matrix:
            self._origins[result] = origin
        elif name in _TRANSPOSING and all(d % matrix.dim() >= matrix.dim() - 2 for d in rest):
            self._origins[result] = origin._replace(transposed=not origin.transposed)
        elif is_stack and name == "unbind" and rest in ((), (0,)):
            for expert, each in enumerate(result):
                self._origins[each] = origin._replace(expert=expert)
        elif is_stack and rest and rest[:-1] in ((), (0,)) and isinstance(rest[-1], int | Tensor):
            taken = int(rest[-1]) % len(matrix) if result.dim() == 2 else rest[-1]
            self._origins[result] = origin._replace(expert=taken)

    def _visited(
        self, func: Any, places: _Places, args: list[Any], kwargs: Any, result: Tensor
    ) -> Tensor:
        if len(args) <= max(places.input, places.weight) or kwargs.keys() - {
            "bias",
            "offs",
            "out_dtype",
        }:
            return result
        x, weight = args[places.input], args[places.weight]
        if (origin := self._origin(x)) and x.dim() == 3 and weight.shape[-1] == 1:
            # A weight times a column, as a batch of one token each.
            def swapped(rows: Tensor, matrices: Tensor) -> Any:
                return func(matrices.mT, rows.mT).mT

            self._origins[matrices := x.mT] = origin._replace(transposed=not origin.transposed)
            return self._visited(swapped, places, [weight.mT, matrices], {}, result.mT).mT
        if not (origin := self._origin(weight)) or self._origin(x) or weight.dim() > 3:
            return result
        bias = kwargs.get("bias")
        if places.bias is not None and len(args) > places.bias:
            bias = args[places.bias]
        if bias is not None and bias.dim() != 1:
            return result
        product = _Product(func, places, args, kwargs, origin, bias)
        inputs, outputs = rows_of(x).detach(), rows_of(result)
        for index, expert, rows in product.groups(len(inputs)):
            changed = self.visitor(product.visit(index, expert, inputs[rows], outputs[rows]))
            if changed is not None:
                outputs = outputs.index_copy(0, rows, changed)
                result = outputs.reshape(result.shape)
        return result


class _Product(NamedTuple):
    """One call of a function that multiplies by a parameter, or by a stack of experts."""

    func: Any
    places: _Places
    args: list[Any]
    kwargs: dict[str, Any]
    origin: _Origin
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

        parameter, owner, _, transposed = self.origin
        weight = Weight(
            parameter, self.weight, expert, self.places.sum_first != transposed, oriented
        )
        call = functools.partial(self._call, index)
        return Visit(layer_name(parameter, expert), x, y, call, weight, self.bias, owner)

    def _call(self, index: int | None, rows: Tensor) -> Tensor:
        args, kwargs, place = list(self.args), dict(self.kwargs), self.places.input
        args[place] = rows
        if index is not None and "offs" in kwargs:
            ends = kwargs["offs"]
            kwargs["offs"] = (torch.arange(len(ends)).to(ends) >= index).to(ends) * len(rows)
        elif index is not None:
            args[place], args[self.places.weight] = rows[None], self.weight[index : index + 1]
        return rows_of(self.func(*args, **kwargs))


class _Experts:
    """Watches a module that is called as TransformerEngine's `GroupedLinear` is."""

    def __init__(self, name: str, module: nn.Module, watcher: Watcher) -> None:
        self._name, self._module, self._watcher = name, module, watcher
        self._before: Any = None

    def hook(self, stack: contextlib.ExitStack) -> None:
        stack.enter_context(self._module.register_forward_pre_hook(self._begin, prepend=True))
        stack.enter_context(self._module.register_forward_hook(self._end, always_call=True))

    def _begin(self, module: nn.Module, args: Any) -> None:
        if not self._watcher.is_busy and len(args) == 2:
            self._watcher.is_busy, self._before = True, state.saved(module)

    def _end(self, module: nn.Module, args: Any, output: Any) -> Any:
        before, self._before = self._before, None
        if before is None:
            return None
        after = state.saved(module)
        try:
            return (
                self._visited(before, args[0], args[1], output)
                if isinstance(output, Tensor)
                else None
            )
        finally:
            after.restore()
            self._watcher.is_busy = False

    def _visited(self, before: Any, x: Tensor, splits: Any, output: Tensor) -> Tensor:
        counts, outputs = [int(each) for each in splits], rows_of(output)

        def call(expert: int, rows: Tensor) -> Tensor:
            before.restore()
            own = [len(rows) * (each == expert) for each in range(len(counts))]
            return rows_of(
                self._module(rows, splits.new_tensor(own) if isinstance(splits, Tensor) else own)
            )

        ends = itertools.pairwise([0, *itertools.accumulate(counts)])
        for expert, (start, end) in enumerate(ends):
            name = joined(self._name, f"weight{expert}")
            weight = Weight(name, getattr(self._module, f"weight{expert}"))
            bias = getattr(self._module, f"bias{expert}", None)
            seen = (
                rows_of(x)[start:end].detach(),
                outputs[start:end],
                functools.partial(call, expert),
            )
            bias = bias if bias is not None and bias.numel() else None
            changed = self._watcher.visitor(Visit(name, *seen, weight, bias, self._module))
            if changed is not None:
                outputs = torch.cat([outputs[:start], changed, outputs[end:]])
        return outputs.reshape(output.shape)
