"""Turns a rank's raw output into whole lines, within a budget, and keeps all of it in a bounded log.

Runs in the supervisor. Nothing here waits, and nothing grows with the amount of output.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from pathlib import Path
from typing import Literal

from nbddp._protocol.conventions import LIVE_BAR
from nbddp._resources import in_words

Kind = Literal["stdout", "stderr", "bar", "bar_done"]

# For all shown ranks together. Jupyter's server drops output beyond 3 MB in 3 s, and browsers choke far sooner.
_BURST = 1_600_000
_BYTES_A_SECOND = 40_000
_LABEL = 14  # "[rank N] " and what JSON adds to a line
_LINE_START, _LINE_END = 48_000, 4_000
_TAIL_LINES, _TAIL_BYTES = 20, 8_000
_LOG_START, _LOG_PART = 1 << 20, 32 << 20
_LIVE = re.compile(re.escape(LIVE_BAR.encode()) + rb"([^\n]*)\n")
_CURSOR = re.compile(rb"\x1b\[[0-9?]*[ABKhl]")


class Log:
    """At most 65 MiB: the first MiB, and then the latest output in two parts that take turns."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._written = 0
        self._fd = self._open(path)
        self._room = _LOG_START + _LOG_PART

    @staticmethod
    def _open(path: Path) -> int:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the training
            if self._room < len(data):
                start = os.pread(self._fd, _LOG_START, 0)
                older = self.path.with_suffix(".older.log")
                self.path.replace(older)
                previous, self._fd = self._fd, self._open(self.path)
                os.close(previous)
                os.write(self._fd, start + f"\n[... the part before the following is in {older}]\n".encode())
                self._room = _LOG_PART
            self._room -= os.write(self._fd, data)
            self._written += len(data)

    def read(self, most: int) -> tuple[str, int]:
        """Its text, cut in the middle if it is longer than `most` bytes, and how many bytes that leaves out."""
        size = os.fstat(self._fd).st_size
        if size <= most:
            return os.pread(self._fd, size, 0).decode(errors="replace"), max(self._written - size, 0)
        start, end = os.pread(self._fd, most // 4, 0), os.pread(self._fd, most, size - most * 3 // 4)
        return b"\n[...]\n".join([start, end]).decode(errors="replace"), self._written - len(start) - len(end)


class RankOutput:
    def __init__(self, rank: int, log: Log) -> None:
        self.rank, self.log = rank, log
        #: The end of all that it has printed, to show if it dies.
        self.latest = b""
        self._partial: dict[Kind, bytes] = {"stdout": b"", "stderr": b""}
        #: How many bytes have been dropped from the middle of each unfinished line.
        self._cut: dict[Kind, int] = {"stdout": 0, "stderr": 0}
        self.begin(0)

    def begin(self, shared_by: int) -> None:
        """A cell begins. Its budget is shared by this many ranks; with none, output goes to the log alone."""
        self._share = 1 / shared_by if shared_by else 0
        self._budget, self._refilled = _BURST * self._share, time.monotonic()
        self._ready: list[tuple[Kind, bytes]] = []
        self._bar: bytes | None = None
        #: Once the budget is spent: the latest lines of each kind, held back until it has refilled.
        self._tails: dict[Kind, bytes] = {}
        self._left_out = 0
        self._partial = dict.fromkeys(self._partial, b"")

    def feed(self, stream: Kind, data: bytes) -> None:
        data = self._partial[stream] + data
        logged = len(self._partial[stream])
        bars = _LIVE.findall(data) if b"\x1e" in data else []
        if bars:
            self._bar, data = bars[-1], _LIVE.sub(b"", data)
        self.log.write(data[logged:])
        self.latest = (self.latest + data[logged:][-2000:])[-2000:]
        end = data.rfind(b"\n") + 1
        lines, rest = data[:end], data[end:]
        if lines:
            self._lines(stream, lines, ends_bar=not bars or b"\r" in data)
        if b"\r" in rest:
            drawn = _drawn(rest)
            self._bar = drawn or self._bar
            if rest.count(b"\r") > 1:  # only its latest form need be kept
                rest = b"\r" + drawn[-_LINE_END:] + (b"\r" if rest.endswith(b"\r") else b"")
        if len(rest) > _LINE_START + _LINE_END:
            self._cut[stream] += len(rest) - _LINE_START - _LINE_END
            rest = rest[:_LINE_START] + rest[-_LINE_END:]
        self._partial[stream] = rest

    def end_lines(self) -> None:
        """End any unfinished line, since something else is about to be shown."""
        for stream, rest in self._partial.items():
            if rest:
                self.feed(stream, b"\r\r\n" if rest.endswith(b"\r") else b"\n")

    def take(self, final: bool = False) -> list[tuple[Kind, str]]:
        now = time.monotonic()
        self._budget = min(self._budget + (now - self._refilled) * _BYTES_A_SECOND * self._share, _BURST * self._share)
        self._refilled = now
        if self._tails and (final or self._budget >= _BYTES_A_SECOND * self._share):
            if self._left_out:
                note = f"[... {self._left_out:,} lines left out; see `%ddp log {self.rank}`]\n"
                self._ready.append((next(iter(self._tails)), note.encode()))
            self._ready += self._tails.items()
            self._budget -= sum(map(len, self._tails.values()))
            self._tails, self._left_out = {}, 0
        parts, self._ready = self._ready, []
        if self._bar is not None and self._share:
            parts.append(("bar", self._bar[:1000]))
        self._bar = None
        return [(kind, text.decode(errors="replace")) for kind, text in parts]

    def _lines(self, stream: Kind, lines: bytes, ends_bar: bool) -> None:
        if cut := self._cut[stream]:
            note = f" [... {in_words(cut)} of this line left out; see `%ddp log {self.rank}`] ".encode()
            lines, self._cut[stream] = lines[:_LINE_START] + note + lines[_LINE_START:], 0
        lines = lines.replace(b"\r\n", b"\n")
        if b"\r" not in lines:
            self._admit(stream, lines)
            return
        for line in lines.split(b"\n")[:-1]:
            if b"\r" not in line:
                self._admit(stream, line + b"\n")
            elif drawn := _drawn(line):
                self._bar = None if ends_bar else self._bar
                self._admit("bar_done", drawn[:_LINE_END] + b"\n")

    def _admit(self, kind: Kind, lines: bytes) -> None:
        if not self._share:
            return
        # JSON spells out what is not plain text, and invalid bytes become three-byte replacement characters.
        cost = len(lines) * (1 if lines.isascii() else 3) + _LABEL * lines.count(b"\n")
        cost += 500 if kind == "bar_done" else 0
        if not self._tails:  # else these must not overtake the lines that are held back
            if cost <= self._budget:
                self._budget -= cost
                if self._ready and self._ready[-1][0] == kind and len(self._ready[-1][1]) < 1 << 16:
                    lines = self._ready.pop()[1] + lines
                self._ready.append((kind, lines))
                return
            affordable = int(len(lines) * max(self._budget, 0) / cost)
            if end := lines.rfind(b"\n", 0, affordable) + 1:
                self._ready.append((kind, lines[:end]))
            lines, self._budget = lines[end:], 0
        self._hold_back(kind, lines)

    def _hold_back(self, kind: Kind, lines: bytes) -> None:
        everything = self._tails.get(kind, b"") + lines
        tail = b"\n".join(everything[-_TAIL_BYTES:].split(b"\n")[-_TAIL_LINES - 1 :])
        if len(tail) == _TAIL_BYTES < len(everything):  # it starts in the middle of a line
            tail = tail.partition(b"\n")[2] or b"[...] " + tail
        self._left_out += everything.count(b"\n") - tail.count(b"\n")
        self._tails[kind] = tail


def _drawn(line: bytes) -> bytes:
    """What is left to see of a line that was drawn over and over."""
    return next((form.rstrip() for form in reversed(_CURSOR.sub(b"", line).split(b"\r")) if form.strip()), b"")
