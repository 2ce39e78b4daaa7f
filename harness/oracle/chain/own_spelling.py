"""Finding a subject's own way to write an activation out, among the operators that it ran.

Any way is legal if it is the activation in exact arithmetic, and about as accurate as the usual.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantcheck.harness.oracle.chain.activations import Activation, Own
from quantcheck.harness.oracle.chain.programs import Instruction, Listing, Program
from quantcheck.harness.oracle.rounding import round_nearest, spacing
from quantcheck.harness.spec.formats import Format

_REACH, _BINS, _PER_BIN = 8.0, 16, 256  # beyond that reach, every curve is all but straight
_GLANCE = 64  # one point in so many tells most functions apart
# Independent roundings add in quadrature, so this allows four times as many as the usual ways have.
_ERROR_RATIO = 2.0


def find(activation: Activation, dtype: Format, instructions: Sequence[Instruction]) -> Own:
    rng = torch.Generator().manual_seed(0)
    u = torch.linspace(-_REACH, _REACH, _BINS * _PER_BIN, dtype=torch.float64)
    others = _REACH * (2 * torch.rand(activation.parts, len(u), generator=rng).double() - 1)
    *halves, grad = round_nearest(torch.cat([u[None], others]), dtype)
    listing, exact = Listing(instructions), activation.evaluate(dtype, None, halves, grad)

    def error(results: Tensor, wanted: Tensor) -> Tensor:
        errors: Tensor = (round_nearest(results, dtype) - wanted).unflatten(-1, (_BINS, -1))
        return errors.square().sum(dim=-1).sqrt()

    @functools.cache
    def allowed() -> Tensor:
        """In each bin, by the usual forms and by one more rounding of the argument."""
        moved = [halves[0] + spacing(halves[0], dtype) / math.sqrt(12), *halves[1:]]
        usual = [activation.evaluate(dtype, each, halves, grad) for each in activation.spellings]
        usual.append(activation.evaluate(dtype, None, moved, grad))
        return _ERROR_RATIO * error(torch.stack(usual), exact).amax(dim=0)

    def accurate(part: int) -> Iterator[Program]:
        values = [*halves, grad] if part else halves
        for program in _equal_to(exact[part], listing, values):
            if (error(program("eager", *values), exact[part]) <= allowed()[part]).all():
                yield program

    return Own(tuple(next(accurate(part), None) for part in range(len(exact))))


def _equal_to(exact: Tensor, listing: Listing, values: Sequence[Tensor]) -> Iterator[Program]:
    """Those that round on the way. The others are legal already."""
    wanted, *few = (each[::_GLANCE] for each in (exact, *values))
    for inputs in listing.input_choices(len(values)):
        for position, result in listing.results(dict(zip(inputs, few, strict=True))):
            if torch.allclose(result.double(), wanted, rtol=1e-4, atol=1e-4):
                if (program := listing.program(inputs, position)).inner_roundings:
                    yield program
                break
