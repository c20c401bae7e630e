"""An exception from a bot, as its author needs to see it."""

import asyncio
import sysconfig
from pathlib import Path
from traceback import FrameSummary, StackSummary, TracebackException

import polybus
from polybus.runtime.bus.connection import Unavailable
from polybus.wire.errors import NOT_READY, RequestError

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_NOT_THE_BOTS = (*map(Path, polybus.__path__), Path(asyncio.__file__).parent, _STANDARD_LIBRARY / "contextlib.py")


def is_cluster_away(error: BaseException) -> bool:
    """Whether it says only that NATS or a service does not answer yet."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cluster_away, error.exceptions))
    return isinstance(error, Unavailable) or (isinstance(error, RequestError) and error.code == NOT_READY)


def is_from_file(error: BaseException, file: Path) -> bool:
    """Whether it was raised in the file's code or passed through it, or is a syntax error."""
    frames = TracebackException.from_exception(error, lookup_lines=False).stack
    return isinstance(error, SyntaxError) or any(Path(frame.filename) == file for frame in frames)


def format_traceback(error: BaseException) -> str:
    """Without the frames of polybus and asyncio, and with the code of a `RequestError`."""
    report = TracebackException.from_exception(error)
    _keep_own_frames(report)
    text = "".join(report.format()).rstrip()
    if isinstance(first := _first_of(error), RequestError):
        text += f"\nThe request was refused with the code {first.code}."
    return text


def summarise(error: BaseException, file: Path) -> str:
    """Its type, its last place in the folder of the bot's `file`, and its message."""
    error = _first_of(error)
    kind = f"RequestError {error.code}" if isinstance(error, RequestError) else type(error).__name__
    frames = [frame for frame in TracebackException.from_exception(error).stack if _is_own(frame)]
    nearby = [frame for frame in frames if Path(frame.filename).parent == file.parent] or frames
    place = f" at {Path(nearby[-1].filename).name}:{nearby[-1].lineno}" if nearby else ""
    return f"{kind}{place}: {error}".removesuffix(": ")


def _first_of(error: BaseException) -> BaseException:
    return _first_of(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _keep_own_frames(report: TracebackException) -> None:
    report.stack = StackSummary.from_list([frame for frame in report.stack if _is_own(frame)])
    for other in (report.__cause__, report.__context__, *(report.exceptions or ())):
        if other:
            _keep_own_frames(other)


def _is_own(frame: FrameSummary) -> bool:
    path = Path(frame.filename)
    return not frame.filename.startswith("<frozen ") and not any(map(path.is_relative_to, _NOT_THE_BOTS))
