"""The reference's linear layer for inference."""

import pytest
import torch

from quantcheck import reference
from quantcheck.reference_impl.modules.serving_linear import SCHEMES
from quantcheck.suites.subjects.reference import serving_linear
from suites.unit.helpers import assert_passes, judge, only


def layer(recipe, seed=0):
    weight = torch.randn(128, 256, generator=torch.Generator().manual_seed(seed)).bfloat16()
    return reference.ServingLinear.from_weight(recipe, weight, weight[:, 0])


@pytest.mark.parametrize("variant", ["base", "merged"])
@pytest.mark.parametrize("recipe", SCHEMES)
@only("numerics")
def test_it_follows_each_recipe(recipe, variant):
    options = {"variant": variant, "shapes": "static", "fixed_weights": True}
    assert_passes(judge(serving_linear, recipe=recipe, **options))


@pytest.mark.parametrize("recipe", SCHEMES)
def test_it_is_saved_whole_and_keeps_its_codes_in_another_dtype(recipe):
    first, second = layer(recipe), layer(recipe, seed=1)
    x = torch.randn(2, 3, 256).bfloat16()
    assert not torch.equal(first(x), second(x))
    second.load_state_dict(first.state_dict())
    assert torch.equal(first(x), second.float().bfloat16()(x))


def test_bad_arguments():
    with pytest.raises(ValueError, match="no recipe 'mxfp8': choose from"):
        layer("mxfp8")
    part = SCHEMES["w8a8_fp8_block"].weight.rowwise(torch.ones(64, 128)).tensors()
    with pytest.raises(ValueError, match="but the last needs a multiple of 128 rows"):
        reference.ServingLinear("w8a8_fp8_block", [part, part])
