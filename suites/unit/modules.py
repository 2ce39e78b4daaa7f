"""Correct norm modules and grouped linears in plain PyTorch. Tests plant faults in them."""

import torch
import torch.nn.functional as F

from suites.unit import linears

# Each operand of a layer, and the result that shows it first.
SHOWN_BY = {
    "x": "output",
    "weight": "output",
    "dy": "grad_input",
    "weight_t": "grad_input",
    "dy_t": "grad_{}",
    "x_t": "grad_{}",
}


def clamped_swiglu(u, v):
    # From torch 2.14, `clamp` alone passes no gradient at exactly the limit.
    c = torch.where(u <= 7, u, 7.0)
    return c * torch.sigmoid(1.702 * c) * (torch.where(v.abs() <= 7, v, v.clamp(-7, 7)) + 1)


def in_float32(function):
    return lambda *values: function(*(value.float() for value in values)).to(values[0].dtype)


def gated(function):
    return lambda h: function(*h.chunk(2, dim=-1))


def gelu(u):
    return F.gelu(u, approximate="tanh")


def quick_gelu(u):
    return u * torch.sigmoid(1.702 * u)


ACTIVATIONS = {
    "gelu": gelu,
    "geglu": gated(lambda u, v: gelu(u) * v),
    "qgelu": in_float32(quick_gelu),
    "qgeglu": gated(in_float32(lambda u, v: quick_gelu(u) * v)),
    "relu": F.relu,
    "reglu": gated(lambda u, v: F.relu(u) * v),
    "srelu": lambda u: F.relu(u) ** 2,
    "sreglu": gated(lambda u, v: F.relu(u) ** 2 * v),
    "silu": F.silu,
    "swiglu": gated(lambda u, v: F.silu(u) * v),
    "glu": gated(in_float32(lambda u, v: torch.sigmoid(u) * v)),
    "clamped_swiglu": gated(in_float32(clamped_swiglu)),
}


def torch_norm(x, gamma, beta, eps):
    if beta is None:
        return F.rms_norm(x, x.shape[-1:], gamma, eps)
    return F.layer_norm(x, x.shape[-1:], gamma, beta, eps)


def llama_norm(x, gamma, beta, eps):
    normalised = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)
    return normalised.to(x.dtype) * gamma


def unfused_norm(x, gamma, beta, eps):
    """Reads x three times, and rounds before the weight and before the bias."""
    mean, variance = x.float().mean(-1, keepdim=True), x.float().var(-1, keepdim=True, correction=0)
    return ((x.float() - mean) * torch.rsqrt(variance + eps)).to(x.dtype) * gamma + beta


def layer(linear, case, weight, bias):
    """One of the builders in `linears`, on other parameters."""
    params = {"weight": case.params[weight], "bias": case.params[bias]}
    return linear(type("Case", (), {"params": params}))


def normed(case, norm):
    options, params = case.options, case.params

    def call(x):
        gamma = params["layer_norm_weight"] + int(options["zero_centered_gamma"])
        return norm(x, gamma, params.get("layer_norm_bias"), options["eps"])

    return call


def norm_linear(linear=None, norm=torch_norm):
    def build(case):
        first, last = normed(case, norm), layer(linear or linears.fused(), case, "weight", "bias")

        def call(x):
            n = first(x)
            return (last(n), n) if case.options["return_layernorm_output"] else last(n)

        return call

    return build


def mlp(fc1=None, fc2=None, norm=torch_norm, activation=None):
    def build(case):
        first = normed(case, norm)
        up = layer(fc1 or linears.fused(), case, "fc1_weight", "fc1_bias")
        down = layer(fc2 or fc1 or linears.fused(), case, "fc2_weight", "fc2_bias")
        act = activation or ACTIVATIONS[case.options["activation"]]
        return lambda x: down(act(up(first(x))))

    return build


def grouped(linear=None, *, expert=None):
    """A loop over the experts, of which only `expert` gets `linear` if that is given."""

    def build(case):
        kinds = [
            linear if linear and expert in (None, index) else linears.fused()
            for index in range(case.options["num_gemms"])
        ]
        layers = [layer(kind, case, f"weight{i}", f"bias{i}") for i, kind in enumerate(kinds)]

        def call(x, m_splits):
            groups = zip(layers, x.split(m_splits.tolist()), strict=True)
            return torch.cat([one(rows) for one, rows in groups if len(rows)])

        return call

    return build


def leaving_unquantised(left, quantize=linears.per_tensor, matmul=linears.float32_matmul):
    def maybe(matrix, operand):
        if operand == left:
            return matrix, matrix.new_ones((), dtype=torch.float32)
        return quantize(matrix, operand)

    def mixed(a, b):
        return matmul(a, b) if a.element_size() == b.element_size() else a.float() @ b.float().t()

    return linears.fused(maybe, mixed)
