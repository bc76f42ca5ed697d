"""The switch of the `nbddp` logger, and its file. Runs in every process.

While the log is off no debug record is made, whatever the root logger's level is. While it is on, none reaches the
root logger's handlers. Either way, a user's `logging.basicConfig` puts none of nbddp's lines in their cells.
"""

from __future__ import annotations

import functools
import logging
import os
import platform
from collections.abc import Callable

from nbddp._errors import NbddpError

#: Names the file for a process that has no `%config`, and is the default of `log_file` for one that has.
_VARIABLE = "NBDDP_LOG_FILE"
_LINE = "%(asctime)s %(node)s %(role)s pid %(process)d %(name)s: %(message)s"

logger = logging.getLogger("nbddp")


class _Handler(logging.Handler):
    deliver: Callable[[logging.LogRecord], object] | None = None

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the usual lock: a rank's main thread may be abandoned anywhere, and would then hold it for good."""
        try:
            if deliver := self.deliver:
                deliver(record)
        except OSError:  # a full disk or a lost supervisor must not stop the training
            pass
        except Exception:
            self.handleError(record)
        return True


_handler = _Handler()


def is_on() -> bool:
    return _handler.deliver is not None


def send_to(deliver: Callable[[logging.LogRecord], object] | None) -> None:
    """Switch the log on, or with None, off. Any thread may call `deliver`, so it must write a record in one piece."""
    _handler.deliver = deliver
    logger.setLevel(logging.DEBUG if deliver else logging.WARNING)
    logger.propagate = deliver is None


def write_to(path: str | None, role: str = "kernel") -> None:
    """Append to this file from now on; with none, switch the log off. A bad path raises and changes nothing."""
    if not path:
        return send_to(None)
    formatter = logging.Formatter(_LINE, defaults={"node": platform.node(), "role": role})
    try:
        file = os.path.abspath(os.path.expanduser(path))
        _append(file, "")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise NbddpError(
            f"The debug log cannot be written to {path!r}: {reason}. Give `log_file` or {_VARIABLE} the path of a file "
            "in a folder that you can write to."
        ) from None
    send_to(lambda record: _append(file, formatter.format(record) + "\n"))
    logger.debug("the log is on; Python %s, %s %s", platform.python_version(), platform.system(), platform.release())


@functools.cache
def follow_environment(role: str = "kernel") -> str | None:
    """Returns the path. Only the first call acts, so that the doctor's own settings do not undo a `%config`."""
    if path := os.environ.get(_VARIABLE):
        write_to(path, role)
    return path


def _append(file: str, text: str) -> None:
    """In one write, so that the lines of a script's ranks do not mix."""
    with open(file, "ab", buffering=0) as opened:
        opened.write(text.encode(errors="backslashreplace"))


logger.addHandler(_handler)
send_to(None)
