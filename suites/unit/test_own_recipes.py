"""Recipes that a user declares as data."""

import math

import pytest

import quantcheck
from quantcheck import UsageError, declare_recipe
from quantcheck.harness.results.records import Request
from quantcheck.harness.runner.plan.planner import Planner
from quantcheck.harness.spec.generations import GENERATIONS
from quantcheck.harness.spec.recipes import RECIPES
from quantcheck.suites.mutants.plain import kernels, modules, schemes
from suites.unit.helpers import assert_passes, failures, judge, slow, wrong_tensors

ROW = {"format": "e4m3", "scale": "amax", "block": "row"}
FP4 = {"format": "e2m1", "scale": "mx_floor", "block": (1, 32)}
INT4 = ROW | {"format": "int4"}
ROWWISE = declare_recipe("my_rowwise", input=ROW, weight=ROW, grad_output=ROW | {"format": "e5m2"})
MXFP4 = declare_recipe("mxfp4", input=FP4, weight=FP4)
WEIGHT_ONLY = declare_recipe("weight_only", input="unquantised", weight=ROW | {"block": [64, 64]})


@pytest.mark.parametrize(
    "recipe", [slow(ROWWISE), MXFP4, WEIGHT_ONLY], ids=lambda recipe: recipe.name
)
def test_a_right_layer_passes_and_one_unquantised_operand_fails(recipe):
    assert_passes(judge(schemes.linear(), recipe=recipe, shapes="static"))
    faulty = schemes.linear("weight", quantizes=False)
    assert list(wrong_tensors(faulty, "linear", recipe)) == ["output"]


def test_mxfp4_operands_are_packed_and_have_no_tensor_scale():
    assert not wrong_tensors(kernels.gemm(), "gemm", MXFP4)
    swapped = kernels.gemm(first=lambda a: a._replace(data=a.data << 4 | a.data >> 4))
    assert list(wrong_tensors(swapped, "gemm", MXFP4)) == ["output"]


def test_a_chain_whose_rows_each_break_their_own_ties():
    assert not wrong_tensors(modules.norm_linear(schemes.linear()), "layernorm_linear", ROWWISE)
    faulty = modules.norm_linear(schemes.linear("x_t", quantizes=False))
    assert list(wrong_tensors(faulty, "layernorm_linear", ROWWISE)) == ["grad_weight"]


def test_it_is_not_its_built_in_neighbour():
    built_in = schemes.quantizer(decode=schemes.covering_power_of_two)
    assert "numerics (output)" in failures(judge(built_in, "quantize", ROWWISE))


def test_the_data_of_a_built_in_recipe_gives_its_casts():
    cast = {"format": "e2m1", "scale": "nvfp4", "block": (1, 16)}
    own = declare_recipe(
        "again",
        input=cast,
        weight=cast | {"block": (16, 16)},
        grad_output=cast | {"stochastic": True},
        hadamard=True,
    )
    assert (own.casts, own.gemm) == (RECIPES["nvfp4"].casts, RECIPES["nvfp4"].gemm)


def planner(op="linear", **axes):
    subject = quantcheck.Subject("mine")
    subject.implements(op, recipes=[MXFP4, "bf16"])(print)
    return Planner(Request(axes=axes), [subject, "torch"])


def test_it_is_planned_like_any_other():
    for made in (planner(), planner(recipe=["mxfp4"])):
        cells = [c for c in made.cells(GENERATIONS["sm90"]) if c.recipe == "mxfp4"]
        skips = {
            (c.subject, made.plan(c, GENERATIONS["sm90"]).skip) for c in cells if c.op == "linear"
        }
        assert ("mine", "sm90 has no MXFP4 GEMM") in skips
        assert ("torch", None) not in skips
    assert "mxfp4" in {c.recipe for c in planner("gemm").cells(GENERATIONS["sm100"])}
    with pytest.raises(UsageError, match="attention cannot take the recipe"):
        planner("attention")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"input": ROW | {"format": "e4m4"}}, "input: unknown format 'e4m4'. Did you mean 'e4m3'"),
        ({"weight": ROW | {"blocks": 1}}, "weight: unknown key 'blocks'. Did you mean 'block'"),
        ({"input": {"format": "e4m3"}}, "it needs a `scale`"),
        ({"input": ROW | {"block": (3, 5)}}, "`block` must be"),
        ({"input": ROW | {"scale": "nvfp4"}}, "is for e2m1"),
        ({"input": {"format": "e4m3", "scale": "static"}}, "needs its `decode`"),
        ({"input": {"format": "e4m3", "scale": "delayed"}}, "for all three operands"),
        ({"input": ROW | {"stochastic": True}}, "only grad_output"),
        ({"input": ROW | {"block": (1, 1024)}}, "a power of two from 2 to 512"),
        ({"input": ROW | {"amax_floor": "1e-4"}}, "`amax_floor` must be a positive number"),
        ({"input": ROW | {"amax_floor": math.nan}}, "`amax_floor` must be a positive number"),
        ({"weight": ROW | {"scale_floor": -1}}, "weight: `scale_floor` must be a positive number"),
        ({"input": FP4 | {"scale_floor": 1e-4}}, "`scale_floor` must be a power of two for MX"),
        ({"input": ROW | {"scale_dtype": "bf16"}}, "unknown scale_dtype 'bf16'"),
        ({"input": ROW | {"nan": "ignore"}}, "unknown nan 'ignore'"),
        ({"input": ROW | {"zero_point": True}}, "`zero_point` needs an integer format"),
        ({"input": INT4 | {"zero_point": "no"}}, "`zero_point` must be True or False"),
        ({"input": INT4 | {"range": (0, 15)}}, "`range` must be the lowest and the highest signed"),
        ({"input": INT4 | {"range": (-128, 127)}}, "`range` needs an integer format that has"),
        ({"input": FP4 | {"amax_to": 4}}, "`amax_to` needs no zero point, and one of the scales"),
        ({"input": FP4 | {"amax_bits": 1}}, "`amax_bits` is only for the scale mx_even"),
        ({"input": None}, 'expected "unquantised" or a mapping'),
        ({"hadamard": True}, "hadamard needs"),
        ({"name": "mxfp8"}, "is built in"),
        ({"name": "a/b"}, "may hold only letters"),
    ],
)
def test_bad_data(changes, words):
    with pytest.raises(UsageError, match=words):
        declare_recipe(**{"name": "mine", "input": ROW, "weight": ROW} | changes)
