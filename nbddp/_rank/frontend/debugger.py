"""pdb on a rank, with its prompt in the notebook. The kernel decides which rank gets a prompt at a breakpoint.

Stepping never leads into nbddp, and no breakpoint or trace function outlives its cell.
"""

from __future__ import annotations

import bdb
import pdb
import re
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from nbddp._compat import interpreter
from nbddp._compat.pytorch.distributed import c10d
from nbddp._objects.origins import is_library_file
from nbddp._protocol import messages as m
from nbddp._rank.frontend.console import Console, NoInput
from nbddp._training import pytrees


class _Terminal:
    """Stands in for pdb's stdin and stdout. What pdb prints goes with its next prompt, whatever `--show` says."""

    encoding = "utf-8"

    def __init__(self, console: Console, need: Callable[[list[str]], None]) -> None:
        self._console, self._need = console, need
        self._text = self.digest = ""
        self.depth = 0

    def write(self, text: str) -> int:
        self._text = (self._text + text)[-200_000:]
        return len(text)

    def flush(self) -> None:
        pass

    def isatty(self) -> bool:
        return False

    def readline(self) -> str:
        text, _, prompt = self._text.rpartition("\n")
        self._text = ""
        try:
            line = self._console.ask(prompt, "debugger", text, self.digest, self.depth)
        except NoInput:
            return "continue\n"
        self._need(re.findall(r"[^\W\d]\w*", line))  # the user may ask about variables that the cell never reads
        return line + "\n"

    def send_rest(self, is_stepping: bool) -> None:
        self._console.send(
            m.Ask(self._console.cell, "", "text", m.printable(self._text.strip()), is_stepping=is_stepping)
        )
        self._text = ""


class _Pdb(pdb.Pdb):
    def __init__(self, terminal: Any = None, stdin: Any = None, stdout: Any = None, **options: Any) -> None:
        self._terminal = stdin or terminal
        super().__init__(stdin=self._terminal, stdout=self._terminal, nosigint=True, readrc=False, skip=["nbddp.*"])
        self.use_rawinput = False

    def get_stack(self, f: FrameType | None, t: TracebackType | None) -> tuple[list[tuple[FrameType, int]], int]:
        """Leave out the frames that run the cell."""
        stack, index = super().get_stack(f, t)
        first = next((i for i, (frame, _) in enumerate(stack) if not is_library_file(frame.f_code.co_filename)), 0)
        first = min(first, index)
        return stack[first:], index - first

    def stop_here(self, frame: FrameType) -> bool:
        """Stepping past the cell's last line must not lead into nbddp or what it calls."""
        caller: FrameType | None = frame
        while caller is not None and is_library_file(caller.f_code.co_filename):
            caller = caller.f_back
        return caller is not None and super().stop_here(frame)

    def cmdloop(self, intro: Any = None) -> None:
        try:
            self._terminal.depth = 0
            super().cmdloop(intro)
        finally:
            self._terminal.send_rest(is_stepping=self.stoplineno != -1 or self.stopframe is not self.botframe)

    def postcmd(self, stop: bool, line: str) -> bool:
        self._terminal.depth = len(self.stack) - 1 - self.curindex
        return stop

    def do_nbddp_show(self, argument: str) -> None:
        """What `ranks EXPR` asks of each rank."""
        depth, _, expression = argument.partition(" ")
        index = max(len(self.stack) - 1 - int(depth), 0)
        frame = self.stack[index][0]
        own = getattr(self, "curframe_locals", frame.f_locals) if index == self.curindex else frame.f_locals
        try:
            value = eval(expression, {**frame.f_globals, **own})
            text = repr(value)
            # Equal texts may hide unequal elements, and equal tensors name different GPUs.
            digest = pytrees.fingerprint([value, re.sub(r"cuda:\d+", "", text)])
        except Exception as error:  # as pdb's own `p` does
            text = digest = f"*** {type(error).__name__}: {error}"
        self._terminal.digest, self.lastcmd = m.printable(digest), ""
        self.message(text)

    def set_quit(self) -> None:
        super().set_quit()
        raise Quit

    def do_quit(self, arg: str) -> bool:
        self.set_quit()
        return True

    do_q = do_exit = do_EOF = do_quit


class Quit(BaseException):
    """The user left the debugger. Not an `Exception`, so that no handler in the training loop swallows it."""


class Debugger:
    def __init__(self, console: Console, rank: int, need: Callable[[list[str]], None]) -> None:
        self._console, self._rank = console, rank
        self._terminal = _Terminal(console, need)
        self._pdb: _Pdb | None = None
        self._visits: Counter[str] = Counter()
        #: The breakpoints that this rank passes by in this cell. The empty place stands for all.
        self.passable: set[str] = set()

    def install(self) -> None:
        def set_trace(*_: Any, header: str | None = None, **__: Any) -> None:
            self._stop(sys._getframe(1), chosen=False, header=header)

        def breakpoint(rank: int = 0, skip: int = 0, timeout_s: int = 0) -> None:
            """`torch.distributed.breakpoint`, with its prompt in the notebook."""
            place = _place(sys._getframe(1))
            self._visits[place] += 1
            if rank == self._rank and self._visits[place] > skip:
                self._stop(sys._getframe(1), chosen=True)

        interpreter.replace_set_trace(set_trace)
        c10d.replace_breakpoint(breakpoint)

    def reset(self) -> None:
        if self._pdb is not None:
            sys.settrace(None)
            self._pdb.clear_all_breaks()
            self._pdb.forget()
        self._pdb = None
        self._visits.clear()

    def _stop(self, frame: FrameType, chosen: bool, header: str | None = None) -> None:
        place = _place(frame)
        if not self._console.connected:
            print("breakpoint() is passed by in a loader worker. Use num_workers=0 to stop here.", file=sys.stderr)
        elif "" not in self.passable and (chosen or place not in self.passable):
            verdict = self._console.request(m.AtBreakpoint(self._console.cell, place, chosen), debugging=True)
            if verdict.text is not None:
                self._pdb = self._pdb or _Pdb(self._terminal)
                self._terminal.write(f"{header}\n" if header else "")
                self._pdb.set_trace(frame)

    def post_mortem(self, traceback: TracebackType) -> None:
        debugger = _Pdb(self._terminal)
        debugger.reset()
        try:
            debugger.interaction(None, traceback)
        except (Quit, bdb.BdbQuit):
            pass
        finally:
            debugger.forget()
            sys.settrace(None)


def _place(frame: FrameType) -> str:
    return m.printable(f"{frame.f_code.co_filename}:{frame.f_lineno}")
