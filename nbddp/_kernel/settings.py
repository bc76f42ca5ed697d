"""What `%config DDPMagics.<name>` sets. Runs in the kernel. A value that is refused leaves the setting as it was."""

from __future__ import annotations

from typing import Any

from traitlets import Bool, Enum, Float, Int, List, TraitError, Unicode, default, validate
from traitlets.config import Configurable

from nbddp import _debug_log
from nbddp._errors import NbddpError
from nbddp._options import checked_nprocs, parse_ranks
from nbddp._training.guards import NAMES as GUARDS


class Settings(Configurable):
    nprocs = Int(None, allow_none=True, help="Ranks per node for a new pool.").tag(config=True)
    devices = Unicode(None, allow_none=True, help="Devices for a new pool, as for --devices.").tag(config=True)
    backend = Unicode(None, allow_none=True, help="The backend for a new pool.").tag(config=True)
    show = Unicode("all", help="Whose output to print, as for --show.").tag(config=True)
    timeout = Float(None, allow_none=True, min=0, help="Stop each cell after this many seconds.").tag(config=True)
    pdb = Bool(False, help="Open the post-mortem debugger on failure.").tag(config=True)
    strict = Bool(False, help="Check every collective across ranks.").tag(config=True)
    quiet = Bool(False, help="Show no widget.").tag(config=True)
    max_return_bytes = Int(2 << 30, min=0, help="Larger results stay on the ranks until needed.").tag(config=True)
    max_undo_bytes = Int(2 << 30, min=0, help="The most that %ddp undo keeps of a cell's old values.").tag(config=True)
    guards = Bool(True, help="Give notices about common mistakes in DDP code.").tag(config=True)
    disabled_guards = List(Enum(GUARDS), help="Guards to switch off, by name.").tag(config=True)
    diagnose = Bool(True, help="End a cell in which no rank can ever proceed.").tag(config=True)
    start_method = Enum(("auto", "fork", "spawn"), "auto", help="How ranks start; auto forks on Linux.").tag(
        config=True
    )
    start_timeout = Float(180, min=1, help="Seconds to wait for the ranks to start.").tag(config=True)
    preload = Bool(True, help="Import the notebook's heavy libraries once, before the ranks fork.").tag(config=True)
    env = List(Unicode(), help="More environment variables to send to other machines.").tag(config=True)
    log_to = List(Unicode(), help="Forward nbddp.log: tensorboard, wandb, mlflow or a variable.").tag(config=True)
    log_file = Unicode(allow_none=True, help="Append every process's debug log to this file.").tag(config=True)

    def __init__(self, **kwargs: Any) -> None:
        _ = self.log_file  # a default is worked out when it is first read, and this one switches the log on
        super().__init__(**kwargs)

    @default("log_file")
    def _from_environment(self) -> str | None:
        return _debug_log.follow_environment()

    @validate("log_file")
    def _opened(self, proposal: Any) -> Any:
        """Only opening the file shows that the path is good, so this is also where the log is switched."""
        try:
            _debug_log.write_to(proposal.value)
        except NbddpError as error:
            raise TraitError(str(error)) from None
        return proposal.value

    @validate("nprocs", "show")
    def _checked(self, proposal: Any) -> Any:
        try:
            if proposal.value is not None:
                (checked_nprocs if proposal.trait.name == "nprocs" else parse_ranks)(proposal.value)
        except NbddpError as error:
            raise TraitError(str(error)) from None
        return proposal.value

    def active_guards(self) -> list[str]:
        return [name for name in GUARDS if self.guards and name not in self.disabled_guards]
