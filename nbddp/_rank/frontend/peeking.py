"""Copies a variable for `nbddp.peek` while the cell's code runs. The copy is never of half an optimizer's step.

The main thread makes it, wherever it is, so that nothing changes meanwhile. If that thread is blocked, another does,
and the main thread waits before its next step.
"""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbddp._compat.pytorch import cuda
from nbddp._compat.pytorch.optim import is_updating
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File, Link
from nbddp._rank.frontend import tracebacks
from nbddp._rank.frontend.console import Console

#: A main thread that has run no signal handler for this long is taken to be blocked.
_TO_ANSWER = 0.5
Handler = Callable[[Any], None]


class Peeking:
    def __init__(
        self,
        link: Link,
        console: Console,
        on_main_thread: Callable[[Handler], None],
        pack: Callable[[str, int], tuple[bytes, dict[int, File]]],
    ) -> None:
        self._link, self._console, self._on_main_thread, self._pack = link, console, on_main_thread, pack
        self._copying = threading.Lock()
        self._wanted: list[m.Peek] = []

    @contextlib.contextmanager
    def between_steps(self) -> Iterator[None]:
        def before_step(*_: Any) -> None:
            if self._wanted and not torch.compiler.is_compiling():
                self._serve(wait=True)

        with register_optimizer_step_pre_hook(before_step):
            yield

    def begin(self, order: m.Peek) -> None:
        """From the channel's thread."""
        threading.Thread(target=self._see_to, args=(order,), name="nbddp-peek", daemon=True).start()

    def _see_to(self, order: m.Peek) -> None:
        console, main = self._console, threading.main_thread().ident or 0
        while console.cell < order.cell or console.state == "receiving":
            time.sleep(0.01)
        self._wanted.append(order)
        answered = time.monotonic()

        def on_main_thread(frame: Any) -> None:
            nonlocal answered
            answered = time.monotonic()
            if not is_updating(frame) and console.state != "returning":
                self._serve(wait=False)

        while order in self._wanted:
            if time.monotonic() - answered < _TO_ANSWER:
                self._on_main_thread(on_main_thread)
            elif not is_updating(sys._current_frames()[main]) and console.state != "returning":
                cuda.make_current()
                self._serve(wait=False)
                answered = time.monotonic()
            time.sleep(0.02)

    @torch.compiler.disable  # type: ignore[untyped-decorator,unused-ignore]
    def _serve(self, wait: bool) -> None:
        if not self._copying.acquire(wait):
            return
        try:
            with cuda.looking() as allowed:
                while self._wanted and (allowed or not cuda.on_gpu()):
                    self._answer(self._wanted[0])
                    del self._wanted[0]
        finally:
            self._copying.release()

    def _answer(self, order: m.Peek) -> None:
        """Its number is no cell's, so that a run's loop passes it by."""
        returned, files = m.Returned(-order.first_segment), dict[int, File]()
        try:
            returned.changes, files = self._pack(order.name, order.first_segment)
        except Exception as error:  # the cell's own code must not get it
            returned.failure = tracebacks.failure_of(error)
        returned.segments = sorted(files)
        self._link.send(returned, [files[number] for number in returned.segments])
