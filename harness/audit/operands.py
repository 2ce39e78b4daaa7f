"""Which of a call's arguments are a layer's input and weight, if it is a product of those."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.audit.layers import PACKINGS, is_coded, is_master
from quantcheck.harness.audit.origins import Origin, Origins
from quantcheck.harness.audit.products import unwatched
from quantcheck.harness.audit.replay import Replay
from quantcheck.harness.audit.tape import Step
from quantcheck.harness.audit.writes import Writer
from quantcheck.harness.compat import pytree


class _Places(NamedTuple):
    """Of a function's arguments."""

    input: int
    weight: int
    bias: int | None = None
    sum_first: bool = True  # in the weight


_MATMULS = ("mm", "bmm", "matmul", "__matmul__", "_int_mm", "_grouped_mm", "grouped_mm")
_INDICES = (torch.bool, torch.int16, torch.int32, torch.uint32, torch.int64)
_PLAIN = {
    "linear": _Places(0, 1, 2, sum_first=False),
    "addmm": _Places(1, 2, 0),
    **dict.fromkeys(_MATMULS, _Places(0, 1)),
}


@dataclass(frozen=True)
class Operands:
    input: Step
    weight: Step
    origin: Origin
    inner: int
    outer: int
    tokens: int
    is_scaled: bool  # its weight, which has the size of the unquantised one
    bias: Step | None = None
    offs: Step | None = None  # where each expert's tokens end
    sum_first: bool | None = None  # in the weight as it is given
    is_swapped: bool = False  # a weight times columns
    is_opaque: bool = False  # its function is not known to be a plain product
    is_written: bool = False  # into an argument, of which a kernel may fill only some rows
    unfolded: Callable[[Tensor], Tensor] | None = None  # from a weight with more axes to its matrix

    @property
    def is_plain(self) -> bool:
        return self.is_scaled and not self.is_opaque

    @property
    def stack(self) -> int:
        return self.weight.shape[0] if len(self.weight.shape) == 3 and not self.unfolded else 0

    @property
    def is_routed(self) -> bool:
        """Only its results tell which tokens go to which expert."""
        is_batched = self.input.shape[:-2] == (self.stack,) and not self.is_written
        is_told = self.offs or is_batched or isinstance(self.origin.expert, Tensor)
        return self.is_opaque and bool(self.stack) and not is_told

    def groups(self, replay: Replay) -> Iterator[tuple[int | None, int | None, Tensor]]:
        """Each matrix's index in the argument and in the parameter, and the rows that it gets."""
        rows, expert = torch.arange(self.tokens), self.origin.expert
        if isinstance(expert, Tensor):
            expert = expert.cpu()
            for each in expert.unique().tolist() if len(expert) == self.tokens else ():
                yield int(rows[expert == each][0]), each, rows[expert == each]
        elif not self.stack:
            yield None, expert, rows
        elif self.offs:
            ends = itertools.pairwise([0, *replay.value(self.offs).tolist()])
            yield from ((each, each, rows[start:end]) for each, (start, end) in enumerate(ends))
        elif self.input.shape[:-2] == (self.stack,):
            yield from ((each, each, part) for each, part in enumerate(rows.chunk(self.stack)))

    def indices(self, product: Step, replay: Replay) -> list[Tensor]:
        """The product's integer arguments that are neither codes nor their scales."""
        args, kwargs = product.arguments
        lists = (each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple))
        found = [torch.tensor(each) for each in lists if {*map(type, each)} == {int}]
        for step in product.parents:
            is_one = step.dtype in _INDICES and step.size and step is not self.weight
            if is_one and not replay.varies(step):
                found.append(replay.value(step))
        return [each.cpu().long() for each in found]

    def is_sum_first(self, held: Tensor, index: int | None, x: Tensor, y: Tensor) -> bool | None:
        """Of the tensor from which the weight was computed. Codes may lie in any order."""
        if self.origin.source is None and self.sum_first is not None:
            return self.sum_first
        if not is_master(held) or self.unfolded:
            return None
        if self.inner != self.outer:
            return held.shape[-2] == self.inner
        with unwatched():
            matrix = next(iter(pytree.inner_tensors(held.detach()).values()))
            matrix = matrix if index is None else matrix[index]
            x, y = x[:16].to(matrix), y[:16].detach().float()
            first, last = ((x @ each).float().mul(y).sum() for each in (matrix, matrix.t()))
            return bool(first > last)


def operands_of(
    product: Step, args: Any, kwargs: Any, origins: Origins, *, is_opaque: bool
) -> Operands | None:
    """None where it is no layer's product that could be judged."""
    given = zip(pytree.leaves(product.arguments), pytree.leaves((args, kwargs)), strict=True)
    tensors = {step: tensor for step, tensor in given if isinstance(step, Step)}
    steps, named = product.arguments
    weights = {step: origin for step, each in tensors.items() if (origin := origins.behind(each))}
    places = None if is_opaque else _PLAIN.get(product.name)
    known: dict[str, Any] = {"bias": named.get("bias"), "offs": named.get("offs")}
    if places:
        if len(steps) <= max(places[:2]) or named.keys() - {"bias", "offs", "out_dtype"}:
            return None
        x, weight = steps[places.input], steps[places.weight]
        if is_swapped := weight not in weights and places.bias is None:
            x, weight = weight, x
        if places.bias is not None and len(steps) > places.bias:
            known["bias"] = steps[places.bias]
        known |= {"sum_first": places.sum_first != is_swapped, "is_swapped": is_swapped}
    else:
        matrices = [each for each in weights if sum(n > 1 for n in each.shape) > 1]
        inputs = [each for each in tensors if each.reach and each not in weights]
        if not inputs or len({weights[each].parameter for each in matrices}) != 1:
            return None
        x, weight = (max(each, key=lambda step: step.size) for each in (inputs, matrices))
        is_a_sum = product.name in ("einsum", "tensordot")
        if is_a_sum and not (known := _of_a_sum(product, x, weight)):
            return None
        biases = (s for s in tensors if any("bias" in each.name for each in s.behind()))
        if not is_a_sum:
            known |= {"is_opaque": True, "bias": known["bias"] or next(biases, None)}
            known["is_written"] = isinstance(product.function, Writer)
    origin = weights.get(weight)
    return origin and _sized(product, x, weight, origin, tensors[weight], known)


def _sized(
    product: Step, x: Step, weight: Step, origin: Origin, values: Tensor, known: dict[str, Any]
) -> Operands | None:
    axis, source = -2 if known.get("is_swapped") else -1, origin.source
    if min(len(x.shape), len(product.shape)) < -axis or len(weight.shape) < 2:
        return None
    if known.get("unfolded"):
        outer, inner = known["unfolded"](torch.empty(weight.shape, device="meta")).shape
        is_whole = source is None or source.shape == weight.shape
    else:
        outer, inner = product.shape[axis], x.shape[axis]
        held = values if source is None else source
        stored = math.prod(held.shape[-2:])
        # Both operands may have two codes in a byte.
        if x.dtype.itemsize == 1 and (source is not None and stored == 2 * inner * outer):
            inner *= 2
        packings = (1,) if is_master(held) else PACKINGS
        is_whole = len(weight.shape) <= 3 and inner * outer / stored in packings
    tokens, bias = product.size // outer, known.get("bias")
    gathers = known.get("is_opaque") and len(weight.shape) == 3  # a token for several experts
    if not is_whole or not (gathers or tokens * inner in (x.size, 2 * x.size)):
        return None
    is_stacked = gathers and bias is not None and bias.shape == (weight.shape[0], outer)
    if bias is not None and bias.shape != (outer,) and not is_stacked:
        return None
    return Operands(x, weight, origin, inner, outer, tokens, _is_scaled(values, origin), **known)


def _is_scaled(weight: Tensor, origin: Origin) -> bool:
    if (source := origin.source) is None:
        return is_master(weight) or is_coded(weight)
    if origin.is_of_codes or not is_master(weight):
        return origin.is_decoded and is_master(weight)
    with unwatched():
        is_one = source.dim() > weight.dim() and isinstance(origin.expert, int)
        source = source[origin.expert] if is_one else source
        forms = (each for each in (source, source.mT) if each.shape == weight.shape)
        return any(torch.dist(each, weight) < each.norm() / 2 for each in forms)


def _of_a_sum(product: Step, x: Step, weight: Step) -> dict[str, Any]:
    """An `einsum` or a `tensordot` of the input's last axes, with the weight's others last."""
    args, named = product.arguments
    if len(product.parents) != 2:
        return {}
    if product.name == "tensordot":
        count = named.get("dims", args[2] if len(args) > 2 else 2)
        if not isinstance(count, int) or args[0] is not x:
            return {}
        own = "abcdefgh"[: len(weight.shape)]
        rows, result = "..." + own[:count], "..." + own[count:]
    elif len(terms := re.split(",|->", str(args[0]).replace(" ", ""))) == 3:
        rows, own = terms[:2] if product.parents[0] is x else terms[1::-1]
        result = terms[2]
    else:
        return {}
    stack = "".join(axis for axis in rows if axis in own and axis in result)
    inner = "".join(axis for axis in rows if axis in own and axis not in result)
    outer = "".join(axis for axis in result if axis in own and axis not in rows)
    tokens = rows.removesuffix(inner)
    if not (inner and outer) or tokens + outer != result or len(own) != len(stack + inner + outer):
        return {}
    if len(inner + outer) == 2:
        is_usual = own.startswith(stack) and rows.startswith(stack) and len(stack) < 2
        return {"sum_first": own.endswith(outer)} if is_usual else {}
    order = [own.index(axis) for axis in outer + inner]
    count = math.prod(weight.shape[axis] for axis in order[: len(outer)])
    return {} if stack else {"unfolded": lambda tensor: tensor.permute(order).reshape(count, -1)}
