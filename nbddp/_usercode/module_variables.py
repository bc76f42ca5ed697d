"""Finds the state that lives in modules and their classes, which a rank's own import would miss. Runs in the kernel.

It travels as variables named "config:LR" or "config:CFG.lr": all the data in the user's own modules that a cell
reaches, and whatever a cell has assigned on a library, such as a patched method.
"""

from __future__ import annotations

import ast
import enum
import functools
import linecache
import re
import sys
import types
from collections.abc import Iterable, Iterator, Set
from typing import Any

from nbddp._objects import dispatch
from nbddp._objects.kinds.base import ATOMS
from nbddp._objects.origins import is_importable, is_library
from nbddp._usercode.tracking import LoadedModules, modified

#: `_process_state` carries what matters of these.
_OF_THE_PROCESS = re.compile(r"(sys|os|builtins|pdb|getpass|warnings|nbddp|IPython|torch\.backends)(\.|$)")
_DEPENDS_ON_THE_PROCESS = re.compile(r"(?i)environ|getenv|getpid|gethostname|__file__|rank\(|world_size\(|cuda|argv")
_DEPENDS_ON_THE_RANK = re.compile(r"environ\b.*(RANK|WORLD_SIZE)|getenv\b.*(RANK|WORLD_SIZE)|rank\(|world_size\(")


class ModuleVariables:
    def __init__(self, variables: dict[str, Any]) -> None:
        self._variables = variables
        #: The targets of assignments such as `config.CFG.lr = 1`, until their cell has run and they can be resolved.
        self._paths: set[tuple[str, ...]] = set()
        #: Those that turned out to be in a module, as variables.
        self._assigned: set[str] = set()
        #: What cannot be pickled is left as each process's own import made it.
        self.unsendable: set[str] = set()
        #: What plain cells write into, as `config.CFG` in `config.CFG["lr"] = 1`; and then the objects, by id.
        self._holders: set[tuple[str, ...]] = set()
        self._changed: set[int] = set()
        #: Those of them that each process would otherwise keep its own of, and whether the user has been told.
        self._overridden: dict[str, bool] = {}
        self._loaded = LoadedModules()
        self.edited, self.locations = self._loaded.edited, self._loaded.locations

    def note_assignments(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
                path = tuple(ast.unparse(node).split("."))
                if all(part.isidentifier() for part in path):
                    self._paths.add(path)

    def note_changes(self, plain_cell: ast.AST) -> None:
        for node in ast.walk(plain_cell):
            match node:
                case (
                    ast.Attribute(holder, ctx=ast.Store())
                    | ast.Subscript(holder, ctx=ast.Store())
                    | ast.Attribute(holder, "update" | "append" | "extend")
                ):
                    self._holders.add(tuple(ast.unparse(holder).partition("[")[0].split(".")))

    def was_assigned(self, name: str) -> bool:
        self.resolve()
        return name in self._assigned and name not in self.unsendable

    def overridden(self) -> list[str]:
        """Each is given once."""
        new = [name.replace(":", ".") for name, told in self._overridden.items() if not told]
        self._overridden = dict.fromkeys(self._overridden, True)
        return new

    def resolve(self) -> None:
        """Once the cell has run, since it may have imported the module too."""
        self._loaded.refresh()
        while self._holders:
            root, *rest = self._holders.pop()
            holder = self._variables.get(root)
            while rest and isinstance(holder, types.ModuleType):
                holder = vars(holder).get(rest.pop(0))
            self._changed.add(id(holder))
        while self._paths:
            root, *between, attribute = self._paths.pop()
            owner = self._variables.get(root)
            for part in between:
                owner = getattr(owner, part, None) if isinstance(owner, types.ModuleType | type) else None
            if isinstance(owner, types.ModuleType) and sys.modules.get(owner.__name__) is owner:
                module, path = owner.__name__, attribute
            elif isinstance(owner, type) and is_importable(owner):
                module, path = owner.__module__, f"{owner.__qualname__}.{attribute}"
            else:
                continue
            if not _OF_THE_PROCESS.match(module) and module != "__main__":
                self._assigned.add(f"{module}:{path}")

    def names(self, reached: Iterable[str]) -> set[str]:
        """The variables to share for a cell that reaches these modules."""
        self.resolve()
        found = {name for name in self._assigned if is_library(name.partition(":")[0])}
        pending, seen = list(reached), set()
        while pending:
            name = pending.pop()
            if name not in seen and name != "__main__" and not is_library(name):
                seen.add(name)
                module = sys.modules[name]
                own = set(_set_by_each_process(str(module.__file__), modified(name)))
                for variable in [
                    n for n in own if type(held := vars(module).get(n)) not in ATOMS and id(held) in self._changed
                ]:
                    self._overridden.setdefault(f"{name}:{variable}", False)
                    own.remove(variable)
                found.update(_data_in(module, own, pending))
        found.update(name for name in self._assigned if name.partition(":")[0] in seen)
        return found - self.unsendable


def _data_in(module: types.ModuleType, per_process: Set[str], others: list[str]) -> Iterator[str]:
    """Also adds to `others` the modules that this one uses."""
    for name, value in list(vars(module).items()):
        if name.startswith("__") or name in per_process:
            continue
        if isinstance(value, types.ModuleType):
            others.append(value.__name__)
        elif not dispatch.goes_by_name(value) or isinstance(value, enum.Enum):
            if type(value).__module__ not in ("typing", "__future__"):
                yield f"{module.__name__}:{name}"
        elif (home := str(getattr(value, "__module__", ""))) != module.__name__:
            others.append(home)
        elif isinstance(value, type) and not issubclass(value, enum.Enum):
            for key, member in vars(value).items():
                is_data = not hasattr(type(member), "__get__")  # unlike a method or a property
                if is_data and not key.startswith("_") and key not in per_process:
                    yield f"{home}:{name}.{key}"


def reads_its_rank(name: str) -> bool:
    """Whether a loaded module keeps something that it worked out from its rank, or from the number of ranks."""
    file = getattr(sys.modules[name], "__file__", None)
    return bool(file and _set_by_each_process(str(file), modified(name), _DEPENDS_ON_THE_RANK))


@functools.lru_cache(maxsize=1024)
def _set_by_each_process(path: str, modified: int, source: re.Pattern[str] = _DEPENDS_ON_THE_PROCESS) -> frozenset[str]:
    """Names such as `RANK = int(os.environ["RANK"])`, and what follows from them: each rank's import is right.

    `modified` is there so that the cache misses after an edit.
    """
    try:
        tree = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return frozenset()
    found: set[str] = set()
    for outer in tree.body:
        for statement in outer.body if isinstance(outer, ast.ClassDef) else [outer]:
            if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
                continue
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            words = [node.id for node in names if isinstance(node.ctx, ast.Load)]  # and not those in its strings
            words += (node.attr for node in ast.walk(statement) if isinstance(node, ast.Attribute))
            words += (f"{ast.unparse(node.func)}(" for node in ast.walk(statement) if isinstance(node, ast.Call))
            words += re.findall(r"\b[A-Z_]*(?:RANK|WORLD_SIZE)(?=')", ast.unparse(statement))
            if source.search(" ".join(words)) or any(node.id in found for node in names):
                found.update(node.id for node in names if isinstance(node.ctx, ast.Store))
    return frozenset(found)
