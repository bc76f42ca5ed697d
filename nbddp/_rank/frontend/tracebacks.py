"""A rank's exceptions and stacks as data of bounded size, with the user's frames alone. No exception is pickled."""

from __future__ import annotations

import linecache
import re
import traceback
from collections.abc import Iterable
from types import FrameType

from torch.nn.parallel import DistributedDataParallel

from nbddp._objects.origins import is_library_file
from nbddp._protocol.messages import Failure, Frame, printable

_MOST_FRAMES = 12
_LONGEST_TEXT = 20_000


def _user_frames(stack: Iterable[tuple[FrameType, int | None]]) -> list[Frame]:
    places = [(f.f_code.co_filename, line or 0, f.f_code.co_name) for f, line in stack]
    places = [place for place in places if not is_library_file(place[0])]
    if len(places) > _MOST_FRAMES:  # runaway recursion
        places[_MOST_FRAMES // 2 : -_MOST_FRAMES // 2] = []
    return [Frame(printable(file), line, function, _context(file, line)) for file, line, function in places]


def _context(file: str, line: int) -> tuple[tuple[int, str], ...]:
    lines = linecache.getlines(file)
    numbers = range(max(line - 2, 1), min(line + 1, len(lines)) + 1)
    return tuple((number, printable(lines[number - 1].rstrip()[:300])) for number in numbers)


def line_of(frame: FrameType) -> Frame:
    return _user_frames([(frame, frame.f_lineno)])[0]


def stack_of(frame: FrameType) -> list[Frame]:
    return _user_frames(reversed(list(traceback.walk_stack(frame))))


def failure_of(error: BaseException, depth: int = 0) -> Failure:
    try:
        text = str(error)
    except Exception:  # the user's `__str__` may raise anything
        text = "<its message cannot be printed>"
    members = getattr(error, "exceptions", ()) if "ExceptionGroup" in type(error).__name__ else ()
    text = "\n".join([text, *map(str, getattr(error, "__notes__", ())), *(f"  {member!r}" for member in members)])
    if len(text) > _LONGEST_TEXT:
        text = f"{text[: _LONGEST_TEXT // 2]} [...] {text[-_LONGEST_TEXT // 2 :]}"
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return Failure(
        type(error).__name__,
        printable(text),
        _user_frames(traceback.walk_tb(error.__traceback__)),
        failure_of(cause, depth + 1) if cause is not None and depth < 3 else None,
        error.__cause__ is not None,
        _unused_parameters(error, text),
    )


def _unused_parameters(error: BaseException, text: str) -> str:
    """DDP gives their indices, and only the rank can turn those into names."""
    indices = re.search(r"Parameter indices which did not receive grad for rank \d+:([\d ]+)", text)
    if indices is None:
        return ""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    wrapper = next((owner for owner in owners if isinstance(owner, DistributedDataParallel)), None)
    if wrapper is None:
        return ""
    ignored = wrapper.parameters_to_ignore
    names = [name for name, p in wrapper.module.named_parameters() if p.requires_grad and name not in ignored]
    unused = [names[index] for index in map(int, indices[1].split()) if index < len(names)]
    return ", ".join(unused[:20]) + (f" and {len(unused) - 20} more" if len(unused) > 20 else "")
