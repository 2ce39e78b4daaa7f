"""Letting a norm or an activation quantise its result, where a quantiser is all that reads it."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import fx

from quantcheck.reference_impl.kernels import rows
from quantcheck.reference_impl.passes import compat
from quantcheck.reference_impl.passes.graphs import tensors_of
from quantcheck.reference_impl.passes.inference.base import InductorPass

_QUANTIZER = compat.operator_of(rows.quantize_rows_op)


class _QuantFusionPass(InductorPass):
    producer: ClassVar[Any]
    fused: ClassVar[Any]
    _misses: Sequence[str] = ()

    @property
    def misses(self) -> Sequence[str]:
        """Why a producer in the last graph was not fused."""
        return self._misses

    def apply(self, graph: fx.Graph) -> int:
        count, misses = 0, []
        for node in graph.find_nodes(op="call_function", target=self.producer):
            readers = [user for item in node.users if item.args[1] == 0 for user in item.users]
            if obstacle := _obstacle(node, readers):
                misses.append(f"{node.name}: {obstacle}")
            else:
                self._fuse(node, readers[0])
                count += 1
        self._misses = tuple(misses)
        return count

    def _fuse(self, producer: fx.Node, quantizer: fx.Node) -> None:
        """In the producer's place, since its other result may be read before the quantiser's."""
        graph, quantized = producer.graph, len(tensors_of(quantizer))
        with graph.inserting_before(producer):
            fused = compat.call_with_values(graph, self.fused, *producer.args, *quantizer.args[1:])
            for node, shift in ((quantizer, 0), (producer, quantized - 1)):
                for item in list(node.users):
                    index = item.args[1] + shift  # type: ignore[operator]
                    item.replace_all_uses_with(
                        compat.call_with_values(graph, operator.getitem, fused, index)
                    )
                    graph.erase_node(item)
        graph.erase_node(quantizer)
        graph.erase_node(producer)


class NormQuantFusionPass(_QuantFusionPass):
    producer, fused = map(compat.operator_of, (rows.norm_op, rows.norm_quant_op))


class ActivationQuantFusionPass(_QuantFusionPass):
    producer, fused = map(compat.operator_of, (rows.activation_op, rows.activation_quant_op))


def _obstacle(producer: fx.Node, readers: Sequence[fx.Node]) -> str | None:
    if not any(reader.target is _QUANTIZER for reader in readers):
        return "no quantiser reads its result directly"
    if len(readers) > 1:
        return "its unquantised result has another user"
    scale = readers[0].args[2]
    if isinstance(scale, fx.Node) and scale > producer:
        return "the quantiser's scale is computed after it"
    return None
