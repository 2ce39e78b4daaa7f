"""NVML and compiled extensions, as a library's Python code meets them in a simulation."""

import ctypes
import importlib
import os
import subprocess
import sys

import pytest
import torch

import quantcheck
from quantcheck.harness.spec.generations import GENERATIONS

DRIVER_NOT_LOADED = 9


def described_by(nvml):
    """As NVML's Python bindings ask."""
    if status := nvml.nvmlInitWithFlags(0):
        return status
    count, handle, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    name = ctypes.create_string_buffer(96)
    statuses = [
        nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)),
        nvml.nvmlDeviceGetHandleByIndex_v2(ctypes.c_uint(0), ctypes.byref(handle)),
        nvml.nvmlDeviceGetName(handle, name, ctypes.c_uint(96)),
        nvml.nvmlDeviceGetCudaComputeCapability(handle, ctypes.byref(major), ctypes.byref(minor)),
    ]
    assert statuses == [0] * 4
    return count.value, name.value.decode(), major.value, minor.value


def machines_own():
    try:
        return described_by(ctypes.CDLL("libnvidia-ml.so.1"))
    except OSError:
        return DRIVER_NOT_LOADED


def test_nvml_describes_the_target_and_then_the_machine_again():
    before = machines_own()
    with quantcheck.simulate("sm90"):
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        assert described_by(nvml) == (1, "NVIDIA H100 80GB HBM3", 9, 0)
        assert nvml.nvmlDeviceGetHandleByIndex_v2(1, ctypes.byref(ctypes.c_void_p())) != 0
        assert nvml.nvmlDeviceGetTemperature(None, 0, ctypes.byref(ctypes.c_uint())) != 0
        assert ctypes.CDLL(None).abs(-3) == 3
    with quantcheck.simulate("sm89"):
        assert described_by(nvml) == (1, torch.cuda.get_device_name(), 8, 9)
    with quantcheck.simulate("gfx942"):
        assert described_by(nvml) == DRIVER_NOT_LOADED
    assert described_by(nvml) == machines_own() == before


@pytest.mark.parametrize("generation", [each for each in GENERATIONS.values() if each.is_gpu])
def test_a_generation_answers_to_the_name_of_its_first_card(generation):
    assert generation.peaks[0].describes(generation.device_name)


@pytest.fixture
def extension_needing(tmp_path, monkeypatch):
    def build(library):
        shared = [os.environ.get("CXX", "c++"), "-shared", "-xc++", os.devnull, "-xnone"]
        subprocess.run([*shared, f"-Wl,-soname,{library}", "-o", tmp_path / "gone"], check=True)
        linked = ["-Wl,--no-as-needed", tmp_path / "gone", "-o", tmp_path / "kernels_of_mine.so"]
        subprocess.run([*shared, *linked], check=True)
        monkeypatch.syspath_prepend(tmp_path)
        return "kernels_of_mine"

    return build


def test_an_extension_that_links_cuda_imports_and_refuses_to_run(extension_needing):
    name = extension_needing("libcudart.so.99")
    with quantcheck.simulate("sm90"):
        kernel = importlib.import_module(name).quantize
        with pytest.raises(quantcheck.Unsupported, match=rf"{name}\.quantize"):
            kernel(torch.ones(2))
        assert torch.ops.kernels_of_mine.gemm_supports_fp8(90)
        assert not hasattr(torch.ops.kernels_of_mine, "gemm")
    assert name not in sys.modules
    assert not hasattr(torch.ops.kernels_of_mine, "gemm_supports_fp8")
    with pytest.raises(ImportError, match="libcudart"):
        importlib.import_module(name)


def test_an_extension_that_is_broken_on_a_gpu_too_does_not_import(extension_needing):
    name = extension_needing("libforgotten.so.1")
    with quantcheck.simulate("sm90"), pytest.raises(ImportError, match="libforgotten"):
        importlib.import_module(name)
