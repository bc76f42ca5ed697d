"""Starts, resizes, replaces and stops the ranks without losing a variable. Runs in the kernel.

The pool knows nothing of variables, and `Variables` starts no process. This joins them: before any rank is ended on
purpose, all that only it has is brought to the kernel.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable

from nbddp._kernel.pool import layout as layouts
from nbddp._kernel.pool.launchers import Launcher, LocalLauncher
from nbddp._kernel.pool.layout import Layout
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.variables import Variables
from nbddp._options import PoolOptions
from nbddp._process_state.kernel_side import Surroundings

_log = logging.getLogger(__name__)


class Lifecycle:
    def __init__(self, pool: Pool, variables: Variables, surroundings: Surroundings) -> None:
        self.pool, self.variables, self.surroundings = pool, variables, surroundings
        pool.on_rank_lost.append(surroundings.lose)
        #: Takes back what the last cell did to the settings and the random streams.
        self.undo_settings: Callable[[], None] = lambda: None

    def undo(self) -> list[str]:
        """Returns the variables that stay as plain cells have left them."""
        kept, resharded = self.variables.undo.carry_out()
        self.undo_settings()
        if resharded:  # only new ranks can undo `fully_shard`
            self.retire()
        return kept

    def layout_for(self, wanted: PoolOptions) -> Layout:
        """What is not asked for is as in the running pool, or else as in the settings."""
        settings, running = self.pool.settings, self.pool.layout
        if running and wanted == PoolOptions() and not self.pool.outdated:
            return running
        if running is None:
            wanted = dataclasses.replace(wanted, backend=wanted.backend or settings.backend)
            if wanted.nprocs is None and wanted.devices is None:
                wanted = dataclasses.replace(wanted, nprocs=settings.nprocs, devices=settings.devices)
            elif wanted.devices is None and settings.devices == "cpu":
                wanted = dataclasses.replace(wanted, devices="cpu")
        return layouts.resolve(wanted, running, self.pool.inventories())

    def make_way(self, wanted: PoolOptions) -> Layout | None:
        """If the running pool is to be replaced, first take from it all that only it has. None if none is running."""
        pool = self.pool
        pool.notice_deaths()
        self.variables.write_off()
        if pool.layout is None:
            return None
        if changed := pool.outdated:
            pool.nodes.say(f"the ranks were restarted, because {', '.join(changed)} changed. Their variables are kept.")
            self.retire()
            if any("VISIBLE_DEVICES" in name for name in changed):  # the old GPUs' numbers mean nothing now
                pool.layout = None
        layout = self.layout_for(wanted)
        if layout != pool.layout:
            _log.debug("the pool goes from %s to %s", pool.layout, layout)
            self._bring_home()
        elif len(pool.alive) < layout.size and self.variables.has_shards:  # a new rank cannot join a sharded model
            self.retire()
        return layout

    def ensure(self, layout: Layout) -> None:
        """After `make_way`. Then every rank is alive and joined."""
        if layout != self.pool.layout:
            self.pool.stop_ranks()
        if self.variables.resize(layout.size):
            self.surroundings.resize()
        self.pool.ensure(layout)

    def retire(self) -> None:
        """End the ranks on purpose, and lose nothing by it."""
        self._bring_home()
        self.pool.end_ranks()

    def _bring_home(self) -> None:
        self.variables.bring_home()
        self.variables.unshard()

    def start(self, wanted: PoolOptions, launcher: Launcher | None, afresh: bool) -> None:
        if launcher is not None:
            self.stop()
            self.pool.nodes.launcher = launcher
            try:
                self.layout_for(wanted)
            except BaseException:
                self.stop()
                raise
        layout = self.make_way(wanted) or self.layout_for(wanted)
        if afresh:
            self.retire()
        self.ensure(layout)

    def stop(self) -> None:
        """End every process. The next pool is on this machine."""
        self.retire()
        self.pool.stop_ranks()
        self.pool.nodes.close()
        self.pool.nodes.launcher = LocalLauncher()
        self.variables.drop_copies()
