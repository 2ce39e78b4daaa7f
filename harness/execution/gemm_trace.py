"""Following a call's values, to tell which layer each GEMM serves and whether it is quantised.

It reads only what runs, so it shares nothing with a subject's own record of provenance.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.compat import collectives, dispatch, objects, pytree
from quantcheck.harness.execution.dispatch_modes import PLAIN_GEMMS, Watcher, is_scaled_gemm
from quantcheck.harness.execution.memory_log import MemoryLog, bytes_of

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input gradient", "weight gradient"
RECOMPUTED = "recomputed forward"
_REDUCTIONS = frozenset({"max", "amax", "aminmax", "linalg_vector_norm"})
_SHAPE_ONLY = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")
_UNINITIALISED = ("empty", "new_empty")
_SMALLEST_BLOCK = 16  # a tensor so much smaller than a kernel's input holds scales


class Gemm(NamedTuple):
    weights: frozenset[str]  # those among its operands
    unquantised: str | None  # the dtype of an operand whose values have passed no narrow format
    compiled: bool
    upstream: frozenset[int]  # every GEMM before it
    presumed: bool = False  # it is a kernel that reads two matrices, and may do anything with them


class _Flow(NamedTuple):
    """Where a tensor's values come from."""

    wide: bool = False  # by a path with no narrow format on it, and no reduction into a scale
    weights: frozenset[str] = frozenset()  # by a path with no GEMM on it
    products: frozenset[int] = frozenset()  # the same for GEMMs
    upstream: frozenset[int] = frozenset()  # every GEMM before it


class GemmTrace(Watcher):
    def __init__(
        self,
        device: torch.device,
        params: Iterable[Tensor],
        weights: Mapping[str, Tensor],
        is_compiled: Callable[[], bool],
    ) -> None:
        super().__init__(device)
        self.gemms: list[Gemm] = []
        self.memory = MemoryLog(is_compiled)
        self.saw_everything = True  # no values but scalars and indices come from outside torch
        self._is_compiled = is_compiled
        self._flows: dict[object, _Flow] = {}
        self._unseen: set[object] = set()  # storages that a hidden launch was the last to write
        self._awaited: set[object] = set()  # those that a collective may still be filling
        for param in params:
            self.memory.wrote(param)
            self._flows[param.untyped_storage()] = _Flow(True)
        for name, weight in weights.items():
            self._flows[weight.untyped_storage()] = _Flow(True, frozenset({name}))

    def of_layer(self, weight: str, loss: Tensor, gradient: Tensor | None) -> dict[str, list[Gemm]]:
        self._look_at(pytree.tensors_in([loss, gradient]))
        forward = self._flow(loss).upstream
        reading = [index for index, gemm in enumerate(self.gemms) if weight in gemm.weights]
        found = {FORWARD: [index for index in reading if index in forward]}
        later = [index for index in reading if index not in forward]
        # A gradient follows from the loss, and so from the layer's own product.
        again = [i for i in later if not self.gemms[i].upstream.issuperset(found[FORWARD])]
        found[INPUT_GRADIENT] = [index for index in later if index not in again]
        found |= {RECOMPUTED: again} if again else {}
        if gradient is not None:
            found[WEIGHT_GRADIENT] = sorted(self._flow(gradient).products - forward)
        return {role: [self.gemms[index] for index in found[role]] for role in found}

    def built_in(self, operator: dispatch.Operator, args: Any, kwargs: Any) -> Any:
        name = operator.overloadpacket.__name__
        shape_only = operator.is_view or name.startswith(_SHAPE_ONLY)
        given = [] if shape_only else pytree.tensors_in((args, kwargs))
        self._look_at(given)
        result = operator(*args, **kwargs)
        outputs, operands = pytree.tensors_in(result), None
        if operator.is_view:
            for tensor in outputs:
                self.memory.viewed(tensor)
            return result
        if name.startswith(_UNINITIALISED):
            # Stale results of an earlier call would hide a write of the same values.
            for tensor in outputs:
                bytes_of(tensor.untyped_storage()).zero_()
        if is_scaled_gemm(name) or name in PLAIN_GEMMS:
            operands = given[1:3] if "add" in name else given[:2]
        mutated = _mutated(operator, args, kwargs) if not outputs else []
        self._follow(given, outputs or mutated, operands, reduces=name in _REDUCTIONS)
        return result

    def custom(
        self, operator: dispatch.Operator, args: Any, kwargs: Any, run: Callable[[], Any]
    ) -> Any:
        """Whatever it writes unseen is taken for the work of one kernel."""
        given = pytree.tensors_in((args, kwargs))
        if objects.is_collective(operator):
            return self._follow_collective(given, collectives.sent(operator, args, kwargs), run)
        self._look_at(given)
        native = objects.has_native_body(operator, self.device)
        result = operator(*args, **kwargs) if native else run()
        written = pytree.tensors_in(result) + _mutated(operator, args, kwargs)
        self._look_at(written)
        unseen = [tensor for tensor in written if tensor.untyped_storage() in self._unseen]
        self._follow_kernel(given, unseen)
        return result

    def launched(self, launch: Any, compiled: object) -> None:
        given = [tensor for _, tensor in launch.tensors]
        with dispatch.unwatched():
            self._follow_kernel(given, self._look_at(given))

    def _follow_collective(
        self, given: list[Tensor], sent: list[Tensor], run: Callable[[], Any]
    ) -> Any:
        """What arrives is taken to come from where this rank's own part does."""
        self._look_at([tensor for tensor in sent if tensor.untyped_storage() not in self._awaited])
        result = run()
        filled = [tensor for tensor in given if all(tensor is not each for each in sent)]
        received = filled + pytree.tensors_in(result)
        self._follow(sent, received, None)
        self._awaited.update(tensor.untyped_storage() for tensor in received)
        return result

    def _look_at(self, tensors: list[Tensor]) -> list[Tensor]:
        """Gives those that something unseen has written, from any values that came before."""
        changed = {t.untyped_storage() for t in tensors if self.memory.has_changed(t)}
        changed -= self._awaited
        self._awaited -= {tensor.untyped_storage() for tensor in tensors}
        unseen = [tensor for tensor in tensors if tensor.untyped_storage() in changed]
        for tensor in unseen:
            matrix = tensor.numel() > 1
            wide = _has_wide_dtype(tensor) and matrix
            flow = _Flow(wide, upstream=frozenset(range(len(self.gemms))))
            self.saw_everything &= not (wide or (matrix and tensor.itemsize == 1))
            self._flows[tensor.untyped_storage()] = flow
        self._unseen |= changed
        return unseen

    def _follow_kernel(self, given: list[Tensor], written: list[Tensor]) -> None:
        storages = {tensor.untyped_storage() for tensor in written}
        read = {t.untyped_storage(): t for t in given if t.untyped_storage() not in storages}
        if not read or not written:
            return
        small = max(map(Tensor.numel, read.values())) / _SMALLEST_BLOCK
        matrices = [t for t in read.values() if t.numel() > small and t.dim()]
        if len(matrices) < 2:
            for tensor in written:
                self._follow([*read.values()], [tensor], None, reduces=tensor.numel() <= small)
            return
        # Beside two narrow matrices, one of a result's size is for the epilogue, as a residual is.
        sizes = {tensor.numel() for tensor in written}
        if sum(not self._flow(tensor).wide for tensor in matrices) >= 2:
            matrices = [t for t in matrices if t.numel() not in sizes or self._flow(t).weights]
        self._follow([*given, *written], written, matrices)
        self.gemms[-1] = self.gemms[-1]._replace(presumed=True)

    def _follow(
        self,
        given: list[Tensor],
        outputs: list[Tensor],
        operands: list[Tensor] | None,
        reduces: bool = False,
    ) -> None:
        """`operands` are a GEMM's."""
        flows = list(map(self._flow, given))
        flow = _Flow(
            any(flow.wide for flow in flows) and not reduces,
            frozenset(weight for flow in flows for weight in flow.weights),
            frozenset(gemm for flow in flows for gemm in flow.products),
            frozenset(gemm for flow in flows for gemm in flow.upstream),
        )
        if operands is not None:
            wide = next((str(t.dtype) for t in operands if self._flow(t).wide), None)
            this = frozenset({len(self.gemms)})
            self.gemms.append(Gemm(flow.weights, wide, self._is_compiled(), flow.upstream))
            flow = _Flow(True, frozenset(), this, flow.upstream | this)
        for tensor in outputs:
            self.memory.wrote(tensor)
            self._unseen.discard(tensor.untyped_storage())
            wide_result = flow.wide and _has_wide_dtype(tensor)
            self._flows[tensor.untyped_storage()] = flow._replace(wide=wide_result)

    def _flow(self, tensor: Tensor) -> _Flow:
        return self._flows.get(tensor.untyped_storage(), _Flow())


def _has_wide_dtype(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize > 1


def _mutated(operator: dispatch.Operator, args: Any, kwargs: Any) -> list[Tensor]:
    declared = dispatch.declared_arguments(operator, args, kwargs)
    return pytree.tensors_in([value for _, value, mutated in declared if mutated])
