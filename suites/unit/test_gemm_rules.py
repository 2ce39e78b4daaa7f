"""CUDA's rules for torch's GEMMs, on meta tensors. Each case breaks one rule of a sound call."""

import pytest
import torch
import torch.nn.functional as F

from harness.offline.stand_in import GemmAudit
from harness.spec.generations import GENERATIONS
from suites.unit.helpers import ON_CPU, check, failed_checks, judge

E4M3, E5M2, E8M0 = torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu
Kind, SWIZZLED = F.ScalingType, F.SwizzleType.SWIZZLE_32_4_4
M, K, N = 48, 288, 160


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def broken(target, call, **arguments):
    with GemmAudit(GENERATIONS[target]) as audit:
        try:
            call(**arguments)
        except RuntimeError:
            assert audit.problems
    assert audit.audited
    return "\n".join(audit.problems)


A, B = meta(M, K, dtype=E4M3), meta(N, K, dtype=E4M3).t()
TENSOR = {"scale_a": meta(), "scale_b": meta(1, 1)}
ROW = {"scale_a": meta(M, 1), "scale_b": meta(1, N)}
BLOCK = {"scale_a": meta(3, M).t(), "scale_b": meta(2, 3).t()}
MX = {"scale_a": meta(128 * 12, dtype=E8M0), "scale_b": meta(256 * 12, dtype=E8M0)}


def older(a=A, b=B, out_dtype=torch.bfloat16, **rest):
    torch._scaled_mm(a, b, out_dtype=out_dtype, **(TENSOR | rest))


@pytest.mark.parametrize(
    ("target", "changes", "rule"),
    [
        ("sm90", {}, None),
        ("sm90", ROW | {"bias": meta(N, dtype=torch.bfloat16)}, None),
        ("sm90", BLOCK, None),
        ("sm100", MX, None),
        ("sm90", {"a": meta(1, K, dtype=E5M2)}, None),
        ("sm90", {"b": meta(K, N, dtype=E4M3)}, "second operand must be column-major"),
        ("sm90", {"a": meta(K, M, dtype=E4M3).t()}, "first operand must be row-major"),
        ("sm90", {"b": B[:, :24]}, "multiples of 16"),
        # torch's meta functions miss those from here on.
        ("sm90", {"b": B[:32]}, r"must be [M, K] and [K, N]"),
        ("sm90", {"a": meta(M, K + 2, dtype=E4M3)[:, :K]}, "16-byte boundaries"),
        ("sm90", {"a": meta(M, K + 16, dtype=E4M3)[:, 8:-8]}, "16-byte boundaries"),
        ("sm90", {"a": A.view(E5M2), "b": B.view(E5M2)}, "two E5M2"),
        ("sm90", {"bias": meta(N)}, "bias of a torch.bfloat16 result cannot be torch.float32"),
        ("sm90", {"bias": meta(M, dtype=torch.bfloat16)}, f"must have {N} values"),
        ("sm90", {"bias": meta(N, dtype=torch.bfloat16), "out_dtype": torch.float32}, "no bias"),
        ("sm90", {"scale_a": meta(M, 1)}, "fit no kind"),
        ("sm90", BLOCK | {"scale_a": meta(M, 3)}, "fit no kind"),
        ("sm90", {"scale_a": torch.ones(())}, "must be on the GPU"),
        ("sm90", BLOCK | {"use_fast_accum": True}, "no fast accumulation"),
        ("sm90", ROW | {"out_dtype": E4M3}, "row-wise GEMM cannot write"),
        ("sm90", MX, "sm90 has no MXFP8 GEMM"),
        ("sm100", BLOCK, "sm100 has no 128-block FP8 GEMM"),
        ("sm100", MX | {"scale_a": meta(M, 9, dtype=E8M0)}, "fit no kind"),
        ("sm89", ROW | {"b": B.view(E5M2)}, "must be E4M3"),
        ("gfx942", {}, "cannot multiply torch.float8_e4m3fn"),
    ],
)
def test_scaled_mm(target, changes, rule):
    found = broken(target, older, **changes)
    assert rule in found if rule else not found


def newer(scales, kinds, swizzle=None):
    arguments = scales["scale_a"], kinds[0], scales["scale_b"], kinds[1], swizzle, swizzle
    F.scaled_mm(A, B, *arguments)


_BLOCKS = Kind.BlockWise1x128, Kind.BlockWise128x128
_PADDED = BLOCK | {"scale_b": meta(2, 4).t()}


@pytest.mark.parametrize(
    ("target", "scales", "kinds", "swizzle", "rule"),
    [
        ("sm90", ROW, [Kind.RowWise] * 2, None, None),
        ("sm90", _PADDED, _BLOCKS, None, None),  # a partial block, which the meta function refuses
        ("sm100", MX, [Kind.BlockWise1x32] * 2, SWIZZLED, None),
        ("sm90", BLOCK, _BLOCKS, None, "scale_b must be torch.float32 (4, 2), column-major"),
        ("sm90", _PADDED | {"scale_a": meta(M, 3)}, _BLOCKS, None, "scale_a must be"),
        ("sm90", ROW | {"scale_a": meta(M)}, [Kind.RowWise] * 2, None, "scale_a must be"),
        ("sm90", ROW, [Kind.RowWise, Kind.TensorWise], None, "no kernel scales"),
        ("sm100", MX, [Kind.BlockWise1x32] * 2, None, "must be swizzled"),
    ],
)
def test_named_scaling(target, scales, kinds, swizzle, rule):
    found = broken(target, newer, scales=scales, kinds=kinds, swizzle=swizzle)
    assert rule in found if rule else not found


def grouped(columns=N, offsets=torch.int32):
    b = meta(4, columns, K, dtype=E4M3).mT
    torch._scaled_grouped_mm(A, b, meta(M), meta(4, columns), meta(4, dtype=offsets))


@pytest.mark.parametrize(
    ("target", "changes", "rule"),
    [
        ("sm90", {}, None),
        ("sm90", {"columns": 24}, "multiples of 16"),
        ("sm90", {"offsets": torch.int64}, "int32"),
        ("sm100", {}, "sm100 has no grouped row-wise"),
    ],
)
def test_scaled_grouped_mm(target, changes, rule):
    found = broken(target, grouped, **changes)
    assert rule in found if rule else not found


@torch.library.custom_op("test_rules::row_major", mutates_args=())
def row_major(a: torch.Tensor, b: torch.Tensor, scales: list[torch.Tensor]) -> torch.Tensor:
    return torch._scaled_mm(a.contiguous(), b.t().contiguous(), *scales, out_dtype=torch.bfloat16)


def test_a_row_major_second_operand_passes_on_a_cpu_and_fails_its_build():
    def builder(case):
        return lambda a, b, bias: row_major(a.data, b.data, [a.scales, b.scales])

    row = judge(builder, "gemm", shapes="static", variant="no_bias", targets=["sm90"], **ON_CPU)
    assert failed_checks(row) == {"build"}
    found = check(row, "build", target="sm90")
    assert "second operand must be column-major" in found.detail
    assert "test_gemm_rules.py" in found.detail
    assert (found.evidence, row.evidence) == ("offline", "cpu")
