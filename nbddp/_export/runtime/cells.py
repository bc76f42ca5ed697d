"""Runs an exported script's cells in turn, in each of its processes: who runs what, in which order, seeing what.

Between two `%%ddp` cells the processes play the notebook. What the plain cells use is shown as a notebook has it
(`View`) and with rank 0's values (`Turn`). At the next `%%ddp` cell every rank has what the plain cells made or
changed, and its own values again for the rest.
"""

from __future__ import annotations

import contextlib
import logging
import shutil
import subprocess
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch

import nbddp
from nbddp._compat.pytorch import wrappers
from nbddp._errors import NbddpError
from nbddp._export.runtime import given_names, process
from nbddp._export.runtime.group import Group
from nbddp._export.runtime.per_rank import PerRank
from nbddp._export.runtime.random_streams import Streams
from nbddp._export.runtime.sharing import Turn
from nbddp._export.runtime.view import View
from nbddp._integrations import registry as frameworks
from nbddp._objects.table import UNBOUND
from nbddp._process_state import log_settings
from nbddp._training import cell_boundary, global_rank, metrics, world

_log = logging.getLogger(__name__)

Place = Literal["shared", "node", "rank_0"]


class Cells:
    def __init__(self, namespace: dict[str, Any], group: Group) -> None:
        self._namespace, self._group = namespace, group
        self._streams = Streams(group)
        self._per_rank = vars(nbddp)["per_rank"] = PerRank(namespace, group)
        vars(nbddp)["peek"] = lambda name, rank=0: self._per_rank(name)[rank]
        self._view = View(namespace, self._is_away)
        #: Closing it ends the cell that is running.
        self._cell = contextlib.ExitStack()
        self._in_shared_cell = self._after_last = False
        self._begin_turn()
        wrappers.watch_ddp()

    def ddp(
        self, on: Sequence[int] | None, uses: list[str], sets: list[str], per_rank: list[str], restart: bool, last: bool
    ) -> bool:
        group = self._group
        ranks = sorted(on or range(group.size))
        if ranks[-1] >= group.size:
            raise NbddpError(f"A cell is to run on rank {ranks[-1]}, but the script has {group.size} rank(s).")
        self._end_cell(more_training=True)
        self._turn.end()
        if restart:
            self._give_all_rank_0s_values()
        self._view.close(self._bound)
        self._begin_turn()
        for wrapper in filter(wrappers.is_outdated, wrappers.live_wrappers()):
            wrappers.rewrap(wrapper)
        frameworks.change_world()
        self._streams.before_ddp_cell(restart)
        _log.debug("a %%%%ddp cell begins on ranks %s", ranks)
        self._cell.enter_context(self._ddp_cell(ranks, uses, sets, per_rank, last))
        return group.rank in ranks

    def plain(self, place: Place, uses: list[str], sets: list[str], in_turn: bool = False) -> bool:
        """Returns whether this rank runs it."""
        self._end_cell(more_training=place == "shared")
        self._bring(uses, lend=place != "rank_0")
        _log.debug("a plain cell (%s) begins, and uses %s", place, uses)
        self._cell.enter_context(log_settings.labelling_new_files())
        self._cell.enter_context(self._plain_cell(place == "shared", sets, in_turn))
        return place == "shared" or (self._group.local_rank if place == "node" else self._group.rank) == 0

    def wrote(self, paths: list[str]) -> None:
        self._turn.wrote(paths)

    def shell(self, command: str, capture: bool) -> list[str] | None:
        if self._in_shared_cell and self._group.local_rank != 0 and not capture:
            return None
        process.flush()
        output, errors = (subprocess.PIPE, subprocess.STDOUT) if capture else (None, None)
        done = subprocess.run([shutil.which("bash") or "sh", "-c", command], stdout=output, stderr=errors)
        if done.returncode:  # as in a notebook, the cell goes on
            print(f"nbddp: `{command.strip()}` ended with status {done.returncode}.", file=sys.stderr)
        if not capture:
            return None
        from IPython.utils.text import SList

        return SList(done.stdout.decode(errors="replace").splitlines())

    def finish(self) -> None:
        self._end_cell(more_training=False)
        # A rank that left early would end the job for some launchers. If rank 0 left, it has said why itself.
        with contextlib.suppress(RuntimeError):
            self._group.barrier()
        self._group.close()

    def _end_cell(self, more_training: bool) -> None:
        if more_training and self._after_last:
            raise NbddpError("A cell for all ranks follows `ddp_cell(last=True)`. Remove `last=True`.")
        process.flush()
        self._cell.close()
        metrics.fresh = True

    def _begin_turn(self) -> None:
        self._turn = Turn(self._namespace, self._group, 0, range(1, self._group.size))
        #: The names that this rank's plain cells have bound in the turn.
        self._bound: set[str] = set()

    @contextlib.contextmanager
    def _ddp_cell(
        self, ranks: list[int], uses: list[str], sets: list[str], per_rank: list[str], last: bool
    ) -> Iterator[None]:
        group = self._group
        left_out = set(range(group.size)) - set(ranks)
        turn = Turn(self._namespace, group, ranks[0], left_out)
        turn.use(uses, lend=False)
        # Not the values themselves, which would keep in memory what the cell frees.
        before = {name: id(value) for name, value in self._namespace.items()}
        with (
            process.shared_history(group),
            process.shared_settings(group, ranks[0], left_out),
            given_names.provided(self._namespace, group),
            global_rank.left_alone() if left_out and len(ranks) == 1 else contextlib.nullcontext(),
            turn.watching(),
        ):
            yield
            turn.wrote(sets)
        cell_boundary.end_cell()
        frameworks.change_world()
        if left_out:
            rebound = {name for name, value in self._namespace.items() if before.get(name) != id(value)}
            rebound |= {path.partition(".")[0] for path in sets}
            turn.bound(group.broadcast(rebound, ranks[0]), by_all=False)
            turn.end()
            process.share_submodules(group, ranks[0], left_out, [self._namespace.get(name) for name in rebound])
        self._streams.after_ddp_cell(ranks)
        self._per_rank.collect(per_rank)
        self._after_last = last

    @contextlib.contextmanager
    def _plain_cell(self, everywhere: bool, sets: list[str], in_turn: bool) -> Iterator[None]:
        group = self._group
        if self._after_last:  # no other rank needs what it does
            with group.hidden(), self._placing():
                yield
            return
        before = dict(self._namespace)
        with process.shared_settings(group, 0, range(1, group.size)), group.in_order(one_by_one=in_turn):
            self._in_shared_cell = everywhere
            with group.hidden(), self._placing(), process.silenced(group.rank != 0), self._turn.watching():
                yield
                self._turn.wrote(sets)
            self._in_shared_cell = False
        cell_boundary.end_cell()
        self._streams.after_plain_cell()
        bound = {name for name, value in self._namespace.items() if before.get(name, UNBOUND) is not value}
        bound = {name for name in bound if not isinstance(self._namespace[name], types.ModuleType)}
        self._bound |= bound
        self._turn.bound(group.common(bound) if everywhere else (), by_all=everywhere)

    def _placing(self) -> contextlib.AbstractContextManager[None]:
        """This process holds the `%%ddp` cells' GPU memory too, which a notebook would not."""
        before = torch.cuda.memory_allocated()
        return world.exported_plain_cell(lambda: self._view.has_residents or torch.cuda.memory_allocated() > before)

    def _bring(self, uses: list[str], lend: bool) -> None:
        """Before a plain cell. With `lend` other ranks than 0 run it, and they too must see the notebook's values."""
        older = set(uses) - self._turn.names
        self._view.open(older)
        if self._after_last:
            return
        if older and not lend:  # what only rank 0 has is of no use to the others
            older = self._group.common(older & self._namespace.keys())
        self._turn.use(older, lend=lend)

    def _give_all_rank_0s_values(self) -> None:
        names = self._group.common({name for name in self._namespace if not name.startswith("__")})
        self._view.open(names)
        turn = Turn(self._namespace, self._group, 0, range(1, self._group.size))
        turn.bound(names, by_all=True)
        turn.end()

    def _is_away(self, tensor: torch.Tensor) -> bool:
        """After the last `%%ddp` cell only rank 0 runs anything, so the others need no twins."""
        return tensor.is_cuda and not (self._after_last and self._group.rank != 0)
