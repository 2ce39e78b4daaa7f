"""Holding every tile of the timed call's own results to a coarse limit.

The oracle's calls have other values and other routing, so a subject may take another path in them.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.execution.instance import Results
from quantcheck.harness.judge.verdicts import Verdicts
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.verdict import Verdict, shape_problem
from quantcheck.harness.runner.bench.tensors import Tensors

_TILE = 32
# A tile of NVFP4 errs by under 0.3 of its size, and one that was never computed by about 1.
_WORST_PRODUCT = 0.5
_WORST_SUM = 2.0**-7  # nothing is quantised, so this is two roundings to bfloat16


def stray_tiles(tensors: Tensors, results: Results) -> Verdicts:
    found = {}
    for name, exact in _unquantised(tensors).items():
        # An expert's bias may be gathered row by row, and its gradient then summed in bfloat16.
        is_sum = exact.dim() == 1 and len(tensors.staged.inputs.signature.weights) == 1
        limit, got = _WORST_SUM if is_sum else _WORST_PRODUCT, results.get(name)
        if problem := shape_problem(got, exact.shape) or _stray(results[name], exact, limit):
            found[name] = Verdict(None, None, problem)
    return found


def not_finite(results: Results) -> Verdicts:
    words = "expected finite results of the timed call, saw others"
    return {
        name: Verdict(None, None, words)
        for name, result in results.items()
        if isinstance(result, Tensor) and result.itemsize > 1 and not result.isfinite().all()
    }


@torch.enable_grad()
def _unquantised(tensors: Tensors) -> dict[str, Tensor]:
    staged, weights = tensors.staged, tensors.staged.inputs.signature.weights
    given = {"input": staged.tensors[0], **tensors.params}
    leaves = {n: t.detach().float().requires_grad_(bool(staged.grads)) for n, t in given.items()}
    biases = [name for name in tensors.params if name not in weights]
    counts = staged.tensors[1].tolist() if len(staged.tensors) > 1 else len(staged.tensors[0])
    layers = zip(leaves["input"].split(counts), weights, biases, strict=True)
    output = torch.cat([F.linear(x, leaves[weight], leaves[bias]) for x, weight, bias in layers])
    if staged.grads:
        output.backward(staged.grads[OUTPUT].float())
    grads = {f"grad_{name}": leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {OUTPUT: output.detach(), **grads}


@torch.no_grad()
def _stray(got: Tensor, exact: Tensor, limit: float) -> str | None:
    size, error = (
        F.avg_pool2d(torch.atleast_2d(values).square()[None], _TILE, ceil_mode=True)[0]
        for values in (exact, got - exact)
    )
    if not len(stray := (~(error <= limit**2 * size)).nonzero()):
        return None
    return (
        f"expected every tile of the timed call near the unquantised result, saw {len(stray)} that "
        f"are not, such as the one at {(stray[0] * _TILE).tolist()[-exact.dim() :]}"
    )
