"""Whether each stretch of a long sum counts: reversing its terms in one operand must show.

This needs no oracle. So it also serves a chain, whose dense call the oracle cannot follow, and a
short accumulator, whose own error in a long sum can be as large as a missing stretch.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from quantcheck.harness.execution.instance import Results
from quantcheck.harness.execution.module.contents import walk
from quantcheck.harness.execution.module.saved_state import Saved
from quantcheck.harness.judge.verdicts import Verdicts
from quantcheck.harness.ops.dimensions import TOKENS, Dimension
from quantcheck.harness.oracle.verdict import Verdict
from quantcheck.harness.runner.bench.tensors import Tensors, plain

_MOST_STRETCHES = {"cuda": 64, "cpu": 16}  # each costs a call
_AS_NOISY = 1.05
_DEPENDS = 0.1  # by this share a result must move with a whole operand, which no rounding does


def ignored_stretches(tensors: Tensors, call: Callable[[], Results], subject: object) -> Verdicts:
    """Each call starts from the state that `subject` holds now, and from one random seed."""
    if not (operands := list(_operands(tensors))):
        return {}
    given = set(map(id, tensors.params.values()))
    held = walk({"": subject}) if tensors.staged.inputs.setting.recipe.stateful else ()
    before = Saved(item for item in held if id(item.value) not in given)

    def matrices() -> dict[str, Tensor]:
        before.restore()
        torch.manual_seed(0)
        found = ((name, r.detach()) for name, r in call().items() if isinstance(r, Tensor))
        return {name: r.to(torch.float32, copy=True) for name, r in found if r.dim() > 1}

    def with_reversed(part: Tensor, axis: int) -> dict[str, Tensor]:
        part.copy_(part.flip(axis))
        try:
            return matrices()
        finally:
            part.copy_(part.flip(axis))

    usual, wrong = matrices(), dict[str, Verdict]()
    # A subject may draw from a generator of its own, or sum in another order each time.
    noise = {name: _AS_NOISY * (r - usual[name]).norm() for name, r in matrices().items()}

    def distance(moved: dict[str, Tensor], name: str) -> float:
        return float((moved[name] - usual[name]).norm())

    for operand, tensor, axis, dimension in operands:
        moved = with_reversed(tensor, axis)
        depend = [
            n for n, r in usual.items() if distance(moved, n) > _DEPENDS * r.norm() + 2 * noise[n]
        ]
        count = min(_MOST_STRETCHES[tensor.device.type], dimension.size // dimension.block)
        for index, part in enumerate(tensor.tensor_split(count, axis) if depend else ()):
            moved = with_reversed(part, axis)
            for name in (name for name in depend if distance(moved, name) <= noise[name]):
                problem = (
                    f"expected each stretch of the {dimension.name} to count, saw the same result "
                    f"with stretch {index + 1} of {count} reversed in {operand}"
                )
                wrong.setdefault(name, Verdict(None, None, problem))
    return wrong


def _operands(tensors: Tensors) -> Iterator[tuple[str, Tensor, int, Dimension]]:
    """The weights along their long axes, and the output's gradient along its tokens."""
    staged = tensors.staged
    signature, stretched = staged.inputs.signature, staged.inputs.setting.stretched
    given = dict(zip(signature.args, staged.tensors, strict=True))
    weights: dict[str, Tensor] = {name: tensors.params[name] for name in signature.weights}
    weights |= {name: tensor for name, tensor in given.items() if name.endswith(".data")}
    features = [each.key for each in staged.inputs.op.dims if each.key != TOKENS.key]
    # An expert's gradient sums only its own tokens.
    is_routed = any(arg.counts for arg in signature.args.values())
    gradients = {} if is_routed else {f"grad_{name}": grad for name, grad in staged.grads.items()}
    for operands, keys in ((weights, features), (gradients, [TOKENS.key])):
        for name, tensor in operands.items():
            for key in keys:
                axis, dimension = signature.find(name).axis(key), stretched(key)
                if axis is not None and dimension is not None:
                    yield name, plain(tensor.detach()), axis, dimension
