"""The machine and the libraries that a run is made on."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path

import torch

from quantcheck.harness import __version__
from quantcheck.harness.execution.device import architecture_of
from quantcheck.harness.results.records import Environment
from quantcheck.harness.spec.errors import UsageError
from quantcheck.harness.spec.generations import (
    CPU,
    declared_generation,
    find_generation,
    nearest_generation,
    plain_name,
)


def detect(libraries: Iterable[str] = (), on: torch.device | None = None) -> Environment:
    """For work that stays `on` a CPU, the GPUs beside it do not count."""
    has_gpu = torch.cuda.is_available() and (on is None or on.type == "cuda")
    gpus = torch.cuda.device_count() if has_gpu else 0
    architectures = sorted({architecture_of(index) for index in range(gpus)})
    if len({nearest_generation(name).name for name in architectures}) > 1:
        raise UsageError(
            f"a run is for one GPU generation, but {' and '.join(architectures)} are visible: "
            "choose with CUDA_VISIBLE_DEVICES"
        )
    versions = {name: library_version(name) for name in ("triton", *libraries)}
    versions["commit"] = os.environ.get("GITHUB_SHA", "")[:12]
    return Environment(
        device="cuda" if gpus else "cpu",
        device_name=torch.cuda.get_device_name(0) if gpus else _processor(),
        generation=nearest_generation(architectures[0]).name if gpus else CPU.name,
        undeclared=next((name for name in architectures if not declared_generation(name)), None),
        gpus=gpus,
        cuda=(torch.version.hip or torch.version.cuda) if gpus else None,
        python=platform.python_version(),
        platform=f"{platform.system()} {platform.machine()}",
        versions={"quantcheck": __version__, "torch": str(torch.__version__)}
        | {name: version for name, version in versions.items() if version},
    )


def require_device(environment: Environment, wanted: str) -> None:
    if wanted.lower() in ("cuda", "gpu"):
        met = environment.device == "cuda"
    elif environment.undeclared:
        met = plain_name(wanted) == environment.undeclared
    else:
        met = find_generation(wanted).name == environment.generation
    if not met:
        found = f"{environment.device_name} ({environment.undeclared or environment.generation})"
        raise UsageError(
            f"--require-device {wanted}: torch {environment.versions['torch']} finds "
            + (found if environment.gpus else "no GPU")
        )


def library_version(name: str) -> str | None:
    """Of a distribution, or else of a module that is already imported."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        version = getattr(sys.modules.get(name), "__version__", None)
        return None if version is None else str(version)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(models, platform.machine())
