"""`launch`, `map`, `peek` and `per_rank`, and the session that they share with the magics, made at first use."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from nbddp import _host
from nbddp._errors import NbddpError
from nbddp._kernel import background, mapping
from nbddp._kernel.session import Session
from nbddp._kernel.settings import Settings
from nbddp._objects.table import Namespace
from nbddp._options import CellOptions, checked_nprocs, checked_timeout

T = TypeVar("T")
current: Session | None = None
_making = threading.Lock()


def session() -> Session:
    global current
    if _host.current.device is not None:
        raise NbddpError("This code is on a rank already. Call it from a plain cell; here, nbddp.gather lists values.")
    with _making:
        if current is None and "IPython" in sys.modules and (shell := sys.modules["IPython"].get_ipython()):
            shell.extension_manager.load_extension("nbddp")
        if current is None:
            current = Session(Namespace(vars(sys.modules["__main__"])), Settings())
            current.variables.libraries.start()
        return current


def launch(
    fn: Callable[..., T],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    nprocs: int | None = None,
    devices: str | Sequence[int] | None = None,
    backend: str | None = None,
    timeout: float | None = None,
) -> list[T]:
    """Call `fn(*args, **kwargs)` on every rank, and return the results by rank.

    It works in a notebook, in a script and at the `python` prompt. As after a `%%ddp` cell, what rank 0 changed in
    place is changed here too, and a failure raises `RankError`.
    """
    if not callable(fn):
        raise NbddpError(f"launch() takes a function and then its arguments, not a {type(fn).__name__}.")
    options = _options(nprocs, devices, backend)
    options.timeout = None if timeout is None else checked_timeout(timeout)
    return session().call(fn, args, dict(kwargs or {}), options)


def map(
    fn: Callable[[Any], T], items: Iterable[Any], nprocs: int | None = None, devices: str | Sequence[int] | None = None
) -> list[T]:
    """Call `fn(item)` for each item on the next free rank, and return the results in order.

    Each call has one GPU and is a world of one. It starts from the notebook's values and from a seed of its own, and
    its changes to variables are dropped. If calls fail, the others finish and `RankError` is raised. After that or a
    stop, `map.results` and the exception's `results` have what was finished, with None for the rest.
    """
    if not callable(fn):
        raise NbddpError(f"map() takes a function and then its items, not a {type(fn).__name__}.")
    if not (isinstance(items, Iterable) or hasattr(type(items), "__getitem__")):
        raise NbddpError(f"map() takes its items as a list or another iterable, not as {type(items).__name__}.")
    options, ours, values = _options(nprocs, devices, None), session(), list(items)
    results: list[Any] = [None] * len(values)
    try:
        if values:
            mapping.run(ours, fn, values, options, results)
    except BaseException as error:
        if not isinstance(error, NbddpError) or any(result is not None for result in results):  # else it never began
            vars(error)["results"] = vars(map)["results"] = results
        raise
    return results


def peek(name: str, rank: int = 0) -> Any:
    """A copy, on the CPU, of one rank's variable as it is now. During a background run, it is taken between steps."""
    if not isinstance(name, str):
        raise NbddpError('peek() takes a variable\'s name, in quotes, as in peek("model").')
    return background.peek(session(), name, rank)


def _options(nprocs: int | None, devices: str | Sequence[int] | None, backend: str | None) -> CellOptions:
    options = CellOptions(backend=backend)
    options.nprocs = None if nprocs is None else checked_nprocs(nprocs)
    if devices is not None:
        options.devices = ",".join(str(d) for d in devices) if isinstance(devices, list | tuple) else str(devices)
    return options


def per_rank(name: str) -> list[Any]:
    """Every rank's value of a variable, as a list: `per_rank("loss")`."""
    if not isinstance(name, str):
        raise NbddpError('per_rank() takes a variable\'s name, in quotes: per_rank("loss").')
    with session().showing():
        return session().variables.per_rank(name)
