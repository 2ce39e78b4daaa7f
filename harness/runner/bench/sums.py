"""Judging a dense call, which shows a part of a GEMM's sum that was left out to save time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from quantcheck.harness.judge.verdicts import Draws, Verdicts, expected_of
from quantcheck.harness.ops.samples import Inputs
from quantcheck.harness.ops.signature import OUTPUT
from quantcheck.harness.oracle.operand import Operand, copy_name
from quantcheck.harness.oracle.prequantized import repeated_by


@dataclass(frozen=True)
class Sum:
    """A GEMM whose sum the oracle has in a shorter form."""

    results: Sequence[str]
    repeats: Mapping[str, Tensor]  # of each term, by the operand that carries them

    def judge(self, draws: Draws) -> Verdicts:
        def repeated(name: str, operand: Operand) -> Operand:
            repeats = self.repeats.get(name)
            return operand if repeats is None else repeated_by(operand, repeats)

        expected = expected_of(draws[0], repeated).tensors
        return {n: expected[n].judge([draw.results[n] for draw in draws]) for n in self.results}


def has_fillers(inputs: Inputs) -> bool:
    """Whether the oracle needs values of its own in some blocks, which a dense call lacks."""
    signature, stretched = inputs.signature, inputs.setting.stretched
    args = *signature.args.values(), *signature.params.values(), *signature.results.values()
    return any(stretched(key) for arg in args for key in arg.fillers)


def stretched_sums(inputs: Inputs) -> list[Sum]:
    setting, signature = inputs.setting, inputs.signature
    if not (summed := inputs.op.summed(setting)):
        return []
    sums = [Sum([OUTPUT], {name: setting.repeats(key) for name, key in summed.items()})]
    if inputs.trains:
        outer = {name: signature.params[name].dims.split()[0] for name in signature.weights}
        by_outer = {copy_name(n, columnwise=True): setting.repeats(key) for n, key in outer.items()}
        sums += [Sum(["grad_input"], by_outer), *_over_tokens(inputs)]
    # The zeros of any stretched dimension hide some rows of each product from the other calls.
    return sums if any(setting.stretched(each.key) for each in inputs.op.dims) else []


def _over_tokens(inputs: Inputs) -> list[Sum]:
    """Each weight's gradient sums the rows of its own run."""
    signature = inputs.signature
    repeats = inputs.setting.repeats("tokens").expand(len(inputs.sample.args[0]))
    args = zip(inputs.sample.args, signature.args.values(), strict=True)
    runs = next((tensor.tolist() for tensor, arg in args if arg.counts), [len(repeats)])
    return [
        Sum([f"grad_{name}"], {copy_name(name.replace("weight", "input"), columnwise=True): own})
        for name, own in zip(signature.weights, repeats.split(runs), strict=True)
        if len(own)
    ]
