"""The table of all that nbddp needs of other libraries' insides. Runs in every process, and imports no library itself.

Each `Feature` is one row: the private names that it needs, the functions that it patches, and what the user loses
without it. Code asks `holds` before it touches any of those, so a release that has moved one costs that feature and
one notice, and never an error at import. Where going on without it could give a wrong result, code calls `require`.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nbddp import _host
from nbddp._compat.patching import around
from nbddp._errors import NbddpError

_log = logging.getLogger(__name__)

#: Every row whose module has been imported.
TABLE: list[Feature] = []
_T = TypeVar("_T")


class _once(functools.cached_property[_T]):
    """Without the lock that all instances share before Python 3.12. A probe imports and an import hook probes, so two
    threads could each hold what the other waits for."""

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


@dataclass(eq=False)
class Feature:
    name: str
    #: The top-level package that it reaches into. The doctor passes over a row whose package is not installed.
    library: str
    #: The end of a sentence that begins "without it,".
    loss: str
    #: What must exist, each as "module:Class.attribute".
    needs: Sequence[str] = ()
    #: By target, written like a need: the function that `install` has it call, with the original as first argument.
    patches: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    #: For what a name's existence does not show, such as an instance's attributes. It returns False or raises.
    probe: Callable[[], object] = lambda: True

    def __post_init__(self) -> None:
        self._installed = False
        TABLE.append(self)

    @_once
    def fault(self) -> str:
        """Why it does not hold; empty if it does. This imports the modules that it names."""
        try:
            for target in (*self.needs, *self.patches):
                if not _exists(target):
                    return f"it has no {target.replace(':', '.')}"
            return "" if self.probe() else "it does not behave as nbddp expects"
        except Exception as error:  # an import or a probe runs code of any release, which may raise anything
            _log.debug("the probe of %s raised", self.name, exc_info=True)
            return f"trying it raised {type(error).__name__}: {error}"

    @_once
    def holds(self) -> bool:
        """Ask this where the feature is wanted. The first time that it is missed, the user is told."""
        if self.fault:
            _log.debug("%s is off: %s", self.name, self.fault)
            _host.current.notice_once(self.notice)
        return not self.fault

    def require(self) -> None:
        """In place of `holds`, where there is no safe way on. It raises each time, and gives no notice."""
        if self.fault:
            raise NbddpError(f"{self.notice} Upgrade nbddp, or install an earlier release of {self.library}.")

    @property
    def notice(self) -> str:
        return f"{self.name} does not work with this release of {self.library} ({self.fault}). Without it, {self.loss}."

    def install(self, patches: Mapping[str, Callable[..., Any]] | None = None) -> None:
        """Make all of its patches or none, for the life of the process. A second call does nothing.

        `patches` are for replacements that need the caller's state. The row lists their targets among its needs.
        """
        if not self._installed:
            self._installed = True
            self.patched({**self.patches, **(patches or {})})

    def patched(self, patches: Mapping[str, Callable[..., Any]]) -> contextlib.ExitStack:
        """Make these patches, all or none, until the result is closed. The row lists their targets among its needs."""
        with contextlib.ExitStack() as undo:
            if self.holds:
                for target, replacement in patches.items():
                    module, _, path = target.partition(":")
                    owner, _, name = path.rpartition(".")
                    undo.callback(around(pkgutil.resolve_name(f"{module}:{owner}"), name, replacement))
            return undo.pop_all()


def _exists(target: str) -> bool:
    try:
        pkgutil.resolve_name(target)
    except (ImportError, AttributeError):
        return False
    return True


def missed() -> list[Feature]:
    """The features that this process has wanted and had to do without."""
    return [feature for feature in TABLE if vars(feature).get("holds") is False]
