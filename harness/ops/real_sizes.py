"""From the problem that the oracle judges to the call at a real size, and back."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantcheck.harness.ops.dimensions import FILLERS, Dimension, RealSize
from quantcheck.harness.ops.signature import Arg, Signature
from quantcheck.harness.oracle.llama import Probed
from quantcheck.harness.oracle.verdict import Encoded

Named = Mapping[str, Tensor]


class _Along(NamedTuple):
    """A tensor as [parts, positions, ...], with the entries that it has for each block."""

    rows: Tensor
    each: int
    restore: Callable[[Tensor], Tensor]

    def blocks(self, start: int, stop: int) -> Tensor:
        return self.rows[:, start * self.each : stop * self.each]

    def gathered(self, blocks: Tensor) -> Tensor:
        """These blocks in turn, of which only the last may be short."""
        index = (blocks[:, None] * self.each + torch.arange(self.each)).flatten()
        index = index[index < self.rows.shape[1]]
        return self.restore(self.rows.index_select(1, index.to(self.rows.device)))


def _along(
    tensor: Tensor, arg: Arg, dimension: Dimension, length: int, *, coarse: bool
) -> _Along | None:
    """A `coarse` tensor may have one entry for several positions, as scales and packed codes do."""
    axis, block = arg.axis(dimension.key), dimension.block
    if axis is None or not -tensor.dim() <= axis < tensor.dim():
        return None
    entries, parts = tensor.shape[axis], arg.parts(axis)
    grains = [grain for grain in range(1, block + 1 if coarse else 2) if not block % grain]
    grain = next((grain for grain in grains if -(-length // grain) * parts == entries), None)
    if grain is None:
        return None
    transposed = tensor.dim() > 1 and not tensor.is_contiguous()

    def restore(rows: Tensor) -> Tensor:
        result = rows.flatten(0, 1).movedim(0, axis)
        result = result.mT.contiguous().mT if transposed else result.contiguous()
        return result.view(tensor.dtype)

    plain = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return _Along(
        plain.detach().movedim(axis, 0).unflatten(0, (parts, -1)), block // grain, restore
    )


def _judged(dimension: Dimension, arg: Arg, tensor: Tensor) -> _Along | None:
    """None for a tensor that does not follow the dimension, such as one scale for all of it."""
    return _along(tensor, arg, dimension, dimension.judged, coarse=True)


def with_fillers(real: RealSize, signature: Signature, drawn: Named) -> dict[str, Tensor]:
    tensors = dict(drawn)
    for dimension, name in itertools.product(_in_blocks(real), drawn):
        arg, tensor = signature.find(name), tensors[name]
        fill = torch.clone if real.dense else arg.fillers.get(dimension.key, torch.clone)
        if along := _judged(dimension, arg, tensor.clone()):
            for first in FILLERS:
                filler = along.blocks(first, first + 1)
                made = fill(filler.view(tensor.dtype))
                along.blocks(first + 1, first + 2).copy_(filler.copy_(made.view(filler.dtype)))
            tensors[name] = along.restore(along.rows)
    return tensors


def stretched(real: RealSize, signature: Signature, judged: Named) -> dict[str, Tensor]:
    tensors = dict(judged)
    pairs = list(itertools.product(_in_blocks(real), judged))
    # Later axes first, while a tensor is small: gathering whole rows is far quicker.
    pairs.sort(key=lambda pair: signature.find(pair[1]).axis(pair[0].key) == 0)
    for dimension, name in pairs:
        arg, tensor = signature.find(name), tensors[name]
        if arg.positions == dimension.key:
            parts = arg.per_position
            tensors[name] = dimension.in_call(tensor // parts) * parts + tensor % parts
        elif arg.counts == dimension.key:
            ends = dimension.in_call(tensor.cumsum(0))
            tensors[name] = ends.diff(prepend=ends.new_zeros(1))
        elif along := _judged(dimension, arg, tensor):
            tensors[name] = along.gathered(torch.repeat_interleave(dimension.copies))
    return tensors


def _in_blocks(real: RealSize) -> list[Dimension]:
    return [each for each in real.dimensions if each.block]


def sampled(
    real: RealSize, signature: Signature, results: Mapping[str, Any]
) -> tuple[dict[str, Any], str]:
    """The live blocks and, of each run of fillers, the first and the one least like it.

    With them come the words that say where those lie, which follow any position in a message.
    """
    records = {name: r for name, r in results.items() if isinstance(r, Encoded | Probed)}
    flat = {name: result for name, result in results.items() if name not in records}
    for name, record in records.items():
        if isinstance(record, Encoded):
            record = _in_grid(real, signature.find(name), record)
        flat |= {f"{name}.{field}": tensor for field, tensor in record._asdict().items()}
    places = ""
    for dimension in _in_blocks(real):
        along = {}
        for name, tensor in flat.items():
            arg = signature.find(name)
            if arg.axis(dimension.key) is not None and isinstance(tensor, Tensor):
                coarse = name not in results
                if found := _along(tensor, arg, dimension, dimension.size, coarse=coarse):
                    along[name] = found
                elif not coarse or not name.endswith((".scales", "_scale", "_points")):
                    shape = tuple(tensor.shape)
                    raise ValueError(f"{name} of shape {shape} lacks {real.label}")
        blocks = dimension.starts
        for first in FILLERS:
            run = blocks[first], blocks[first + 2]
            apart = sum(_distances(each, *run) for each in along.values())
            if isinstance(apart, Tensor) and apart.any():
                blocks[first + 1] = run[0] + int(apart.argmax())
        flat |= {name: each.gathered(torch.tensor(blocks)) for name, each in along.items()}
        if dimension.size > dimension.judged:
            starts = ", ".join(str(block * dimension.block) for block in blocks)
            places += f" (counting only the {dimension.block} {dimension.name} at each of {starts})"
    judged = {
        name: type(result)(*(flat[f"{name}.{field}"] for field in result._fields))
        if name in records
        else flat[name]
        for name, result in results.items()
    }
    return judged, places


def _distances(along: _Along, start: int, stop: int) -> Tensor:
    """Of each block from the first, as a share of the first one's largest value."""
    copies = along.blocks(start, stop).unflatten(1, (stop - start, -1)).transpose(0, 1)
    if torch.equal(copies, copies[:1].expand_as(copies)):
        return torch.zeros(stop - start)
    first = copies[0].float()
    errors = (copies - first).abs_().nan_to_num_(torch.inf)
    shares: Tensor = errors.amax(dim=tuple(range(1, copies.dim()))) / first.abs().max()
    return shares.nan_to_num(0.0).cpu()


def _in_grid(real: RealSize, result: Arg, record: Encoded) -> Encoded:
    """Scales may come flattened, and so may the leading axes of the codes."""
    if result.cast is None:
        return record
    (*leading, width), (across, along) = result.shape(real.sizes(call=True)), result.cast.block
    rows = leading if across == 1 else [-(-math.prod(leading) // across) if across else 1]
    grid = *rows, -(-width // along) if along else 1
    # A column-wise copy is packed along its first axis, and has no others to flatten.
    data = (*leading, width // result.cast.format.packed) if leading[1:] else ()
    shapes = {"data": data, "scales": grid}
    return type(record)(
        *(
            tensor.reshape(shape) if _holds(tensor, shape := shapes.get(field, grid)) else tensor
            for field, tensor in record._asdict().items()
        )
    )


def _holds(tensor: object, shape: Sequence[int]) -> bool:
    return isinstance(tensor, Tensor) and bool(shape) and tensor.numel() == math.prod(shape)
