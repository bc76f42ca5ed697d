"""Where a run's output goes: to the cell that is running, or, once detached, to the cell that started the run.

It remembers the end of what has gone through it, so that this can be shown again.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from nbddp._compat import kernel_shell

_MOST_KEPT, _LONGEST = 200, 20_000
Bundle = dict[str, Any]


class Outlet:
    def __init__(self, shell: Any) -> None:
        """`shell` is None where there is only a terminal."""
        self.shell = shell
        self._send: Any = None
        self._here: threading.Thread | None = None
        self._unsent: list[tuple[str, str]] = []
        #: Each is a stream's name and text; or a display's id and a list that holds its latest bundles.
        self._kept: deque[tuple[str, Any]] = deque(maxlen=_MOST_KEPT)

    def detach(self) -> None:
        if self.shell is not None:
            self.flush()
            self._send = kernel_shell.sender_to_this_cell(self.shell)

    @contextlib.contextmanager
    def here(self) -> Iterator[None]:
        """What this thread writes goes to the running cell all the same, as what belongs to a prompt must."""
        self._here = threading.current_thread()
        try:
            yield
        finally:
            self._here = None

    @property
    def _is_detached(self) -> bool:
        return self._send is not None and self._here is not threading.current_thread()

    def write(self, stream: str, text: str) -> None:
        self._kept.append((stream, text[-_LONGEST:]))
        if self._is_detached:
            self._unsent.append((stream, text))
        else:
            getattr(sys, stream).write(text)

    def flush(self, *streams: str) -> None:
        if not self._is_detached:
            for stream in streams:
                getattr(sys, stream).flush()
            return
        unsent, self._unsent = self._unsent, []
        for stream in dict.fromkeys(name for name, _ in unsent):
            self._send("stream", {"name": stream, "text": "".join(text for name, text in unsent if name == stream)})

    def publish(self, data: Bundle, metadata: Bundle, display_id: str, update: bool = False, keep: bool = True) -> None:
        if keep and update:
            for slot in (bundles for name, bundles in self._kept if name == display_id):
                slot[:] = data, metadata
        elif keep:
            self._kept.append((display_id, [data, metadata]))
        transient = {"display_id": display_id} if display_id else {}
        if self._is_detached:
            self.flush()
            content = {"data": data, "metadata": metadata, "transient": transient}
            self._send("update_display_data" if update else "display_data", content)
        else:
            self.shell.display_pub.publish(data, metadata, transient=transient or None, update=update)

    def clear(self, wait: bool = False) -> None:
        self._kept.clear()
        if self._is_detached:
            self.flush()
            self._send("clear_output", {"wait": wait})
        else:
            self.shell.display_pub.clear_output(wait=wait)

    def show_error(self, error: BaseException) -> None:
        """For a run that has no cell to raise it in."""
        if self._is_detached:
            self.flush()
            self._send("error", {"ename": type(error).__name__, "evalue": str(error), "traceback": lines_of(error)})
        else:
            print("\n".join(lines_of(error)), file=sys.stderr, flush=True)

    def last_lines(self, count: int) -> list[str]:
        return "".join(text for _, text in self._kept if isinstance(text, str)).splitlines()[-count:]

    def replay(self) -> None:
        """In the cell that is running."""
        if len(self._kept) == _MOST_KEPT:
            print("[...] `%ddp log RANK` has all that a rank has printed.")
        for name, content in list(self._kept):
            if isinstance(content, str):
                print(content, end="", file=getattr(sys, name), flush=True)
            else:
                self.shell.display_pub.publish(*content)


def lines_of(error: BaseException) -> list[str]:
    render = getattr(error, "_render_traceback_", None)
    return list(render()) if render else [f"{type(error).__name__}: {error}"]
