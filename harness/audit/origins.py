"""Following a model's parameters through torch's functions, to the products that they reach."""

import re
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from quantcheck.harness.audit.layers import (
    Part,
    has_sizes,
    is_master,
    is_named_like_a_weight,
    is_no_gemm,
    joined,
    matrices_of,
)
from quantcheck.harness.audit.tape import Kind, Step
from quantcheck.harness.compat import pytree

_TRANSPOSING = ("t", "T", "mT", "transpose")
_KEEPING = ("to", "type_as", "contiguous", "bfloat16", "half", "float")
_CUTTING = ("__getitem__", "narrow", "chunk", "split", "split_with_sizes", "tensor_split")
_SCALING = re.compile("mul|div|ldexp|dequant")
_TABLE = 256  # values that codes stand for
_LOOKING_UP = ("__getitem__", "index_select", "gather", "embedding", "embedding_bag")


class Origin(NamedTuple):
    parameter: str
    owner: nn.Module
    expert: int | Tensor | None = None  # a tensor where each token has gathered its own
    transposed: bool = False
    part: Part | None = None
    source: Tensor | None = None  # the values from which it was computed, as by quantising them
    is_decoded: bool = False  # `source` holds codes, and they have met a scale

    @property
    def is_of_codes(self) -> bool:
        return self.source is not None and not is_master(self.source)


class Origins:
    def __init__(self, model: nn.Module, mixed: set[str]) -> None:
        """It adds to `mixed` the parameters that meet other values."""
        self._mixed = mixed
        self._held = WeakIdKeyDictionary()  # a parameter's own values
        self._derived = WeakIdKeyDictionary()  # from one parameter alone
        for prefix, module in model.named_modules():
            for name, matrix in (matrices := matrices_of(module)).items():
                if len(matrices) == 1 and has_sizes(module) and not is_master(matrix):
                    self._held.setdefault(matrix, Origin(joined(prefix, "weight"), module))
                elif isinstance(matrix, nn.Parameter) or is_named_like_a_weight(name):
                    self._held.setdefault(matrix, Origin(joined(prefix, name), module))

    def of(self, value: object) -> Origin | None:
        return self._held.get(value) if isinstance(value, Tensor) else None

    def behind(self, tensor: Tensor) -> Origin | None:
        """Also of one that was computed from a parameter."""
        found: Origin | None = self._derived.get(tensor)
        return self.of(tensor) or found

    def forget(self, product: Tensor) -> None:
        self._derived.pop(product, None)

    def trace(self, tensor: Tensor, step: Step) -> None:
        """One that came through bits and tables is told by the tape, which is slower."""
        if self.behind(tensor) or tensor.dim() < 2:
            return
        steps = step.behind()
        roots = [each for each in steps if not each.function]
        if any(s.reach and (s.size > _TABLE or not s.dtype.is_floating_point) for s in roots):
            return
        held = [(origin, source) for s in roots if (origin := self.of(source := s.alive()))]
        if len(held) == 1 and not is_no_gemm(held[0][0].owner):
            scalings = (s for s in steps if s.kind is Kind.SCALE and len(s.parents) > 1)
            is_decoded = any(each.size == step.size for each in scalings)
            self._derived[tensor] = held[0][0]._replace(source=held[0][1], is_decoded=is_decoded)

    def follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if args and (origin := self.of(args[0])):
            self._follow_its_values(name, origin, args[0], args[1:], result)
        given = pytree.tensors_in((args, kwargs))
        if any(origins := [self.behind(each) for each in given]):
            for each in pytree.tensors_in(result):
                if not self.of(each):
                    self._derive(name, given, origins, each)
        is_one_expert = name == "__getitem__" and args[0].dim() == 3 and isinstance(args[1], int)
        if is_one_expert and (origin := self._derived.get(result)):
            self._derived[result] = origin._replace(expert=args[1] % len(args[0]))

    def _derive(
        self, name: str, given: list[Tensor], origins: list[Origin | None], result: Tensor
    ) -> None:
        sources = [
            o._replace(source=t) if o and self.of(t) else o
            for o, t in zip(origins, given, strict=True)
        ]
        largest = max(each.numel() for each in given)
        for codes, tensor in zip(sources, given, strict=True):
            # Unpacking them, or looking their values up, gives more numbers than it takes.
            if codes and codes.is_of_codes and tensor.numel() == largest <= result.numel():
                is_decoded = codes.is_decoded or (
                    len(given) > 1 and result.is_floating_point() and bool(_SCALING.search(name))
                )
                self._derived[result] = codes._replace(is_decoded=is_decoded)
                return
        pairs = [(o, t) for o, t in zip(sources, given, strict=True) if t.numel() >= result.numel()]
        is_a_table = name in _LOOKING_UP and len(given) > 1 and given[0].dim() < 3
        origin = pairs[0][0] if pairs else None
        if is_a_table or not origin or any(not o or o.owner is not origin.owner for o, _ in pairs):
            self._mixed.update(each.parameter for each in origins if each)
        else:
            self._derived[result] = origin

    def _follow_its_values(
        self, name: str, origin: Origin, matrix: Tensor, rest: Any, result: Any
    ) -> None:
        is_stack = name in ("__getitem__", "select", "unbind") and matrix.dim() == 3
        if name in _KEEPING and result is not matrix:
            if is_master(result) == is_master(matrix):  # or else it has encoded or decoded them
                self._held[result] = origin
        elif name in _TRANSPOSING and all(d % matrix.dim() >= matrix.dim() - 2 for d in rest):
            self._held[result] = origin._replace(transposed=not origin.transposed)
        elif is_stack and name == "unbind" and rest in ((), (0,)):
            for expert, each in enumerate(result):
                self._held[each] = origin._replace(expert=expert)
        elif is_stack and rest and rest[:-1] in ((), (0,)) and isinstance(rest[-1], int | Tensor):
            taken = int(rest[-1]) % len(matrix) if result.dim() == 2 else rest[-1]
            self._held[result] = origin._replace(expert=taken)
        elif name in _CUTTING and origin.part is None:
            for each in pytree.tensors_in(result):
                if each.dim() == 2 and (part := _part_of(matrix, each)):
                    self._held[each] = origin._replace(part=part.t() if origin.transposed else part)


def _part_of(matrix: Tensor, view: Tensor) -> Part | None:
    if type(view) is not Tensor or view.stride() != matrix.stride() or min(view.stride()) != 1:
        return None
    offset = (view.data_ptr() - matrix.data_ptr()) // matrix.itemsize
    starts = divmod(offset, max(view.stride()))[:: 1 if view.stride(1) == 1 else -1]
    ends = [start + size for start, size in zip(starts, view.shape, strict=True)]
    is_inside = offset >= 0 and ends[0] <= matrix.shape[0] and ends[1] <= matrix.shape[1]
    return Part(*map(slice, starts, ends)) if is_inside else None
