"""Variables that the ranks hold, that a plain cell may have changed, and that the next `%%ddp` cell does not name.

That cell may read one all the same: through `__main__`, in a string that pandas evaluates, or in a hook that an earlier
cell registered. So each is either brought up to date, if that is cheap or a function reads it, or put out of reach.
"""

from __future__ import annotations

from collections.abc import Container

from nbddp._kernel.variables import plain_code
from nbddp._kernel.variables.notebook_side import NotebookSide
from nbddp._objects.names import Names
from nbddp._protocol.records import Key, Kind
from nbddp._rules.ledger import EVERY

_MOST_RECORDS, _MOST_BYTES = 2000, 1 << 20
#: Pickling these runs no code of the user's.
_JUST_DATA = (Kind.NAME, Kind.LIST, Kind.DICT, Kind.SET, Kind.BULK, Kind.ARRAY, Kind.VIEW, Kind.TENSOR, Kind.STORAGE)


class Unnamed:
    def __init__(self, side: NotebookSide) -> None:
        self._side = side
        #: What plain cells have read since the last `%%ddp` cell.
        self._plain = Names()
        #: The names that functions on the ranks read. One of those may run at any time, and would miss them.
        self._of_functions: set[str] = set()

    def note_plain_cell(self, used: Names) -> None:
        self._plain.reads |= used.reads | used.mentions
        self._plain.dynamic |= used.dynamic

    def sort_out(self, scanned: Container[Key]) -> tuple[set[str], set[str]]:
        """The names to send as well, and those to unbind on the ranks."""
        side, ledger = self._side, self._side.ledger
        send: set[str] = set()
        unbind: set[str] = set()
        if not (self._plain.reads or self._plain.dynamic):
            return send, unbind
        reached = plain_code.reach(side, self._plain.reads, self._plain.dynamic).keys
        touched = {key for key in reached if isinstance(key, int) and key not in scanned}
        for name in filter(str.isidentifier, ledger.names_reaching(touched)):
            keys = ledger.reach([name], EVERY, names=False)
            kinds = {record.kind for key in keys for record in ledger.variants(key)}
            is_small = len(keys) <= _MOST_RECORDS and sum(b.size for b in ledger.blobs_of(keys, EVERY)) <= _MOST_BYTES
            if Kind.OPAQUE in kinds or name in scanned:
                continue
            if name in self._of_functions or (is_small and kinds.issubset(_JUST_DATA)):
                send.add(name)
            else:
                unbind.add(name)
        return send, unbind

    def note_ddp_cell(self, cell: Names, reached: Names) -> None:
        self._plain = Names()
        self._of_functions |= cell.later | reached.reads
