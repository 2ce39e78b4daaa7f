"""Following a call's values, to tell which layer each GEMM serves and whether it is quantised.

It reads only what runs, so it shares nothing with a subject's own record of provenance.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness import compat
from harness.execution.watching import PLAIN_GEMMS, Watcher, is_scaled_gemm

FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT = "forward", "input gradient", "weight gradient"
_REDUCTIONS = frozenset({"max", "amax", "aminmax", "linalg_vector_norm"})
_SHAPE_ONLY = ("new_", "empty_like", "zeros_like", "ones_like", "full_like")


class Gemm(NamedTuple):
    weights: frozenset[str]  # those among its operands
    unquantised: str | None  # the dtype of an operand whose values have passed no narrow format
    compiled: bool


class _Flow(NamedTuple):
    """Where a tensor's values come from."""

    wide: bool = False  # by a path with no narrow format on it, and no reduction into a scale
    weights: frozenset[str] = frozenset()  # by a path with no GEMM on it
    products: frozenset[int] = frozenset()  # the same for GEMMs
    upstream: frozenset[int] = frozenset()  # every GEMM before it


class GemmCensus(Watcher):
    def __init__(
        self, device: torch.device, params: Mapping[str, Tensor], is_compiled: Callable[[], bool]
    ) -> None:
        super().__init__(device)
        self.gemms: list[Gemm] = []
        self._is_compiled = is_compiled
        self._flows: dict[object, _Flow] = {}
        for name, param in params.items():
            self._flows[param.untyped_storage()] = _Flow(True, frozenset({name}))

    def of_layer(self, weight: str, loss: Tensor, gradient: Tensor | None) -> dict[str, list[Gemm]]:
        forward = self._flow(loss).upstream
        reading = [index for index, gemm in enumerate(self.gemms) if weight in gemm.weights]
        found = {
            FORWARD: [index for index in reading if index in forward],
            INPUT_GRADIENT: [index for index in reading if index not in forward],
        }
        if gradient is not None:
            found[WEIGHT_GRADIENT] = sorted(self._flow(gradient).products - forward)
        return {role: [self.gemms[index] for index in found[role]] for role in found}

    def built_in(self, operator: compat.Operator, args: Any, kwargs: Any) -> Any:
        result, name = operator(*args, **kwargs), operator.overloadpacket.__name__
        if operator.is_view:
            return result
        given = compat.tensors_in((args, kwargs))
        flows = [] if name.startswith(_SHAPE_ONLY) else list(map(self._flow, given))
        flow = _Flow(
            any(flow.wide for flow in flows) and name not in _REDUCTIONS,
            frozenset(weight for flow in flows for weight in flow.weights),
            frozenset(gemm for flow in flows for gemm in flow.products),
            frozenset(gemm for flow in flows for gemm in flow.upstream),
        )
        if is_scaled_gemm(name) or name in PLAIN_GEMMS:
            operands = given[1:3] if "add" in name else given[:2]
            wide = next((str(t.dtype) for t in operands if self._flow(t).wide), None)
            this = frozenset({len(self.gemms)})
            self.gemms.append(Gemm(flow.weights, wide, self._is_compiled()))
            flow = _Flow(True, frozenset(), this, flow.upstream | this)
        for tensor in compat.tensors_in(result):
            narrow = tensor.is_floating_point() and tensor.itemsize == 1
            self._flows[tensor.untyped_storage()] = flow._replace(
                wide=flow.wide and tensor.is_floating_point() and not narrow
            )
        return result

    def _flow(self, tensor: Tensor) -> _Flow:
        unseen = _Flow(
            wide=tensor.is_floating_point() and tensor.itemsize > 1 and tensor.numel() > 1
        )
        return self._flows.get(tensor.untyped_storage(), unseen)
