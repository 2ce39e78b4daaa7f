"""Building and stepping the reference's dense modules."""

import pytest
import torch

from quantcheck import reference
from suites.unit.helpers import DEVICE

WIDTH = 64
LINEAR, NORMED, MLP = reference.Linear, reference.LayerNormLinear, reference.LayerNormMLP
every_module = pytest.mark.parametrize("cls", [LINEAR, NORMED, MLP])


def build(cls, dtype=torch.bfloat16, **options):
    """The same module on every call, with no parameter left at a trivial value."""
    torch.manual_seed(0)
    module = cls(WIDTH, 32, **{"params_dtype": dtype, "device": DEVICE} | options)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) / 4)
    return module


def batch(tokens=64, dtype=torch.bfloat16, seed=1):
    values = torch.randn(tokens, WIDTH, generator=torch.Generator().manual_seed(seed))
    return values.to(DEVICE, dtype).requires_grad_()


def under(recipe, function):
    def call(*args, **keywords):
        with reference.autocast(recipe=recipe):
            return function(*args, **keywords)

    return call


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)


def step(call, module, x=None, **keywords):
    """The outputs and every gradient, by name. No gradient is left on the module."""
    x = batch() if x is None else x
    torch.manual_seed(2)
    result = call(x, **keywords)
    outputs = [plain(y) for y in (result if isinstance(result, tuple) else (result,))]
    if live := [y for y in outputs if y.requires_grad]:
        torch.autograd.backward(live, [torch.randn_like(y) for y in live])
    module.backward_dw()
    results = {f"output{index}": y.detach() for index, y in enumerate(outputs)}
    for name, tensor in (("input", x), *module.named_parameters()):
        results[name], tensor.grad = tensor.grad, None
    return results


def plain(tensor):
    return tensor.dequantize() if isinstance(tensor, reference.QuantizedTensor) else tensor


def gemm_weights(module):
    return [parameter for parameter in module.parameters() if parameter.dim() == 2]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
