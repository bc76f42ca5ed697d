"""What the notebook has done to its libraries: which it has imported, and what its code has changed in them since.

Runs in the kernel. The ranks make the same imports, which repeats what importing does. All else is found by comparison,
and travels as variables, so that a patch or a hook that is the notebook's own code reads the live namespace.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import sys
import threading
from collections.abc import Iterator

from nbddp._compat.import_hooks import ImportWatch
from nbddp._compat.pytorch.programs import op_definitions
from nbddp._objects import origins
from nbddp._objects.table import UNBOUND, Namespace
from nbddp._process_state.libraries import relevance
from nbddp._process_state.libraries.baseline import Baseline
from nbddp._process_state.libraries.following import ATTRIBUTE, IMPORTS, PREFIX, Difference

_log = logging.getLogger(__name__)

#: A library's own lazy imports are many, and a comparison takes milliseconds. So what they change is told apart only
#: once they have loaded this many modules. Until then it counts as the notebook's doing, and is sent needlessly.
_LARGE_IMPORT = 10


class Libraries:
    def __init__(self, namespace: Namespace) -> None:
        self._namespace, self._baseline = namespace, Baseline()
        self._lock = threading.RLock()  # any thread may import
        self._numbers = itertools.count()
        #: By place: the variable that carries its change, and the first difference found there.
        self._changes: dict[object, tuple[str, Difference]] = {}
        self._imports: dict[str, None] = {}
        self._ops: dict[str, object] = {}
        self._begun = False
        self._watch = ImportWatch(origins.is_library_file, self._importing, self._imported)
        #: False while no plain cell has run since the last comparison.
        self.may_have_changed = True

    def start(self) -> None:
        """Of what was changed before this, only the notebook's own code can be recognised."""
        self._watch.start()
        for value in list(self._namespace.variables.values()):
            if (home := relevance.home_of(value)) in sys.modules and relevance.is_imported_on_ranks(home):
                self._imports[home] = None
        order = {name: place for place, name in enumerate(list(sys.modules))}
        self._imports = dict.fromkeys(sorted(self._imports, key=lambda name: order.get(name, 0)))
        with self._lock:
            self._note([d for d in self._baseline.extend(report=True) if relevance.holds_users_code(d.new)])

    def stop(self) -> None:
        self._watch.stop()

    def items(self) -> dict[str, bytes]:
        """For the ranks, beside the settings."""
        return {IMPORTS: json.dumps(list(self._imports)).encode()}

    def names(self) -> dict[str, str]:
        """The variables that carry the changes, each with its place as "module:path"."""
        with self._lock:
            if self.may_have_changed:
                self._note(self._baseline.differences())
                self._baseline.extend()
                self._note_ops()
            return {name: first.label for name, first in self._changes.values()}

    def give_up(self, name: str, reason: str) -> str:
        """The change cannot be sent. Returns the notice, if it is worth one."""
        place, first = next((place, first) for place, (known, first) in self._changes.items() if known == name)
        del self._changes[place]
        self._namespace.set(name, UNBOUND)
        if relevance.is_filled_on_first_use(first):
            return ""
        return (
            f"the notebook has changed `{first.label.replace(':', '.')}`, and the ranks cannot follow: {reason}. If it "
            "matters there, make the change in a %%ddp cell too."
        )

    def _note(self, differences: list[Difference]) -> None:
        for difference in differences:
            if difference.place not in self._changes and not relevance.matters(difference):
                continue
            name, first = self._changes.pop(difference.place, (f"{PREFIX}{next(self._numbers)}", difference))
            _log.debug("the notebook has changed %s", difference.label)
            if difference.new is first.old:  # put back
                self._namespace.set(name, UNBOUND)
                continue
            self._changes[difference.place] = name, first
            origins.note_patch(difference.new, difference.label)
            self._namespace.set(name, difference.change)

    def _note_ops(self) -> None:
        """A cell may call the notebook's operator as `torch.ops.x.y`, with no variable. Sending one defines it."""
        for key, op in op_definitions.defined().items():
            if self._ops.get(key) is not op and relevance.holds_users_code(op_definitions.home_of(op)):
                self._ops[key] = op
                found = Difference(("torch.ops",), ATTRIBUTE, key.replace("::", "."), UNBOUND, op)
                name, _ = self._changes.setdefault(found.place, (f"{PREFIX}{next(self._numbers)}", found))
                self._namespace.set(name, op)

    @contextlib.contextmanager
    def _inside_an_import(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except Exception:  # a library may hold anything, and the user's import must not fail for that
            _log.debug("the libraries could not be compared", exc_info=True)

    def _importing(self, name: str, importer: str, loaded: int) -> None:
        by_user = not origins.is_library_file(importer)
        if loaded == (0 if by_user else _LARGE_IMPORT) and relevance.is_imported_on_ranks(name):
            with self._inside_an_import():
                self._note(self._baseline.differences())
                self._begun = True

    def _imported(self, name: str, importer: str) -> None:
        with self._inside_an_import():
            begun, self._begun = self._begun, False
            effects = self._baseline.differences() if begun else []
            if begun and name in sys.modules and (effects or not origins.is_library_file(importer)):
                self._imports[name] = None
            self._baseline.extend()
