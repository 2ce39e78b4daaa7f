"""`./nox -s gpu_matrix` is the main job. Arguments after `--` go to `quantcheck run`."""

import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

import nox

nox.options.sessions = ["tests", "lint"]

_ROOT = Path(__file__).parent.absolute()
# One environment for every session, since torch can take gigabytes.
_ENVIRONMENT = _ROOT / ".nox" / "quantcheck"
_OWN_PYTHON = "python3"
_PYTEST = shlex.split("-m pytest -n logical --maxprocesses=8 --dist=worksteal --durations=20")
_COMPATIBLE = ("2.11.0", "2.16.0")
# For a build of torch that brings none. `pins` checks that it is the public build's choice.
_SPARE_TRITON = "triton==3.7.1"
_LIST_INSTALLED = (
    "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
)
_IMPORTED = (
    "click, jinja2, matplotlib.pyplot, pandas, pytest, rich.progress, xdist, torchao.float8, "
    "torch._inductor.compile_fx, torch._inductor.codegen.cpp, torch._inductor.fx_passes.post_grad"
)
_LIBRARIES = {
    "vllm": "vllm==0.36.0",
    "sglang": "sglang==1.0.1",
    "compressed_tensors": "compressed-tensors==0.21.0",
    "modelopt": "nvidia-modelopt==0.49.0",
    "quanto": "optimum-quanto==0.2.7",
    "torchtitan": "torchtitan==0.4.0",
}
# Of their dependencies, those that their imports reach.
_FOR_LIBRARIES = (
    *("aiohttp", "apache-tvm-ffi", "cachetools", "cbor2", "llguidance<1.8", "loguru"),
    *("meteorjson<4", "ninja", "nvidia-ml-py", "omegaconf", "prometheus_client", "psutil"),
    *("pulp<4", "py-cpuinfo", "pybase64", "pydantic", "pyzmq", "requests", "scipy"),
    *("spmd_types==0.3.1", "torch_remat==0.2.2", "transformers>=5", "uvloop"),
)
_FOR_AUDITS = (_LIBRARIES["compressed_tensors"], _LIBRARIES["quanto"], "transformers>=5")
_GRAMMAR = "xgrammar==0.2.9"  # vLLM imports it too, and it would choose the Triton
# Its Linear compiles only from torch 2.14 on, and in FP8 not on 2.16.
_ENGINE, _ENGINE_TORCH = "transformer-engine==2.22.0", "torch==2.14.1"
_FOR_ENGINE = ("einops", "nvdlfw-inspect", "onnx", "onnxscript", "pydantic")
# Each module and recipe, and each known fault. The quick tier would miss most of those faults.
_ENGINE_CELLS = (
    "linear/bf16/eager/static/none/frozen_weight",
    "linear/bf16/aot_eager/static/none/base",
    "linear/fp8_current/eager/static/none/base",
    "linear/fp8_current/default/dynamic/none/base",
    "linear/fp8_current/reduce-overhead/static/none/no_bias",
    "linear/fp8_current/aot_eager/static/none/activation_checkpoint",
    "linear/fp8_current/aot_eager/static/none/fp8_weights",
    "linear/fp8_current/aot_eager/static/delayed_wgrad/base",
    "linear/fp8_current/aot_eager/static/fp8_output/base",
    "linear/fp8_current/aot_eager/static/fuse_wgrad_accumulation/base",
    "linear/fp8_delayed/eager/static/none/activation_checkpoint",
    "linear/fp8_delayed/eager/static/none/weight_caching",
    "linear/fp8_delayed/aot_eager/static/none/base",
    "linear/fp8_delayed/aot_eager/static/none/fp8_weights",
    "layernorm_linear/bf16/aot_eager/static/none/rmsnorm",
    "layernorm_linear/fp8_current/aot_eager/static/fsdp_group/base",
    "layernorm_linear/fp8_delayed/eager/static/none/zero_centered_gamma",
    "layernorm_mlp/bf16/eager/static/none/frozen_weight",
    "layernorm_mlp/fp8_current/eager/static/checkpoint/base",
    "layernorm_mlp/fp8_current/eager/static/fsdp_group/base",
    "layernorm_mlp/fp8_delayed/eager/static/none/swiglu",
    "grouped_linear/bf16/eager/static/none/frozen_weight",
    "grouped_linear/fp8_current/eager/static/delayed_wgrad/base",
    "grouped_linear/fp8_current/aot_eager/static/output_buffers/base",
    "grouped_linear/fp8_delayed/eager/static/none/no_input_grad",
)
_SELECTING = "--(tier|cell|op|recipe|mode|shapes|fallback|variant)"
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # the last is that of WSL
_HAS_TRITON = "import importlib.util as u; print(u.find_spec('triton') is not None)"


@nox.session(python=False)
def gpu_matrix(session: nox.Session) -> None:
    """Judge the subjects on this machine's GPUs or, if it has none, its CPU, and build the site."""
    python = _prepare(session, dev=False)
    # Without a GPU, the quick tier interprets and simulates for an hour or more.
    usual = [] if any(map(os.path.exists, _GPU_DEVICES)) else ["--tier=smoke"]
    command = [python, "-m", "quantcheck", "run", "--dashboard", *(session.posargs or usual)]
    launcher = shlex.quote(f"{os.path.relpath(_ROOT, session.invoked_from)}/nox") + " -s gpu_matrix"
    environment = {
        "QUANTCHECK_COMMAND": launcher + (" --no-venv --" if python == _OWN_PYTHON else " --"),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")])),
    }
    with session.chdir(session.invoked_from):
        if not (session._runner.manifest._queue or session._runner.global_config.install_only):
            # Taking nox's place keeps the exit status, the last line and signals the run's own.
            os.execvpe(python, command, os.environ | environment)
        session.run(*command, env=environment)


@nox.session(python=False)
def tests(session: nox.Session) -> None:
    """The project's own tests, but for the slow ones. Arguments after `--` go to pytest."""
    session.run(_prepare(session, dev=True), *_PYTEST, *session.posargs)


@nox.session(python=False)
def slow_tests(session: nox.Session) -> None:
    """The rest: whole cells under Inductor, long searches and most mutants."""
    session.run(_prepare(session, dev=True), *_PYTEST, "-m", "slow", *session.posargs)


@nox.session(python=False)
def browser(session: nox.Session) -> None:
    """The dashboard in a real Chromium: the one on PATH, or in CHROMIUM."""
    session.run(_prepare(session, dev=True), "-m", "pytest", "suites/browser", *session.posargs)


@nox.session(python=False)
def slurm(session: nox.Session) -> None:
    """`quantcheck submit` on a private one-node Slurm. Needs slurmctld, slurmd and slurm-client."""
    session.run(_prepare(session, dev=True), "-m", "pytest", "suites/slurm", *session.posargs)


@nox.session(python=False)
@nox.parametrize("torch", _COMPATIBLE, ids=_COMPATIBLE)
def compat(session: nox.Session, torch: str) -> None:
    """The tests and the quick tier on the oldest and the newest torch. About 5 GB for each."""
    folder = _ENVIRONMENT.with_name(f"torch-{torch}")
    python = _install(session, folder, [f"torch=={torch}", *_requirements(dev=True)], "dev")
    session.run(python, *_PYTEST, "-m", "slow or not slow", *session.posargs)
    session.run(python, "-m", "quantcheck", "run", "--no-bench", "--out", folder / "quick")


@nox.session(python=False)
def libraries(session: nox.Session) -> None:
    """Judge vLLM and five more libraries. Arguments after `--` go to `quantcheck run`."""
    folder, wheels = _ENVIRONMENT.with_name("libraries"), [*_LIBRARIES.values(), _GRAMMAR]
    wanted = ["-c", "constraints.txt", *_requirements(dev=False), *_FOR_LIBRARIES]
    python = _install(session, folder, wanted, "run")
    # Their other dependencies are gigabytes of CUDA code, and would replace torch.
    session.run(python, "-m", "pip", "install", "--no-compile", "--no-deps", *wheels, silent=True)
    is_chosen = any(each.startswith(("--subject", "--cell")) for each in session.posargs)
    subjects = () if is_chosen else (f"--subject={name}" for name in _LIBRARIES)
    session.run(
        *(python, "-m", "quantcheck", "run", "--no-bench", *subjects, *session.posargs),
        env={"PYTHONDONTWRITEBYTECODE": None},  # each cell imports thousands of files
    )


@nox.session(python=False)
def audits(session: nox.Session) -> None:
    """Audit real models under real libraries. Arguments after `--` go to `benchmarks.audits`."""
    wanted = ["-c", "constraints.txt", *_requirements(dev=False), *_FOR_AUDITS]
    python = _install(session, _ENVIRONMENT.with_name("audits"), wanted, "run")
    session.run(python, "-m", "benchmarks.audits", *session.posargs)


@nox.session(python=False)
def transformer_engine(session: nox.Session) -> None:
    """Check TransformerEngine's control flow over a stand-in. None of its kernels runs."""
    folder, subject = _ENVIRONMENT.with_name("transformer_engine"), "transformer_engine_stand_in"
    wanted = [_ENGINE_TORCH, _ENGINE, *_FOR_ENGINE, *_requirements(dev=False)]
    python = _install(session, folder, wanted, "run")
    environment = {
        "NVTE_PROJECT_BUILDING": "1",  # or it refuses to be imported without its compiled parts
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONWARNINGS": "ignore:Detected a PyTorch installation",
        "PYTHONDONTWRITEBYTECODE": None,
    }
    is_chosen = any(re.match(_SELECTING, each) for each in session.posargs)
    cells = () if is_chosen else (f"--cell={subject}/{cell}" for cell in _ENGINE_CELLS)
    session.run(
        *(python, "-m", "quantcheck", "run", "--no-bench", "--target=none", "--subject", subject),
        *(*cells, *session.posargs),
        env=environment,
    )


@nox.session(python=False)
def pins(session: nox.Session) -> None:
    """Resolve the pins against the public Linux wheels' metadata, whichever torch is here."""
    folder = _ENVIRONMENT.with_name("uv")
    if not (folder / "bin" / "uv").exists():
        session.run(_OWN_PYTHON, "-m", "venv", folder)
        session.run(folder / "bin" / "python", "-m", "pip", "install", "uv", silent=True)
    resolved = session.run(
        *(folder / "bin" / "uv", "pip", "compile", "pyproject.toml", "--all-extras"),
        *("--constraint=constraints.txt", "--python-platform=x86_64-manylinux_2_28"),
        f"--python={folder}",
        env={"UV_NATIVE_TLS": "1"},  # trust the certificates that pip does
        silent=True,
    )
    if (chosen := re.findall(r"(?m)^triton==\S+", str(resolved))) != [_SPARE_TRITON]:
        session.error(f"the pinned torch takes {chosen}, but noxfile.py has {_SPARE_TRITON}")


@nox.session(python=False)
def docs(session: nox.Session) -> None:
    """Build the manual into build/manual, strictly, and run the tutorial's commands."""
    python = _prepare(session, dev=True)
    session.run(python, "-m", "mkdocs", "build", "--strict", *session.posargs)
    session.run(python, "-m", "pytest", "-m", "slow", "suites/unit/test_tutorial.py")


@nox.session(python=False)
def lint(session: nox.Session) -> None:
    """ruff on everything, mypy on the source, and the import rules."""
    python = _prepare(session, dev=True)
    session.run(python, "-m", "ruff", "check")
    session.run(python, "-m", "ruff", "format", "--check")
    session.run(python, "-m", "mypy")
    session.run("lint-imports" if python == _OWN_PYTHON else _ENVIRONMENT / "bin/lint-imports")


def _prepare(session: nox.Session, *, dev: bool) -> str:
    """Install what is needed, and return the Python to use."""
    wanted = _requirements(dev=dev)
    if session._runner.global_config.force_venv_backend == "none":
        _add_what_is_missing(session, wanted)
        return _OWN_PYTHON
    arguments = ["-c", "constraints.txt", *wanted]
    return _install(session, _ENVIRONMENT, arguments, "dev" if dev else "run")


def _project() -> Any:
    return nox.project.load_toml("pyproject.toml")["project"]


def _requirements(*, dev: bool) -> list[str]:
    project = _project()
    return [*project["dependencies"], *(project["optional-dependencies"]["dev"] if dev else ())]


def _install(session: nox.Session, folder: Path, arguments: list[str], purpose: str) -> str:
    python, stamp = str(folder / "bin" / "python"), folder / f"{purpose}.installed"
    contents = repr((arguments, _SPARE_TRITON, (_ROOT / "constraints.txt").read_text()))
    if not stamp.exists() or stamp.read_text() != contents:
        session.run_install(_OWN_PYTHON, "-m", "venv", folder)
        # Most of torch's files are never imported, so compiling them all is wasted time.
        install = python, "-m", "pip", "install", "--no-compile"
        session.run_install(*install, *arguments, silent=True)
        # By the module, since ROCm's Triton is a distribution of another name.
        has_triton = "True" in str(
            session.run_install(python, "-c", _HAS_TRITON, silent=True, log=False)
        )
        if sys.platform == "linux" and not has_triton:
            session.run_install(*install, _SPARE_TRITON, silent=True)
        # Containers often set PYTHONDONTWRITEBYTECODE, and each process would then compile these.
        session.run_install(python, "-I", "-c", f"import {_IMPORTED}", silent=True, log=False)
        stamp.write_text(contents)
    return python


def _add_what_is_missing(session: nox.Session, wanted: list[str]) -> None:
    """Under `--no-venv`, what the container has stays as it is, its torch above all."""

    def name(requirement: str) -> str:
        return re.split("[<>=]", requirement)[0].lower().replace("_", "-")

    listed = session.run_install(_OWN_PYTHON, "-c", _LIST_INSTALLED, silent=True, log=False)
    # The first on the import path is the one in use.
    installed = {name(pin): pin for pin in reversed(str(listed).split())}
    if missing := [item for item in wanted if name(item) not in installed]:
        kept = [installed[each] for each in ("torch", "triton") if each in installed]
        # Offline this fails, and a run that does not select torchao can do without.
        session.run_install(
            _OWN_PYTHON, "-m", "pip", "install", *missing, *kept, success_codes=[0, 1]
        )
