"""What a worker sets before it imports torch, whether it judges or times."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def prepare_for_torch(*, has_a_gpu: bool) -> None:
    if not has_a_gpu:  # each compiling cell would start a pool that serves only a GPU's kernels
        os.environ.setdefault("TORCH_WARM_POOL", "0")
    # The usual way to look for a GPU leaves CUDA unusable in a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    from quantcheck.harness.execution.launches import keep_kernels_compilable

    keep_kernels_compilable()


def prepare_to_judge(*, has_a_gpu: bool, compile_threads: int) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    _keep_freed_memory()
    prepare_for_torch(has_a_gpu=has_a_gpu)
    import torch

    from quantcheck.harness.compat import compiler
    from quantcheck.harness.results.cache import inductor_cache

    # Sums are split by thread, so the count must not follow the number of workers.
    torch.set_num_threads(1)
    compiler.keep_headers_in(inductor_cache())


def _keep_freed_memory() -> None:
    """By default glibc hands each of the oracle's temporaries back, and faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        sizes = {_M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**28, _M_TOP_PAD: 2**24}
        for setting, size in sizes.items():
            ctypes.CDLL(None).mallopt(setting, size)
