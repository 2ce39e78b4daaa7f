"""Part of `structure`: a checkpointed block drops its activations, and makes the same again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from quantcheck.harness.execution.config import CellConfig
from quantcheck.harness.execution.instance import same_bits
from quantcheck.harness.execution.instances import Instances
from quantcheck.harness.execution.recomputation import forward_values, held_activations


def problems(
    config: CellConfig, instances: Instances, blocks: Sequence[Sequence[str]]
) -> Iterator[str]:
    """`blocks` has the layers of each checkpoint, in the order in which they run."""
    # Inductor's buffers cannot be seen, and it may fuse the two runs in different ways. So this is
    # of the graph that it is given, and `numerics` judges what it recomputes.
    instance = instances.traced if config.mode.compiled else instances.eager()
    for family in config.inputs.families:
        seen = forward_values(instance, replace(config.inputs, family=family))
        # Each weight gradient needs its layer's input. The last output is needed by nothing.
        if once := [n for layers in blocks for n in layers if len(seen.get((n, "input"), ())) < 2]:
            yield f"expected the backward pass to recompute the input of {', '.join(once)}"
            return
        for (layer, field), (first, *again) in seen.items():
            if other := [each for each in again if not same_bits(first, each)]:
                yield (
                    f"[{family.name}] expected the recomputed {field} of {layer} to be the forward "
                    f"pass's, but {int((first != other[0]).sum())} of {first.numel()} values differ"
                )
                break  # all that follows differs too
    for layers, held in zip(blocks, held_activations(instance, config.inputs, blocks), strict=True):
        ends = 2 * seen[layers[0], "input"][0].nbytes
        if held > ends:
            yield (
                f"expected the checkpoint from {layers[0]} to {layers[-1]} to hold no more than "
                f"its input and its output take, {ends} bytes, saw {held} more"
            )
