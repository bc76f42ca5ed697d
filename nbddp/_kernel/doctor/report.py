"""`%ddp doctor`: reports on this machine, then tries a real pool on it. Every failure says what to do.

Runs in the kernel or at the command line. The pool is its own, so the user's ranks and variables are left as they are.
"""

from __future__ import annotations

import contextlib
import re
import textwrap
import time
from collections.abc import Callable, Generator, Iterator
from typing import Any

from nbddp import _host
from nbddp._errors import NbddpError, RankError
from nbddp._kernel import api
from nbddp._kernel.doctor import feature_checks, machine_checks, rank_checks
from nbddp._kernel.doctor.machine_checks import Finding
from nbddp._kernel.session import Session
from nbddp._kernel.settings import Settings
from nbddp._objects.table import Namespace
from nbddp._options import CellOptions, PoolOptions
from nbddp._resources import in_words

_PATIENCE = 60
_STUCK_FOR = 2
_P2P_FIX = "Put %env NCCL_P2P_DISABLE=1 at the top of the notebook. NCCL_DEBUG=INFO shows what NCCL tries."
#: By a pattern in the error. The first that matches is given.
_FIXES = {
    r"out of memory": "Free the GPUs: %ddp stop ends this notebook's ranks, and nvidia-smi lists other processes.",
    r"driver|no kernel image|not compatible": "Update the NVIDIA driver, or install the torch that is built for it.",
    r"busy or unavailable": "The GPU is in exclusive mode and taken: %ddp stop, or end the process that has it.",
    r"/dev/shm|shared memory": "Enlarge /dev/shm (docker run --shm-size=8g), or set NCCL_SHM_DISABLE=1.",
    r"(?i)interface|address for|resolve": "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to an interface that is up.",
    r"ModuleNotFoundError|ImportError": "Check that `import torch` works in this Python, and reinstall it if not.",
    r"(?i)nccl": _P2P_FIX,
    r"took more than": "If the machine is only slow, raise the limit: %config DDPMagics.start_timeout = 600.",
    r"--devices|--backend|backend": "Change or clear %config DDPMagics.devices, .nprocs and .backend.",
}
_LAST_RESORT = "Try the same under torchrun. If it works there, report this output to nbddp's maintainers."


class _OwnSession(Session):
    """Keeps its notices for the report."""

    def __init__(self) -> None:
        users = api.current.settings if api.current else Settings()
        chosen = {name: getattr(users, name) for name in ("nprocs", "devices", "backend", "start_method")}
        self.notices: list[str] = []
        super().__init__(Namespace({}), Settings(**chosen, start_timeout=users.start_timeout, preload=False))

    def say(self, text: str) -> None:
        self.notices.append(text)

    def ask(self, check: Callable[..., Any], *args: Any, **options: Any) -> list[Any]:
        return self.call(check, args, {}, CellOptions(**{"timeout": _PATIENCE, **options}))


def run() -> bool:
    """Print the report as it is made. True unless something failed."""
    if _host.current.device is not None:
        raise NbddpError("The doctor starts ranks of its own. Run `%ddp doctor` in a plain cell.")
    failures = 0
    with contextlib.closing(_findings()) as findings:
        for finding in findings:
            failures += finding.verdict == "FAIL"
            text = textwrap.indent(finding.text, " " * 18).lstrip()
            fix = f"\n{'':18}-> {finding.fix}" if finding.fix else ""
            print(f"{finding.verdict:6}{finding.subject:12}{text}{fix}", flush=True)
    print(f"{failures} of these checks failed." if failures else "All checks passed.", flush=True)
    return not failures


def _findings() -> Generator[Finding, None, None]:
    yield from (machine_checks.versions(), machine_checks.shared_memory(), machine_checks.widgets())
    yield from feature_checks.findings()
    session = _OwnSession()
    steps = {
        "GPUs": _gpus,
        "start": _start,
        "placement": _placement,
        "all-reduce": _all_reduce,
        "DDP step": _ddp_step,
        "recovery": _recovery,
    }
    try:
        for subject, step in steps.items():
            try:
                yield from step(session)
            except (NbddpError, RankError) as error:
                yield Finding("FAIL", subject, str(error)[-1500:], _fix_for(error, session))
                if subject in ("GPUs", "start"):  # the rest need a pool
                    return
    finally:
        session.pool.stop_ranks()
        session.nodes.close()
        session.surroundings.close()


def _fix_for(error: Exception, session: Session) -> str:
    timed_out = isinstance(error, RankError) and error.type_name in ("TimeoutError", "Deadlock")
    if timed_out and session.pool.layout and session.pool.layout.backend == "nccl":
        return _P2P_FIX
    return next((fix for pattern, fix in _FIXES.items() if re.search(pattern, str(error))), _LAST_RESORT)


def _gpus(session: _OwnSession) -> Iterator[Finding]:
    with session.working():
        (inventory,) = session.pool.inventories().values()
    yield from machine_checks.gpus(inventory)


def _start(session: _OwnSession) -> Iterator[Finding]:
    began = time.monotonic()
    session.start(PoolOptions())
    layout = session.pool.layout
    assert layout is not None
    ranks = f"{layout.size} rank{'s' * (layout.size > 1)}"
    yield Finding("ok", "start", f"{ranks} joined over {layout.backend} in {time.monotonic() - began:.1f} s")
    if any("NCCL_P2P_DISABLE" in notice for notice in session.notices):
        fix = "To spare the wait at each start, put %env NCCL_P2P_DISABLE=1 at the top of the notebook."
        yield Finding("note", "start", "NCCL worked only at the second try, with peer-to-peer off", fix)


def _placement(session: _OwnSession) -> Iterator[Finding]:
    answers = session.ask(rank_checks.placement)
    assert session.pool.layout is not None
    wrong = [
        f"rank {rank} should work on {device}, and gave {answer}"
        for rank, (device, answer) in enumerate(zip(session.pool.layout.devices, answers, strict=True))
        if (answer["device"], answer["default"], answer["sum"]) != (device, device, 8**3)
    ]
    if wrong:
        fix = "Look for an imported library that calls torch.cuda.set_device, and check the GPU with nvidia-smi -q."
        yield Finding("FAIL", "placement", "\n".join(wrong), fix)
    else:
        places = ("cpu" if own["device"] == "cpu" else f"{own['device']} ({own['name']})" for own in answers)
        yield Finding("ok", "placement", ", ".join(f"rank {rank} on {place}" for rank, place in enumerate(places)))


def _all_reduce(session: _OwnSession) -> Iterator[Finding]:
    assert session.pool.layout is not None
    size = 64 << 20 if session.pool.layout.backend == "nccl" else 8 << 20
    answers = session.ask(rank_checks.all_reduce, size)
    if not all(answer["right"] for answer in answers):
        yield Finding("FAIL", "all-reduce", "the sums are wrong: data is corrupted between the ranks", _P2P_FIX)
    elif len(answers) == 1:
        yield Finding("ok", "all-reduce", "right; with one rank there is no bandwidth to measure")
    else:
        # Each rank sends and receives this much of the data, so the figure can be compared with the link's.
        rate = 2 * (len(answers) - 1) / len(answers) * size / max(answer["seconds"] for answer in answers)
        yield Finding("ok", "all-reduce", f"right; bus bandwidth {rate / 1e9:.2f} GB/s on {in_words(size)}")


def _ddp_step(session: _OwnSession) -> Iterator[Finding]:
    gaps = session.ask(rank_checks.ddp_step)
    if all(gap < 1e-9 for gap in gaps):
        yield Finding("ok", "DDP step", f"the same weights as one process, to within {max(gaps):.0e}")
    else:
        yield Finding("FAIL", "DDP step", f"the ranks' weights differ from one process's by {gaps}", _P2P_FIX)


def _recovery(session: _OwnSession) -> Iterator[Finding]:
    """A timeout ends a cell by the same steps as the stop button."""
    layout = session.pool.layout
    assert layout is not None
    if layout.size == 1:  # one rank has nobody to wait for
        session.start(PoolOptions(2, "cpu" if layout.devices[0] == "cpu" else ",".join(layout.devices * 2), "gloo"))
    before = session.ask(rank_checks.all_reduce, 1024)
    began = time.monotonic()
    try:
        session.ask(rank_checks.get_stuck, timeout=_STUCK_FOR)
    except RankError as error:
        if error.type_name not in ("TimeoutError", "Deadlock"):
            raise
    after = session.ask(rank_checks.all_reduce, 1024)
    took = f"{max(time.monotonic() - began - _STUCK_FOR, 0):.1f} s"
    if not all(answer["right"] for answer in after):
        yield Finding(
            "FAIL", "recovery", "after a stop, an all-reduce gave wrong sums", "Use %ddp restart after a stop."
        )
    elif [answer["pid"] for answer in before] == [answer["pid"] for answer in after]:
        yield Finding("ok", "recovery", f"stopped inside a collective; the same ranks worked again after {took}")
    else:
        fix = "Such a stop loses that cell's progress. Save checkpoints in long cells, or try a newer torch."
        yield Finding("note", "recovery", f"a rank in a collective had to be replaced; working again after {took}", fix)
