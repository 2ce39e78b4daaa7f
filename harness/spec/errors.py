"""The exceptions that cross the harness's boundary, and how others are worded."""

import difflib
import itertools
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

_MESSAGE_LINES = 6
_LINE_LENGTH = 300
_CHOICES_SHOWN = 24
_ADVICE = ("  Hint:", "from user code:")

LAST_WORDS = 8  # lines
TIMED_OUT = "Timeout ("  # as faulthandler's dump begins


class UsageError(Exception):
    """Bad usage or input. The command line prints its message, and exits with 2.

    Examples:
        ```python
        with pytest.raises(quantcheck.UsageError, match="unknown op"):
            quantcheck.assert_conforms("mylib_subject.py", op="liner")
        ```
    """


class Unsupported(Exception):  # noqa: N818  (a pinned name)
    """Raise it in a builder or a call to skip the cell. Its argument is the reason.

    Examples:
        ```python
        if case.device.type == "cpu":
            raise quantcheck.Unsupported("the kernel needs CUDA")
        ```
    """


def unknown(kind: str, value: object, choices: Iterable[str]) -> UsageError:
    names = list(choices)
    close = difflib.get_close_matches(str(value).lower(), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    shown = ", ".join(names[:_CHOICES_SHOWN]) + ", and more" * (len(names) > _CHOICES_SHOWN)
    choose = f"Choose from: {shown}." if names else "There is none."
    return UsageError(f"unknown {kind} {value!r}.{hint} {choose}")


def describe(error: BaseException) -> str:
    """The exception in a few lines, with the last place outside torch that it came through."""
    lines = [line.rstrip() for line in str(error).splitlines() if line.strip()]
    lines = [line for line in lines if not line.startswith("Set TORCHDYNAMO_VERBOSE")]
    # Dynamo's hints are general, and many. Its `real_stack` is that of the code being traced.
    if traced := getattr(error, "real_stack", None):
        lines = list(itertools.takewhile(lambda line: not line.startswith(_ADVICE), lines))
    # A C++ compiler's complaint comes after pages of its command line.
    lines = lines[:1] + ([line for line in lines[1:] if "error:" in line][:1] or lines[1:])
    message = "\n".join(line[:_LINE_LENGTH] for line in lines[:_MESSAGE_LINES])
    cause = _root_cause(error)
    if (words := str(cause).strip().partition("\n")[0][:_LINE_LENGTH]) not in message:
        message += f"\ncaused by {type(cause).__name__}: {words}"
    place = subject_frame([*traceback.extract_tb(error.__traceback__), *(traced or ())])
    return shorten_paths(f"{type(error).__name__}: {message}" + (f"\nat {place}" if place else ""))


def _root_cause(error: BaseException) -> BaseException:
    """A compiler wraps the subject's own error in a long one of its own."""
    seen = [error]
    while (inner := seen[-1].__cause__ or seen[-1].__context__) and inner not in seen:
        seen.append(inner)
    return seen[-1] if type(error).__module__.startswith(("torch.", "triton.")) else error


def subject_frame(stack: Iterable[traceback.FrameSummary]) -> str | None:
    """The innermost frame that belongs to neither Python, torch, Triton nor the harness."""
    ours = [str(Path(__file__).parents[1]), str(Path(traceback.__file__).parent / "unittest")]
    for library in {"torch", "triton", "numpy"} & sys.modules.keys():
        ours.extend(sys.modules[library].__path__)
    prefixes = (*(folder + "/" for folder in ours), "<")
    standard_library = Path(traceback.__file__).parent
    for frame in reversed(list(stack)):
        if frame.filename.startswith(prefixes):
            continue
        if Path(frame.filename).parent != standard_library:
            return shorten_paths(f"{frame.filename}:{frame.lineno}: {frame.line}")
    return None


def calling_line(below: str) -> str | None:
    """The subject's line that is running. Frames above the function `below` are not its own."""
    stack = traceback.extract_stack()
    start = max((index for index, frame in enumerate(stack) if frame.name == below), default=0)
    return subject_frame(stack[start:])


def shorten_paths(text: str, also: Iterable[str] = ()) -> str:
    """Paths relative to the import path, so that results read the same on every machine."""
    for folder in sorted(filter(None, [*sys.path, *also]), key=len, reverse=True):
        if len(folder) > 1:
            text = text.replace(folder.rstrip("/") + "/", "")
    return re.sub(r"/\S+/inductor/", "<cache>/", text)


def innermost_frames(log: str, folders: Iterable[str] = ()) -> str:
    """From faulthandler's dump: its headline, and the innermost frames of the cell's thread."""
    headline, *rest = log.splitlines() or [""]
    threads = "\n".join(rest).split("\n\n")
    own = next(
        (thread for thread in threads if re.search("(run|simulate)_cell", thread)), threads[0]
    )
    frames = [
        line for line in own.splitlines() if not line.lower().startswith(("thread", "current"))
    ]
    lines = [*([] if headline.startswith(TIMED_OUT) else [headline]), *frames[:LAST_WORDS]]
    return shorten_paths("\n".join(lines), folders)
