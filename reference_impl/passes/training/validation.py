"""Strict validation: each GEMM that a converted module owes is there, and really quantised."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import fx

from quantcheck.reference_impl.passes import compat
from quantcheck.reference_impl.passes.graphs import ancestors, reachable, tensors_of
from quantcheck.reference_impl.passes.training.provenance import (
    Converted,
    Gemm,
    Quantization,
    provenance,
)
from quantcheck.reference_impl.passes.training.sharding import gathers_of
from quantcheck.reference_impl.passes.training.tracing import Joint

_SCALED = frozenset({"_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"})
# By name: where the first of the two operands stands.
_GEMMS = {**dict.fromkeys([*_SCALED, "mm", "bmm", "_grouped_mm"], 0), "addmm": 1, "baddbmm": 1}
_REDUCTIONS = frozenset({"max", "amax", "aminmax", "linalg_vector_norm"})
_SHAPE_ONLY = ("sym_", "new_", "empty_like", "zeros_like", "ones_like", "full_like")
_FP8_COMPUTE = "fp8_compute"


class IncompleteChainError(ValueError):
    """A converted module lacks part of a scale, cast and GEMM chain."""


class _Data(NamedTuple):
    """Tells the codes of a format of so many bits from its scales."""

    bits: int

    def is_in(self, node: fx.Node) -> bool:
        return any(self._has(tensor.dtype) for tensor in tensors_of(node))

    def is_all_of(self, node: fx.Node) -> bool:
        return self.is_in(node) and all(self._has(tensor.dtype) for tensor in tensors_of(node))

    def is_measured_by(self, node: fx.Node) -> bool:
        """A reduction, or a fused kernel that returns both data and scales."""
        fused = self.is_in(node) and not self.is_all_of(node)
        return compat.name_of(node) in _REDUCTIONS or fused

    def ends_its_path(self, node: fx.Node) -> bool:
        shape_only = compat.name_of(node).startswith(_SHAPE_ONLY)
        return self.is_in(node) or self.is_measured_by(node) or shape_only

    def _has(self, dtype: torch.dtype) -> bool:
        if self.bits == 4:
            return dtype in (torch.uint8, torch.float4_e2m1fn_x2)
        return dtype.is_floating_point and dtype.itemsize == 1 and dtype != torch.float8_e8m0fnu


def is_fp8_compute(node: fx.Node) -> bool:
    """As `validate` found. Once a graph is cut, an emulated GEMM no longer shows it."""
    return _FP8_COMPUTE in node.meta


def validate(joint: Joint) -> None:
    """Raises with every fault, and marks the GEMMs that it has found sound."""
    if not joint.converted:
        raise IncompleteChainError("the model has no converted module")
    own: dict[tuple[str, int], set[fx.Node]] = defaultdict(set)
    for node in joint.graph.graph.nodes:
        if stamp := provenance(node):
            own[stamp.module, stamp.call].add(node)
    faults = []
    for module in joint.converted:
        weights = {joint.state_nodes[name] for name in module.weights}
        weights |= {whole for share in weights for whole in gathers_of(share)}
        found = list(_bypasses(module, weights))
        for call, owed in enumerate(module.calls):
            found += _faults(module.quantization, owed, own[module.name, call], weights)
        faults += [f"{module.name} ({module.quantization.kind}): {fault}" for fault in found]
    if faults:
        raise IncompleteChainError("\n".join(dict.fromkeys(faults)))


def _bypasses(module: Converted, weights: set[fx.Node]) -> Iterator[str]:
    def unchanged(node: fx.Node) -> list[fx.Node]:
        passes_it_on = node in weights or compat.is_view(node) or compat.name_of(node) == "_to_copy"
        return [user for user in node.users if passes_it_on and not provenance(user)]

    readers = reachable(weights, unchanged) - weights
    if any(map(_is_gemm, readers)) or (readers and not module.calls):
        yield "its weight is used without a call of the module, and so without its FP8 GEMMs"


def _faults(
    quantization: Quantization, owed: list[Gemm], own: set[fx.Node], weights: set[fx.Node]
) -> Iterator[str]:
    def carries_values(node: fx.Node) -> bool:
        return node in own and not compat.name_of(node).startswith(_SHAPE_ONLY)

    found: dict[Gemm, list[fx.Node]] = defaultdict(list)
    for node in filter(_is_gemm, own):
        stamp, reads_weight = provenance(node), weights & ancestors([node], carries_values)
        backward = Gemm.INPUT_GRADIENT if reads_weight else Gemm.WEIGHT_GRADIENT
        found[backward if stamp and stamp.backward else Gemm.FORWARD].append(node)
    for gemm in owed:
        if not found[gemm]:
            yield f"its {gemm} GEMM is missing"
        for node in found[gemm] if gemm in quantization.gemms else ():
            if fault := _fault(node, own, quantization):
                yield f"its {gemm} GEMM {fault}"
            else:
                node.meta[_FP8_COMPUTE] = gemm


def _fault(gemm: fx.Node, own: set[fx.Node], quantization: Quantization) -> str | None:
    first, data = _GEMMS[compat.name_of(gemm)], _Data(quantization.bits)
    for which, operand in zip(("first", "second"), gemm.args[first:], strict=False):
        assert isinstance(operand, fx.Node)
        # Values reach an operand only through a cast, or through a reduction into its scale.
        sources = ancestors([operand], lambda n: n in own and not data.ends_its_path(n))
        casts = [node for node in sources if node in own and data.is_in(node)]
        if not casts or any(node not in own and _is_wide(node) for node in sources):
            dtype = str(tensors_of(operand)[0].dtype).removeprefix("torch.")
            return f"falls back to {dtype}: its {which} operand is never cast to FP{data.bits}"
        scales = list(filter(data.is_measured_by, own & ancestors(casts, own.__contains__)))
        if not scales:
            return f"casts its {which} operand with no scale"
        if not _scales_reach(gemm, scales, own, data):
            return f"never undoes the scale of its {which} operand"
    if (compat.name_of(gemm) in _SCALED) == (emulated := quantization.emulated):
        ran, meant = ("natively", "emulated") if emulated else ("by emulation", "native")
        return f"runs {ran}, though the module is {meant}"
    return None


def _scales_reach(gemm: fx.Node, scales: list[fx.Node], own: set[fx.Node], data: _Data) -> bool:
    """Beside the data: into the GEMM, or into what is then done with its product."""

    def beside_the_data(node: fx.Node) -> list[fx.Node]:
        return [user for user in node.users if user in own and not data.is_all_of(user)]

    product = reachable([gemm], lambda node: own & node.users.keys())
    return not product.isdisjoint(reachable(scales, beside_the_data))


def _is_gemm(node: fx.Node) -> bool:
    return compat.name_of(node) in _GEMMS


def _is_wide(node: fx.Node) -> bool:
    """Floating-point data of 16 bits or more. A constant is no data."""
    wide = (t.is_floating_point() and t.itemsize > 1 for t in tensors_of(node))
    return node.op != "get_attr" and any(wide)
