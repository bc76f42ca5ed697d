"""Runs an exported script's cells in turn, in each of its processes: who runs what, in which order, seeing what.

Between two `%%ddp` cells the processes play the notebook. What the plain cells use is shown as a notebook has it
(`View`) and with rank 0's values (`Mirror`). At the next `%%ddp` cell every rank has what the plain cells made or
changed, and its own values again for the rest.
"""

from __future__ import annotations

import contextlib
import shutil
import subprocess
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

import nbddp
from nbddp._compat.pytorch import wrappers
from nbddp._errors import NbddpError
from nbddp._export.runtime import process
from nbddp._export.runtime.given_names import Provided
from nbddp._export.runtime.group import Group
from nbddp._export.runtime.mirror import Mirror
from nbddp._export.runtime.per_rank import PerRank
from nbddp._export.runtime.seeds import Seeds
from nbddp._export.runtime.view import View
from nbddp._integrations import registry as frameworks
from nbddp._training import cell_boundary, metrics, world


class Cells:
    def __init__(self, namespace: dict[str, Any], group: Group) -> None:
        self._namespace, self._group = namespace, group
        self._seeds, self._provided = Seeds(group), Provided(namespace, group)
        self._per_rank = vars(nbddp)["per_rank"] = PerRank(namespace, group)
        self._view = View(namespace, self._is_away)
        self._mirror = self._new_mirror()
        #: Closing it ends the cell that is running.
        self._cell = contextlib.ExitStack()
        #: The variables that plain cells have used, or bound on all ranks, since the latest `%%ddp` cell.
        self._held: set[str] = set()
        self._assigned: set[str] = set()
        self._rebound: set[str] = set()
        #: A cell that not all ranks ran may have changed them.
        self._stale = False
        self._in_shared_cell = self._after_last = False
        wrappers.watch_ddp()
        self._seeds.after_plain_cell()

    def ddp(
        self, on: Sequence[int] | None, uses: list[str], sets: list[str], per_rank: list[str], restart: bool, last: bool
    ) -> bool:
        group = self._group
        ranks = sorted(on or range(group.size))
        if ranks[-1] >= group.size:
            raise NbddpError(f"A cell is to run on rank {ranks[-1]}, but the script has {group.size} rank(s).")
        self._end_cell(more_training=True)
        if restart:
            self._restart()
        self._settle()
        self._view.close(sorted(self._held | self._rebound))
        self._held, self._rebound = set(), set()
        for wrapper in filter(wrappers.is_outdated, wrappers.live_wrappers()):
            wrappers.rewrap(wrapper)
        frameworks.change_world()
        self._seeds.before_ddp_cell(restart)
        self._cell.enter_context(self._ddp_cell(ranks, uses, sets, per_rank, last))
        return group.rank in ranks

    def shared(self, uses: list[str], sets: list[str], in_turn: bool) -> None:
        self._end_cell(more_training=True)
        self._bring(uses, up_to_date=True)
        self._assigned.update(sets)
        self._cell.enter_context(self._plain_cell(everywhere=True, in_turn=in_turn))

    def partial(self, uses: list[str], per_node: bool) -> bool:
        self._end_cell(more_training=False)
        self._bring(uses, up_to_date=per_node)
        self._cell.enter_context(self._plain_cell(everywhere=False, in_turn=False))
        return (self._group.local_rank if per_node else self._group.rank) == 0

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

    @contextlib.contextmanager
    def _ddp_cell(
        self, ranks: list[int], uses: list[str], sets: list[str], per_rank: list[str], last: bool
    ) -> Iterator[None]:
        left_out_ranks = set(range(self._group.size)) - set(ranks)
        left_out = Mirror(self._namespace, self._group, ranks[0], left_out_ranks)
        left_out.match(uses, lend=True)
        self._provided.give()
        with process.shared_history(self._group), process.shared_settings(self._group, ranks[0], left_out_ranks):
            yield
        self._provided.take_back()
        cell_boundary.end_cell()
        frameworks.change_world()
        left_out.match(uses + [path.partition(".")[0] for path in sets], pair_new=False)
        left_out.give_back(but=sets)
        self._seeds.after_ddp_cell(ranks)
        self._per_rank.collect(per_rank)
        self._after_last = last

    @contextlib.contextmanager
    def _plain_cell(self, everywhere: bool, in_turn: bool) -> Iterator[None]:
        group = self._group
        if self._after_last:
            with group.hidden(), self._placing():
                yield
            return
        # Rank 0 goes before other nodes' first ranks, in case the nodes share their files.
        turns, turn = (group.size, group.rank) if in_turn else (3, bool(group.rank) + bool(group.local_rank))
        before = dict(self._namespace)
        with process.shared_settings(group, 0, range(1, group.size)):
            for _ in range(turn):
                group.barrier()
            self._in_shared_cell = everywhere
            with group.hidden(), self._placing(), process.silenced(group.rank != 0):
                yield
            self._in_shared_cell = False
            for _ in range(turns - turn):
                group.barrier()
        cell_boundary.end_cell()
        self._seeds.after_plain_cell()
        rebound = {name for name, value in self._namespace.items() if before.get(name, before) is not value}
        rebound = {name for name in rebound if not isinstance(self._namespace[name], types.ModuleType)}
        self._rebound |= rebound
        by_rank = group.gather(rebound)
        if everywhere:
            self._held |= set.intersection(*by_rank)
        self._stale |= not everywhere

    def _placing(self) -> contextlib.AbstractContextManager[None]:
        """This process holds the `%%ddp` cells' GPU memory too, which a notebook would not."""
        before = torch.cuda.memory_allocated()
        return world.exported_plain_cell(lambda: self._view.has_residents or torch.cuda.memory_allocated() > before)

    def _bring(self, names: list[str], up_to_date: bool) -> None:
        if self._after_last:
            self._view.open(names)
            return
        if new := set(names) - self._held:
            self._view.open(new)
            # What only rank 0 has is of no use to the others.
            new = set.intersection(*self._group.gather(new & self._namespace.keys())) if not up_to_date else new
        else:
            self._view.open(())
        if new:
            self._settle()
            self._held |= new
            self._mirror.match(self._held, lend=True)
        elif self._stale and up_to_date:
            self._mirror.match(self._held)
            self._stale = False

    def _settle(self) -> None:
        """Give the other ranks what the plain cells have made or changed, and their own values for the rest."""
        if self._held:
            self._mirror.match(self._held)
            self._mirror.give_back(but=self._assigned)
        self._mirror, self._assigned, self._stale = self._new_mirror(), set(), False

    def _restart(self) -> None:
        self._settle()
        names = set.intersection(*self._group.gather({name for name in self._namespace if not name.startswith("__")}))
        self._view.open(names)
        self._held |= names

    def _new_mirror(self) -> Mirror:
        return Mirror(self._namespace, self._group, 0, range(1, self._group.size))

    def _is_away(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cuda and not (self._after_last and self._group.rank != 0)
