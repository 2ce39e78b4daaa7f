"""The `structure` check on GEMMs that it cannot see into."""

import dataclasses

import pytest
import torch

from quantcheck import Hooked
from quantcheck.harness.compat import objects
from quantcheck.harness.judge.checks import structure
from quantcheck.suites.mutants.plain import hidden
from quantcheck.suites.mutants.plain.hidden import LAYER, casting_inside, launch
from quantcheck.suites.mutants.plain.opaque import operator
from quantcheck.suites.mutants.plain.tensor_core import truncating_matmul
from quantcheck.suites.subjects.reference_passes import train_step
from suites.unit.helpers import ON_CPU, config_of, findings_of, slow

ROLES = {"x": "input", "weight": "weight", "dy": "grad_output"}
GEMMS = {
    "forward": ("x", "weight"),
    "input gradient": ("dy", "weight_t"),
    "weight gradient": ("dy_t", "x_t"),
}


def problems(builder, recipe="fp8_current", variant="unprobed", **where):
    config = config_of(builder, "train_step", recipe, variant, **ON_CPU | where)
    (finding,) = findings_of(structure, config)
    assert not finding.skipped
    return finding.problems


def without(gemm, operands):
    seen = f"saw a result that fits best with {operands} unquantised"
    return f"expected the {gemm} GEMM of {LAYER} in FP8, {seen}"


def result_for(a, b, *more):
    return a.new_empty(len(a), len(b), dtype=torch.bfloat16)


def encoded(matrix, cast):
    scale = cast.decode(matrix.abs().max().float(), torch.finfo(cast.dtype).max)
    return (cast(matrix) / scale).to(cast.dtype), scale


def through_numpy(a, cast_a, b, cast_b):
    product = launch(torch.empty(len(a), len(b)), lambda: cast_a(a) @ cast_b(b).t())
    return torch.from_numpy(product.numpy().copy()).to(a.dtype)


def casting_before(a, cast_a, b, cast_b):
    """Only the casts are hidden."""
    first = launch(torch.zeros(a.shape), lambda: cast_a(a))
    return (first @ launch(torch.zeros(b.shape), lambda: cast_b(b)).t()).to(a.dtype)


def native_op(a, cast_a, b, cast_b):
    name = f"native_{abs(hash((cast_a, cast_b)))}"
    if not hasattr(torch.ops.quantcheck_mutants, name):
        schema = "(Tensor a, Tensor b) -> Tensor"
        operator(name, schema, lambda a, b: casting_inside(a, cast_a, b, cast_b), result_for)
    return getattr(torch.ops.quantcheck_mutants, name)(a, b)


@pytest.mark.parametrize("gemm", [through_numpy, casting_before, native_op])
def test_a_hidden_gemm_passes_only_if_it_is_quantised(gemm, monkeypatch):
    monkeypatch.setattr(objects, "has_native_body", lambda op, device: "native_" in op.name())
    assert not problems(hidden.step(gemm=gemm))
    (problem,) = problems(hidden.step("x", gemm=gemm))
    assert problem.startswith(f"expected the forward GEMM of {LAYER} in FP8")


@pytest.mark.parametrize(
    ("recipe", "variant", "place"),
    [("fp8_current", "unprobed", ""), ("mxfp8", "experts", ", in expert 0")],
)
@pytest.mark.parametrize("sides", [(), (0,), slow((1,)), slow((0, 1))], ids=str)
def test_the_unquantised_operands_are_named(recipe, variant, place, sides):
    left = {gemm: [names[side] for side in sides] for gemm, names in GEMMS.items() if sides}
    builder = hidden.step(*(name for names in left.values() for name in names))
    assert problems(builder, recipe, variant) == [
        without(gemm, " and ".join(ROLES[name.removesuffix("_t")] for name in names)) + place
        for gemm, names in left.items()
    ]


def test_one_row_that_falls_back_fails():
    def gemm(a, cast_a, b, cast_b):
        rows = lambda a: torch.cat([cast_a(a)[:-1], a[-1:]])  # noqa: E731
        return casting_inside(a, rows, b, cast_b)

    assert "that the recipe does not give" in problems(hidden.step(gemm=gemm))[0]


def test_a_visible_gemm_does_not_vouch_for_what_overwrites_its_result():
    def gemm(a, cast_a, b, cast_b):
        if cast_a.quantizes:
            return casting_inside(a, cast_a, b, cast_b)
        (first, one), (second, other) = encoded(a, cast_a), encoded(b, cast_b)
        result = (first.float() @ second.float().t() * one * other).to(a.dtype)
        return launch(result, lambda: a @ b.t())

    assert problems(hidden.step("x", gemm=gemm)) == [without("forward", "input and weight")]


def test_hoppers_accumulator_raises_no_alarm():
    def gemm(a, cast_a, b, cast_b):
        def compute():
            (first, one), (second, other) = encoded(a, cast_a), encoded(b, cast_b)
            return truncating_matmul(first, second) * one * other

        return launch(result_for(a, b), compute)

    assert not problems(hidden.step(gemm=gemm), generation="sm90")


class FusedDown(torch.autograd.Function):
    """SwiGLU with the cast after it, so that the layer's input exists only as bytes."""

    @staticmethod
    def forward(ctx, both, weight, cast, cast_weight, cast_dy):
        gate, up = both.flatten(0, 1).chunk(2, dim=1)
        codes, scale = torch.empty(gate.shape, dtype=torch.uint8), torch.empty(())
        for index, out in enumerate([codes.view(cast.dtype), scale]):
            launch(out, lambda i=index: encoded(gate.float() * gate.sigmoid() * up, cast)[i])
        ctx.held = both, weight, codes, lambda x: x.view(cast.dtype).float() * scale, cast, cast_dy
        output = launch(
            result_for(gate, weight), lambda: ctx.held[3](codes) @ cast_weight(weight).t()
        )
        return output.view(*both.shape[:2], -1)

    @staticmethod
    def backward(ctx, dy):
        (both, weight, codes, decode, cast, cast_dy), dy = ctx.held, dy.flatten(0, 1)
        dx = casting_inside(dy, cast_dy, weight.t(), cast).repeat(1, 2).view_as(both)
        dw = casting_inside(dy.t(), cast_dy, codes.t(), decode)
        return dx, dw, None, None, None


@pytest.mark.parametrize("quantizes", [True, False])
def test_codes_stand_in_for_an_operand_that_is_never_stored(quantizes):
    def builder(case):
        model = hidden.model(case)
        mlp = model.layers["0"].mlp
        cast, cast_dy = mlp.down.scheme("x"), mlp.down.scheme("dy")
        casts = cast, dataclasses.replace(cast, quantizes=quantizes), cast_dy
        mlp.forward = lambda x: FusedDown.apply(mlp.gate_up(x), mlp.down.weight, *casts)
        return train_step(case, model).call

    assert problems(builder) == ([] if quantizes else [without("forward", "weight")])


def negated_product(a, b, scale, residual):
    return launch(result_for(a, b), lambda: residual - scale * (a.float() @ b.float().t()))


@pytest.mark.parametrize("narrow", [True, False])
def test_a_product_that_is_never_stored_needs_its_operands_in_fp8(narrow):
    schema = "(Tensor a, Tensor b, Tensor scale, Tensor residual) -> Tensor"
    with_epilogue = operator("negated_product", schema, negated_product, result_for)

    def gemm(a, cast_a, b, cast_b):
        (first, one), (second, other) = encoded(a, cast_a), encoded(b, cast_b)
        operands = (first, second, one * other) if narrow else (a, b, one / one)
        return with_epilogue(*operands, a.sum(dim=1, keepdim=True).repeat(1, len(b)) / 100)

    found = problems(hidden.step(gemm=gemm))
    assert len(found) == (0 if narrow else 12)
    assert all("saw none" in each and "return the product" in each for each in found)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_hidden_gemm_must_run_in_a_region(compiled):
    def builder(case):
        backends = []

        def gemm(*args):
            run = backends[0](casting_inside, ()) if backends and compiled else casting_inside
            return run(*args)

        call = hidden.step(gemm=gemm)(case)
        return Hooked(call, trace=lambda backend, **_: (backends.append(backend), call)[1])

    found = problems(builder, mode="regional")
    assert len(found) == (0 if compiled else 12)
    assert all(each.endswith("but it ran eagerly") for each in found)
