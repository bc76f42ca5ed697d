"""What an ipyparallel engine or a Ray actor runs for nbddp. The kernel sends this file as text.

It has to work where nbddp is missing or Python is another version, in order to say so. So it imports only the standard
library at the top, and takes and returns JSON. No secret passes through it.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import pathlib
import re
import select
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import types
from typing import Any

_START = (
    "import json, sys; order = json.loads(sys.stdin.readline()); sys.path[:] = order['path']; "
    "from nbddp._node.agent import main; main(order)"
)
#: The engine's key to its controller, and its place in an MPI or Slurm job, which frameworks would take for a rank's.
_OF_THE_ENGINE = re.compile(r"(IPP|PMI|PMIX|OMPI_COMM_WORLD|MV2_COMM_WORLD)_\w+|SLURM_(NTASKS\w*|PROCID|LOCALID)")


def call(request: str) -> str:
    name, arguments = json.loads(request)
    functions: dict[str, Any] = {"survey": survey, "launch": launch, "unreachable": unreachable, "end": end}
    return json.dumps(functions[name](**arguments))


def survey() -> dict[str, Any]:
    importlib.invalidate_caches()
    return {
        "hostname": socket.gethostname(),
        "executable": sys.executable,
        "python": ".".join(map(str, sys.version_info[:2])),
        "packages": {name: _version(name) for name in ("nbddp", "torch", "cryptography")},
        "protocol": _protocol(),
        "network": _network(),
        "address": _address_in_use(),
        "visible": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }


def _folder(package: str) -> str | None:
    spec = importlib.util.find_spec(package)
    return os.path.dirname(spec.origin) if spec and spec.origin else None


def _version(package: str) -> str | None:
    """Without importing it: torch takes seconds, and would stay in the engine's memory."""
    if version := getattr(sys.modules.get(package), "__version__", None):
        return str(version)
    if (folder := _folder(package)) is None:
        return None
    for name in ("version.py", "__init__.py"):
        with contextlib.suppress(OSError), open(os.path.join(folder, name), encoding="utf-8") as file:
            if found := re.search(r"""^__version__ = ['"](.+?)['"]""", file.read(), re.MULTILINE):
                return found[1]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(package)
    return "unknown"


def _protocol() -> str:
    """Two checkouts may have one version number and different messages."""
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(_folder("nbddp") or "", "_protocol").rglob("*.py")):
        if path.parent.name != ".ipynb_checkpoints":  # Jupyter's copies of files that were opened in it
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _network() -> str:
    """Equal for processes that share a loopback interface. Host names are not: containers may repeat them."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def _address_in_use() -> str:
    """The address by which this process talks to its cluster, unless that is loopback."""
    with contextlib.suppress(Exception):  # there are other ways to choose one
        import psutil

        process: Any = psutil.Process()
        connections = (getattr(process, "net_connections", None) or process.connections)("tcp")
        used = (each.laddr.ip.replace("::ffff:", "") for each in connections if each.raddr)
        return str(collections.Counter(filter(_is_outward, used)).most_common(1)[0][0])
    return ""


def _is_outward(address: str) -> bool:
    return ":" not in address and not address.startswith("127.")


def unreachable(places: list[tuple[str, int]]) -> list[str]:
    """For each place, why it cannot be reached from here; empty if it can."""

    def why(place: tuple[str, int]) -> str:
        try:
            socket.create_connection((place[0], place[1]), 8).close()
        except OSError as error:
            return str(error)
        return ""

    with concurrent.futures.ThreadPoolExecutor(64) as threads:
        return list(threads.map(why, places))


def _supervisors() -> dict[str, Any]:
    """By pool. This text is run anew for each call, so what must last is kept in `sys.modules`."""
    return vars(sys.modules.setdefault("_nbddp_supervisors", types.ModuleType("_nbddp_supervisors")))


def launch(pool: str, order: dict[str, Any], env: dict[str, str | None]) -> dict[str, Any]:
    """Start a supervisor, and return where it listens and its certificate, or else an `error`."""
    end(pool)
    folder, home = tempfile.mkdtemp(prefix="nbddp-"), os.path.dirname(os.path.abspath(_folder("nbddp") or ""))
    # The working directory is left out, so that a user's `random.py` cannot shadow what nbddp imports.
    path = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry) and entry != os.getcwd()]
    order = dict(order, path=[*path, home], folder=folder, parent=os.getpid())
    variables = {name: value for name, value in {**os.environ, **env}.items() if value is not None}
    with tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env={name: value for name, value in variables.items() if not _OF_THE_ENGINE.fullmatch(name)},
            start_new_session=True,
        )
        reaper = threading.Thread(target=_reap, args=(process, folder), daemon=True)
        reaper.start()
        _supervisors()[pool] = process, reaper
        assert process.stdin and process.stdout
        with process.stdout, contextlib.suppress(OSError, ValueError):
            with process.stdin:
                process.stdin.write(json.dumps(order).encode() + b"\n")
            if select.select([process.stdout], [], [], 60)[0]:
                return dict(json.loads(process.stdout.readline()))
        end(pool)
        errors.seek(0)
        return {"error": (errors.read().decode(errors="replace").strip() or "it gave no answer").splitlines()[-1]}


def _reap(process: subprocess.Popen[bytes], folder: str) -> None:
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)  # a supervisor that was killed leaves it behind


def end(pool: str) -> None:
    if pool in _supervisors():
        process, reaper = _supervisors().pop(pool)
        for signal in (process.terminate, process.kill):
            signal()
            reaper.join(3)
