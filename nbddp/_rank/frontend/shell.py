"""The rank's IPython: enough for `display`, inline figures, `!command` and some magics. It has no history."""

from __future__ import annotations

import base64
import json
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magics import execution
from traitlets.config import Config

from nbddp._compat.patching import around
from nbddp._compat.pytorch.distributed import c10d
from nbddp._errors import NbddpError
from nbddp._protocol.conventions import RANK_MAGICS, WIDGET_VIEW
from nbddp._usercode import running

#: The widgets that the front end has, each with what takes its messages.
live_models: dict[str, Any] = {}


class _Publisher(DisplayPublisher):
    #: Set by the rank: takes a display's kind, data, metadata and id.
    send: Callable[[Any, dict[str, Any], dict[str, Any], str], None]

    def publish(self, data: Any, metadata: Any = None, source: Any = None, **options: Any) -> None:  # type: ignore[override,unused-ignore]
        display_id = (options.get("transient") or {}).get("display_id", "")
        self.send("update" if options.get("update") else "display", plain(data), plain(metadata or {}), str(display_id))

    def clear_output(self, wait: bool = False) -> None:
        self.send("clear", {}, {"wait": bool(wait)}, "")


def plain(bundle: dict[str, Any]) -> dict[str, Any]:
    """A display bundle as JSON's types. Of a widget that the front end does not have, only the text is kept."""

    def convert(value: Any) -> Any:
        return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)

    kept = {mime: value for mime, value in bundle.items() if mime != WIDGET_VIEW or value["model_id"] in live_models}
    return dict(json.loads(json.dumps(kept, default=convert, ensure_ascii=False).encode(errors="replace")))


class RankShell(InteractiveShell):
    def init_prompts(self) -> None:
        """Leave `sys.ps1` unset: Lightning refuses to train in a process that looks interactive."""

    def init_virtualenv(self) -> None:
        pass

    def init_completer(self) -> None:
        pass

    def atexit_operations(self) -> None:
        pass

    def ask_exit(self) -> None:
        raise SystemExit

    def enable_gui(self, gui: Any = None) -> None:
        pass

    def enable_matplotlib(self, gui: Any = None) -> Any:
        """No other backend can reach the front end from here."""
        return super().enable_matplotlib("inline")  # type: ignore[no-untyped-call,unused-ignore]

    def system(self, cmd: str) -> None:  # type: ignore[override,unused-ignore]
        sys.stdout.flush()
        command = self.var_expand(cmd, depth=1)  # type: ignore[no-untyped-call,unused-ignore]
        self.user_ns["_exit_code"] = subprocess.call(command, shell=True)

    def find_line_magic(self, magic_name: str) -> Any:
        if magic_name not in (*RANK_MAGICS, "colors"):  # IPython 8 and older run %colors as they start
            raise NbddpError(f"%{magic_name} cannot run on the ranks. Put it in a plain cell.")
        return super().find_line_magic(magic_name)  # type: ignore[no-untyped-call,unused-ignore]


def _timed_alike(original: Callable[..., float], timer: Any, *args: Any) -> float:
    """`%timeit` chooses its number of loops by the time. Ranks that make collectives in them must choose the same."""
    before = c10d.collectives_issued(dist.group.WORLD)
    seconds = original(timer, *args)
    if c10d.collectives_issued(dist.group.WORLD) == before:
        return seconds
    times = [seconds] * dist.get_world_size()
    dist.all_gather_object(times, seconds)
    return max(times)


def create() -> Any:
    around(execution.Timer, "timeit", _timed_alike)
    config = Config()
    config.InteractiveShell.display_page = True
    config.HistoryManager.enabled = False
    config.HistoryManager.hist_file = ":memory:"
    shell = RankShell.instance(config=config, display_pub_class=_Publisher)
    shell.user_ns.pop("open", None)
    shell.register_magic_function(lambda line: running.run(line, shell.user_ns), "line", "run")
    return shell
