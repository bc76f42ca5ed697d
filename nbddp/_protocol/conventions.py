"""What nbddp's processes agree on outside their messages: how they are started, signals, and marks in streams."""

from __future__ import annotations

import json
import os
import signal
import sys

#: Raises KeyboardInterrupt on a rank whose code ignores SIGINT, and makes it write its stack without needing the GIL.
INSIST = signal.SIGRTMIN + 3 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGUSR2", signal.SIGTERM)
#: A rank's side threads send it to its main thread. The cell's code has no use for it, unlike SIGINT.
NUDGE = signal.SIGRTMIN + 4 if hasattr(signal, "SIGRTMIN") else getattr(signal, "SIGURG", signal.SIGTERM)
#: Starts a line of a rank's output that is the present form of a progress bar.
LIVE_BAR = "\x1ebar\x1e"
#: The type of a display that shows a widget.
WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
#: The magics that a rank has. The others act on the notebook itself, or on what only the kernel has.
RANK_MAGICS = ("run", "time", "timeit", "prun", "env", "set_env", "cd", "pwd", "matplotlib", "pinfo", "pinfo2", "sx")

_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop(1)); "
    "__import__(sys.argv.pop(1), fromlist=['main']).main(*sys.argv[1:])"
)


def python_command(module: str, *args: object) -> list[str]:
    """Calls `module.main(*args)` in a new interpreter that finds the same packages as this one.

    The working directory is left off the path, so that a user's `random.py` cannot shadow what nbddp imports.
    """
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    try:
        here = os.getcwd()
    except OSError:
        here = ""
    path = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry) and entry != here]
    return [sys.executable, "-c", _START, json.dumps(list(dict.fromkeys([*path, home]))), module, *map(str, args)]
