"""Small models to audit, and ways to quantise them."""

import copy
import dataclasses
import functools

import torch
from torch import nn
from torchao import float8
from torchao import quantization as ao

import quantcheck

LAYERS = ["0", "2", "4"]
PLANTED = "2"


def mlp(dtype=torch.bfloat16, width=128):
    torch.manual_seed(0)
    sizes = [(width, 2 * width), (2 * width, width), (width, width)]
    first, second, third = (nn.Linear(*each) for each in sizes)
    for layer in (first, second, third):
        nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
        layer.weight.data *= 2 ** (torch.rand(layer.out_features, 1) - 0.5)
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), third).to(dtype).eval()


def call(dtype=torch.bfloat16, width=128, tokens=32):
    return (torch.randn(2, tokens, width, generator=torch.Generator().manual_seed(1)).to(dtype),)


def served(config=ao.Float8WeightOnlyConfig, original=None, leaving=()):
    model = copy.deepcopy(original or mlp())
    taken = lambda module, name: isinstance(module, nn.Linear) and name not in leaving  # noqa: E731
    ao.quantize_(model, config(set_inductor_config=False), filter_fn=taken)
    return model


def trained(recipe="tensorwise", original=None):
    config = dataclasses.replace(float8.Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    model = copy.deepcopy(original or mlp()).train()
    return float8.convert_to_float8_training(model, config=config)


def int8(values, dim=-1, added=0.0, top=127):
    """Quantised and decoded, in its own dtype."""
    scale = values.abs().amax(dim, keepdim=True) / top + added
    return (values / scale).nan_to_num().round().clamp(-top, top) * scale


def computing(forward, model):
    """Its linear layers get that method."""
    kind = type("Custom", (nn.Linear,), {"forward": forward})
    for layer in model[::2]:
        layer.__class__ = kind
    return model


class Static(nn.Module):
    """Holds codes and scales under names of its own, and says nothing of its sizes."""

    def __init__(self, linear, amax):
        super().__init__()
        scale = linear.weight.detach().abs().max().float() / 448
        self.register_buffer(
            "codes", (linear.weight.detach().float() / scale).to(torch.float8_e4m3fn)
        )
        self.register_buffer("scales", torch.stack([torch.tensor(amax / 448), scale]))
        self.bias = linear.bias

    def forward(self, x):
        codes = (x.float() / self.scales[0]).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() @ self.codes.float().t() * self.scales.prod() + self.bias).to(x.dtype)


@torch.no_grad()
def static():
    model, x = mlp(), call()[0]
    for index, layer in enumerate(list(model)):
        if isinstance(layer, nn.Linear):
            model[index] = Static(layer, float(x.abs().max()))
        x = layer(x)
    return model


def failed(report):
    """The cause, by layer and GEMM."""
    rows = report.layers[report.layers.outcome == "failed"]
    return {(row.layer, row.gemm): row.cause for row in rows.itertuples()}


def recipes(report, gemm="forward"):
    rows = report.layers[report.layers.gemm == gemm]
    return dict(zip(rows.layer, rows.recipe, strict=True))


@functools.cache
def report_with_a_gain():
    model = served()
    model[2].register_forward_hook(lambda module, args, y: y * 1.02)
    return quantcheck.audit(model, call(), original=mlp())
