"""What the helpers need from the process that they run in.

The defaults serve a plain cell and a script. A rank replaces `current` with a host that talks to the notebook.
"""

from __future__ import annotations

import os
import sys


class Host:
    #: The device of this rank, such as "cuda:1". None outside a pool.
    device: str | None = None
    #: Names of the guards that are switched on. Only a pool's ranks run guards.
    guards: frozenset[str] = frozenset()

    def __init__(self) -> None:
        self._said: set[str] = set()

    def notice(self, text: str) -> None:
        """Say one line to the user, once for all ranks."""
        if text not in self._said and os.environ.get("RANK", "0") == "0":
            self._said.add(text)
            print(f"nbddp: {text}", file=sys.stderr)

    def notice_once(self, text: str) -> None:
        """Say it once in the notebook's life, however many cells and processes find it to be so."""
        self.notice(text)

    def compare(self, key: str, value: str, *, if_same: str = "", if_different: str = "", topic: str = "") -> None:
        """Give a notice, or none, once every rank has offered its `value` for `key`. It never waits for a rank.

        A cell gives only the first notice on a `topic`.
        """

    def append_to_log(self, path: str, text: str) -> None:
        """From a rank on another machine: add lines to one of the notebook's log files."""


current = Host()
