"""Where a fused module's real output is furthest from the unquantised one."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from quantcheck.harness.oracle.chain.activations import ACTIVATIONS

GAMMA, BETA = "layer_norm_weight", "layer_norm_bias"
RUN = 128  # features or tokens: the longest block


class Aim(NamedTuple):
    """Each mask holds whole runs, and always the last, which a kernel may leave ragged."""

    tokens: Tensor
    features: Tensor  # of the output, or the hidden ones
    unquantised: Tensor  # the output


def aim(x: Tensor, y: Tensor, params: Mapping[str, Tensor], options: Mapping[str, Any]) -> Aim:
    plain = torch.cat([_unquantised(run.to(y), params, options)[1] for run in x.split(RUN)]).float()
    errors = y.float() - plain
    tokens = _runs(len(x), [_most_unlike(plain.t(), errors.t()), _most_off(plain.t(), errors.t())])
    inner, errors = _unquantised(x[tokens].to(y), params, options)[0].float(), errors[tokens]
    first = params["weight" if "weight" in params else "fc1_weight"]
    # With that row, a scale for the whole weight is the sample's too.
    features = [int(torch.maximum(first.amax(dim=1), -first.amin(dim=1)).argmax()) % inner.shape[1]]
    if "weight" in params:
        features += [_most_unlike(inner, errors), _most_off(inner, errors)]
    else:  # a hidden feature's error lies along its column of the second weight
        second = params["fc2_weight"]
        features += [_most_unlike(inner, (errors.to(second) @ second).float())]
    return Aim(tokens, _runs(inner.shape[1], features).to(x.device), plain)


def _unquantised(
    x: Tensor, params: Mapping[str, Tensor], options: Mapping[str, Any]
) -> tuple[Tensor, Tensor]:
    """The features that are sampled, and the output."""

    def layer(prefix: str, rows: Tensor) -> Tensor:
        bias = params.get(f"{prefix}bias")
        weight = params[f"{prefix}weight"].to(x)
        return F.linear(rows.to(x), weight, None if bias is None else bias.to(x))

    norm = F.layer_norm if BETA in params else F.rms_norm
    gamma = params[GAMMA].float() + bool(options.get("zero_centered_gamma"))
    normed = norm(x.float(), gamma.shape, eps=options.get("eps", 1e-5)) * gamma
    normed += params.get(BETA, 0.0)
    if "weight" in params:
        return (output := layer("", normed)), output
    activation = ACTIVATIONS[options["activation"]]
    u, *others = layer("fc1_", normed).chunk(activation.parts, dim=1)
    hidden = activation.curve(activation.clamp(u)[0] if activation.clamp else u)[0]
    hidden = hidden * activation.gate(*others)[0] if activation.gate else hidden
    return hidden, layer("fc2_", hidden)


def _most_unlike(values: Tensor, errors: Tensor) -> int:
    """A column whose errors grow with its values, alone or with the others of its run."""
    cosines = torch.cosine_similarity(values, errors, dim=0, eps=0).nan_to_num(0.0)
    cosines = F.pad(cosines - cosines.median(), (0, -len(cosines) % RUN)).view(-1, RUN)
    scores = torch.maximum(cosines.abs().amax(dim=1), cosines.sum(dim=1).abs() / RUN**0.5)
    return int(scores.argmax()) * RUN


def _most_off(values: Tensor, errors: Tensor) -> int:
    sizes = values.norm(dim=0)
    return int((errors.norm(dim=0) / (sizes + sizes.median())).nan_to_num(torch.inf).argmax())


def _runs(count: int, places: list[int]) -> Tensor:
    return torch.isin(torch.arange(count) // RUN, torch.tensor([*places, count - 1]) // RUN)
