"""Telling an error that a stand-in for a GPU caused from one that the GPU would raise too."""

import ast
import linecache
import re
import traceback

_NO_GPU = (
    r"no NVIDIA driver|CUDA driver|No (CUDA|HIP) GPUs|not (compiled|linked) with .*(CUDA|cuda)"
    r"|libcuda\.so|libamdhip|0 active drivers|hasPrimaryContext|accelerator device|pin_memory"
    r"|pinned memory|dummy base class|'torch\._C' has no attribute '_cuda|CUDA without ATen_cuda"
    r"|CUDA_HOME environment variable is not set"
    r"|re-initialize CUDA|'_?Absent(Driver|Gpu)' object has no attribute"
)
_ASKS_THE_CARD = "_get_cuda_arch_flags"
MIXED_DEVICES = r"expected device|same device"
# What torch cannot do on meta tensors, and the questions that they answer unlike a GPU's.
_META_LACKS = (
    r"(?i:(?<!device=')\bmeta\b)|data-(in)?dependent|autocast|unsupported scalarType"
    # While tracing, `torch.tensor` gives a fake tensor on every device but this one.
    r"|convert all Tensors to FakeTensors.*\btensor\(\.\.\., device='meta'"
)
_META_MISLEADS = r"""\.type\b|(?i:avail|has_triton)|\bis_(cpu|meta)\b|['"]cuda\b"""
# The same for a simulation, which has no compiled CUDA code, and no tensors that are on the host.
_SIMULATION_LACKS = (
    r"cpu backend doesn't support events|If capturable=True|"
    r"from the 'CPU' backend|'_OpNamespace' .* no attribute|not implemented for '(?!Float[48])"
    r"""|"(cat|copy|fill|flip|gather|index|scatter)\w*" not implemented"""  # CUDA only moves those
)
_SIMULATION_MISLEADS = r"""(?<!\.is_)(?i:avail)|\bis_(cpu|pinned)\b|['"]cpu\b"""
_COMPILED_CODE_REFUSES = r"(?i:\bcuda (tensor|device)|is_cuda)"


def is_limit_of_meta(error: BaseException, *, misled: bool = False) -> bool:
    """`misled` says that the subject has asked whether there is a GPU, and was told no."""
    error, no_driver = _cause(error)
    if no_driver:
        return True
    if isinstance(error, NameError | AttributeError) or re.search(MIXED_DEVICES, str(error)):
        return False
    conditions = _conditions_of_refusal(error)
    refuses = conditions is not None and (misled or re.search(_META_MISLEADS, " ".join(conditions)))
    return bool(refuses or re.search(_META_LACKS, str(error)))


def is_limit_of_simulation(error: BaseException) -> bool:
    """Or of this machine, which may lack a package that only the GPU's path imports."""
    error, no_driver = _cause(error)
    if isinstance(error, ModuleNotFoundError):  # a whole package, or an extension such as `._C`
        return bool(re.fullmatch(r"\w+|.*\._\w+", error.name or ""))
    if no_driver or re.search(_SIMULATION_LACKS, str(error)):
        return True
    if (conditions := _conditions_of_refusal(error)) is not None:
        return bool(re.search(_SIMULATION_MISLEADS, "".join(conditions[-1:])))
    return isinstance(error, RuntimeError) and bool(re.search(_COMPILED_CODE_REFUSES, str(error)))


def _cause(error: BaseException) -> tuple[BaseException, bool]:
    """With whether it wanted the driver. The compiler's own error would quote the whole graph."""
    chain = [error]
    while (inner := chain[-1].__cause__ or chain[-1].__context__) and inner not in chain:
        chain.append(inner)
    wrappers = "torch.", "quantcheck."
    error = next((e for e in chain if not type(e).__module__.startswith(wrappers)), chain[-1])
    # torch cannot build a CUDA extension without a card, whose generation it asks for.
    if any(frame.name == _ASKS_THE_CARD for frame in traceback.extract_tb(error.__traceback__)):
        return error, isinstance(error, IndexError)
    return error, not isinstance(error, NameError) and any(
        re.search(_NO_GPU, str(e)) for e in chain
    )


def _conditions_of_refusal(error: BaseException) -> list[str] | None:
    """The tests that led to an `assert` or a `raise`, outermost first. None for other errors."""
    if not (frames := traceback.extract_tb(error.__traceback__)):
        return None
    frame = frames[-1]
    try:
        tree = ast.parse("".join(linecache.getlines(frame.filename)))
    except SyntaxError:
        return None
    around = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.Assert | ast.Raise)
        and node.lineno <= (frame.lineno or 0) <= (node.end_lineno or 0)
    ]
    if all(isinstance(node, ast.If) for node in around):
        return None
    return [ast.unparse(node.test) for node in around if not isinstance(node, ast.Raise)]
