"""Faults that need several ranks, and faults in resuming."""

from torch import Tensor

from quantcheck.suites.mutants import controls
from quantcheck.suites.mutants.mutant import Mutant
from quantcheck.suites.mutants.plain import parallel
from quantcheck.suites.mutants.plain.linears import per_tensor
from quantcheck.suites.mutants.plain.parallel import tensor_parallel


def _summed_in_fp8(values: Tensor, group: object) -> Tensor:
    codes, decode = (parallel.gathered(each[None], group) for each in per_tensor(values, "x"))
    return (codes.float() * decode[:, None, None]).sum(dim=0)


MUTANTS = (
    Mutant(
        "gathered_under_one_ranks_scale",
        controls.SEQUENCE_PARALLEL,
        tensor_parallel(own_amaxes=("x",)),
        r"\(output\)",
    ),
    Mutant(
        "amax_not_reduced",
        controls.ROW_PARALLEL,
        tensor_parallel(own_amaxes=("weight",)),
        r"\(output\)",
        cause="amax",
        operands="weight",
    ),
    Mutant(
        "partial_sum_as_a_shard",
        controls.SEQUENCE_PARALLEL,
        tensor_parallel(reduce=lambda values, group: values),
        r"\(grad_input\)",
    ),
    Mutant(
        "output_not_reduced",
        controls.ROW_PARALLEL,
        tensor_parallel(reduce=lambda values, group: values),
        "the copies on ranks 0 and 1 differ",
    ),
    Mutant(
        "bias_on_every_rank",
        controls.ROW_PARALLEL,
        tensor_parallel(adds_bias=lambda rank: True),
        r"\(output\)",
        cause="bias",
    ),
    Mutant(
        "reduction_in_fp8",
        controls.ROW_PARALLEL,
        tensor_parallel(reduce=_summed_in_fp8),
        r"\(output\)",
    ),
    Mutant(
        "gather_in_bfloat16",
        controls.SEQUENCE_PARALLEL,
        tensor_parallel(gathers_codes=False),
        "all-gather of bfloat16",
        check="collectives",
    ),
    Mutant(
        "gradients_not_averaged",
        controls.MASTER_WEIGHTS,
        parallel.master_weights(divides=False),
        r"\(grad_weight\)",
        cause="gain",
    ),
    Mutant(
        "histories_differ_between_ranks",
        controls.SHARDED_DELAYED,
        parallel.delayed(shares_amaxes=False),
        "amax history of input.*on rank",
        check="state",
    ),
    Mutant(
        "histories_not_saved",
        controls.SHARDED_DELAYED,
        parallel.delayed(saves_histories=False),
        "resumed through state_dict",
        check="state",
    ),
    Mutant(
        "resume_requantises",
        controls.MASTER_WEIGHTS,
        parallel.master_weights(resumes_from="model"),
        "resumed through state_dict.*expected the bits",
        check="state",
    ),
)
