"""Small models for the tests of the training passes, and layers that silently leave FP8."""

import dataclasses

import torch
from torchao.float8 import Float8LinearConfig, ScalingType
from torchao.float8.float8_linear import Float8Linear

from quantcheck import reference
from quantcheck.reference_impl.passes.training.provenance import Quantization
from suites.unit.helpers import DEVICE

LAYERS = ("attention.qkv", "attention.out", "mlp.gate_up", "mlp.down")
CASTS = {
    "forward": ("input", "weight"),
    "input gradient": ("grad_output", "weight_for_grad_input"),
    "weight gradient": ("grad_output_for_grad_weight", "input_for_grad_weight"),
}


def llama(recipe="fp8_current", name="tiny", *, layers=1, device=DEVICE, emulate=None):
    torch.manual_seed(0)
    config = dataclasses.replace(reference.LLAMAS[name], layers=layers)
    model = reference.Llama(config).to(device, torch.bfloat16)
    if recipe == "nvfp4":
        return reference.convert_to_nvfp4(model, emulate=emulate)
    return reference.convert_to_fp8(model, recipe, emulate=emulate)


def text(rows=2, seed=0, device=DEVICE):
    rng = torch.Generator().manual_seed(seed)
    return torch.randint(256, (2, rows, 32), generator=rng).to(device).unbind()


def gradients(model):
    taken = {name: param.grad for name, param in model.named_parameters()}
    model.zero_grad()
    return taken


def eagerly(model, tokens, targets):
    loss = reference.cross_entropy(model(tokens), targets)
    loss.backward()
    return loss.detach(), gradients(model)


class Recorder(list):
    """A backend that keeps each graph, and runs it as it is."""

    def __call__(self, graph, inputs=()):
        self.append(graph)
        return graph


def without_casts(config, gemm):
    names = [f"cast_config_{name}" for name in CASTS[gemm]]
    off = {
        n: dataclasses.replace(getattr(config, n), scaling_type=ScalingType.DISABLED) for n in names
    }
    return dataclasses.replace(config, **off)


def drop(layer, gemm):
    """The layer still claims three FP8 GEMMs."""
    layer.quantization = Quantization("float8_linear", layer.config.emulate)
    layer.config = without_casts(layer.config, gemm)


def float8_linear():
    return Float8Linear(32, 64, config=Float8LinearConfig(emulate=True), dtype=torch.bfloat16)
