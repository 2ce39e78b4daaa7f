"""A large emulated product takes another library's kernel on a CPU, and is as exact."""

import pytest
import torch

from quantcheck.reference_impl.kernels.gemm import float32_product


@pytest.mark.parametrize("transposed", [False, True])
def test_it_is_exact_on_integers_and_keeps_a_nan_and_a_subnormal(transposed):
    a, b = (torch.randint(-300, 300, (512, 512)).float() for _ in range(2))
    a, b = (a.t(), b.t()) if transposed else (a, b)
    a[0, 0], a[1] = torch.nan, 0.0
    a[1, 1] = 2.0**-140
    with torch.autocast("cpu"):
        product = float32_product(a, b)
    expected = (a.double() @ b.double().t()).float()
    torch.testing.assert_close(product, expected, rtol=0, atol=0, equal_nan=True)
