"""Plain PyTorch kernels for the three kernel ops, with places to plant a fault."""

import itertools

import torch

E2M1 = torch.tensor([sign * m for sign in (1, -1) for m in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def decoded(operand, block):
    data, scales, tensor_scale = operand
    if tensor_scale is not None:
        data = E2M1[torch.stack([data & 15, data >> 4], dim=-1).flatten(1).long()]
        scales, block = scales.float() * tensor_scale, (1, 16)
    if scales is None:
        return data.float()
    for axis, extent in enumerate(block):
        scales = scales.float().repeat_interleave(extent or data.shape[axis], dim=axis)
    return data.float() * scales[: len(data), : data.shape[1]]


def blocks(case):
    second = "input" if case.options["product"] == "weight_gradient" else "weight"
    return case.recipe.input.block, case.recipe.casts[second].block


def gemm(first=None, second=None, result=None):
    def builder(case):
        def call(a, b, bias):
            x = decoded(first(a) if first else a, blocks(case)[0])
            y = x @ decoded(second(b) if second else b, blocks(case)[1]).t()
            y = (y if bias is None else y + bias).to(case.dtype)
            return result(y) if result else y

        return call

    return builder


def grouped_gemm(scale_of=lambda group: group, allocate=torch.zeros, last_end=None):
    """For per-tensor scales."""

    def builder(case):
        def call(a, b, offsets):
            ends = [0, *offsets.tolist()]
            ends[-1] = last_end or ends[-1]
            stacked = b.data.dim() == 3
            shape = (
                (len(a.data), b.data.shape[1])
                if stacked
                else (len(offsets), len(a.data), len(b.data))
            )
            out = allocate(shape, dtype=case.dtype)
            for group, rows in enumerate(itertools.starmap(slice, itertools.pairwise(ends))):
                scale = a.scales.flatten()[scale_of(group)] * b.scales.flatten()[group]
                if stacked:
                    out[rows] = a.data[rows].float() @ b.data[group].float().t() * scale
                elif rows.stop > rows.start:
                    out[group] = a.data[:, rows].float() @ b.data[:, rows].float().t() * scale
            return out

        return call

    return builder


def attention(
    diagonal=lambda queries, keys: keys - queries,
    share=lambda cache, times: cache.repeat_interleave(times, dim=0),
    softmax=lambda scores: scores.softmax(dim=-1).nan_to_num(0.0),
    extra_keys=0,
    value_scale="value",
    cast=lambda scaled, top, fp8: scaled.clamp(-top, top).to(fp8),
):
    def builder(case):
        def call(query, keys, values, starts, lengths):
            parts = []
            for index, rows in enumerate(query.split(starts.diff().tolist())):
                k, v = (
                    share(
                        cache[index, : lengths[index] + extra_keys].float().transpose(0, 1),
                        query.shape[1] // cache.shape[2],
                    )
                    * case.scales.get(name, 1.0)
                    for cache, name in ((keys, "key"), (values, value_scale))
                )
                scores = rows.float().transpose(0, 1) @ k.mT / query.shape[2] ** 0.5
                if case.options["causal"]:
                    seen = torch.ones(scores.shape[1:]).tril(
                        diagonal(len(rows), int(lengths[index]))
                    )
                    scores = scores.masked_fill(seen == 0, -torch.inf)
                parts.append((softmax(scores) @ v).transpose(0, 1))
            output = torch.cat(parts)
            if "output" not in case.scales:
                return output.to(case.dtype)
            fp8 = getattr(torch, case.recipe.input.format.torch_name)
            return cast(output / case.scales["output"], case.recipe.input.max, fp8)

        return call

    return builder
