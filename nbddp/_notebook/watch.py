"""Looks at each plain cell before it runs: to fetch what it needs, to warn of per-rank values, to see assignments."""

from __future__ import annotations

import ast
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from IPython.core.error import InputRejected

from nbddp._errors import NbddpError
from nbddp._notebook.ledger import EVERY
from nbddp._notebook.shared import Shared
from nbddp._notebook.source import magics_in
from nbddp._notebook.views import failures
from nbddp._protocol.records import Key, Kind, Trait
from nbddp._state import names as analysis
from nbddp._state.kinds.base import ATOMS
from nbddp._state.origins import is_library
from nbddp._state.table import UNBOUND

if TYPE_CHECKING:
    from nbddp._notebook.session import Session

_OVERWRITING = frozenset({"clear", "fill", "load_state_dict", "zero_grad"})
_LISTING_MAGICS = frozenset({"who", "whos", "who_ls", "store", "debug", "run"})
_watchers: list[Watch] = []


class Watch(ast.NodeTransformer):
    """IPython calls `visit` with each plain cell's tree, and with the code that `%time` and its like run."""

    def __init__(self, session: Session) -> None:
        self._session, self._shared = session, session.shared
        _watchers[:] = [self]

    def visit(self, node: ast.AST) -> Any:
        shared = self._shared
        if not isinstance(node, ast.Module) or _is_ours(node):
            return node
        self._session.module_attributes |= assigned_in_modules(node, shared.namespace.variables)
        if not (shared.behind or shared.ledger.own or shared.ledger.shelved):
            return node
        try:
            used = analysis.of_cell(node)
        except SyntaxError:  # IPython is about to say so
            return node
        try:
            self._prepare_for(node, used)
        except (NbddpError, KeyboardInterrupt) as error:
            # IPython lets only this class of exception stop a cell.
            rejected = type(type(error).__name__, (InputRejected,), {})(str(error))
            shown = error if isinstance(error, NbddpError) else failures.stopped([], "fetching was stopped")
            rejected._render_traceback_ = shown._render_traceback_  # type: ignore[union-attr]
            raise rejected from None
        return ast.fix_missing_locations(_Marker(shared).visit(node))

    def _prepare_for(self, tree: ast.Module, used: analysis.Names) -> None:
        shared = self._shared
        loaded = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        updated = {
            n.target.id for n in ast.walk(tree) if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
        }
        roots = (used.reads & (loaded | updated)) | used.mentions
        with self._session.working():
            while True:
                names, keys, complete = _reach(shared, roots, 200_000 if shared.behind else 2_000)
                complete &= not used.dynamic and _LISTING_MAGICS.isdisjoint(magics_in(tree))
                wanted = shared.ledger.reach([*names, *keys], EVERY) & shared.behind if complete else set(shared.behind)
                if not wanted:
                    break
                with self._session.showing_transfers():
                    shared.pull(wanted)
            for name in sorted((names & shared.ledger.names) - shared.noticed):
                shared.noticed.add(name)
                if shared.ledger.differs(name):
                    shared.say(
                        f"`{name}` differs by rank, and the notebook has rank 0's. nbddp.per_rank({name!r}) lists them "
                        "all; inside a %%ddp cell, nbddp.gather or nbddp.mean combines them."
                    )

    def level(self, name: str | None, obj: Any, deep: bool) -> None:
        """The notebook has assigned this, perhaps the very value that it had: the ranks' own values give way."""
        shared = self._shared
        if name is not None and (key := shared.table.keys.get(id(obj))) is None:
            shared.forget([name])
        elif key := shared.table.keys.get(id(obj)):
            bulk = shared.ledger.base.get(key) and shared.ledger.base[key].kind in (Kind.TENSOR, Kind.VIEW)
            skip = (lambda record: record.traits & Trait.TRAINABLE) if name else None
            keys = shared.ledger.reach([name or key], EVERY, names=False, stop=skip) if deep or bulk else [key]
            shared.ledger.level(keys)


def assigned(name: str | None, obj: Any, deep: bool) -> None:
    """Called from the marks that `_Marker` puts into a plain cell."""
    for watcher in _watchers:
        watcher.level(name, obj, deep)


class _Marker(ast.NodeTransformer):
    """Marks the statements that write to a per-rank variable, since writing an equal value leaves no trace."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared

    def _is_shared(self, node: ast.AST) -> bool:
        root = _root(node)
        return root is not None and root in self._shared.ledger.names

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.expr):
            return node
        self.generic_visit(node)
        if (
            isinstance(node, ast.Expr)
            and isinstance(node.value, ast.Call)
            and isinstance(node.value.func, ast.Attribute)
        ):
            method = node.value.func
            if (method.attr in _OVERWRITING or method.attr in ("zero_", "fill_", "copy_")) and self._is_shared(
                method.value
            ):
                return [_mark(node, None, method.value, True), node]  # before it, so that it stays the last expression
        if isinstance(node, ast.For):
            node.body[:0] = self._marks(node, [node.target])
        elif isinstance(node, ast.Assign):
            return [node, *self._marks(node, node.targets)]
        elif isinstance(node, ast.AugAssign) or (isinstance(node, ast.AnnAssign) and node.value):
            return [node, *self._marks(node, [node.target])]
        return node

    def _marks(self, statement: ast.stmt, targets: Iterable[ast.expr]) -> Iterator[ast.stmt]:
        for target in targets:
            if isinstance(target, ast.Tuple | ast.List):
                yield from self._marks(statement, target.elts)
            elif isinstance(target, ast.Name) and self._is_shared(target):
                yield _mark(statement, target.id, target, True)
            elif isinstance(target, ast.Attribute | ast.Subscript) and self._is_shared(target.value):
                yield _mark(statement, None, target.value, False)


def _mark(at: ast.stmt, name: str | None, value: ast.expr, deep: bool) -> ast.stmt:
    call = f"__import__({__name__!r}, fromlist=['_']).assigned({name!r}, {ast.unparse(value)}, {deep})"
    mark = ast.parse(call).body[0]
    for node in ast.walk(mark):
        ast.copy_location(node, at)
    return mark


def _root(node: ast.AST) -> str | None:
    """The name at the start of a path such as `a.b['c']`, if following the path again has no effect."""
    while isinstance(node, ast.Attribute) or (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _is_ours(tree: ast.Module) -> bool:
    call = tree.body[0].value if len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr) else None
    texts = [arg.value for arg in call.args if isinstance(arg, ast.Constant)] if isinstance(call, ast.Call) else []
    return bool(texts and magics_in(tree)) and (texts[0] == "ddp" or str(texts[-1]).lstrip().startswith("%%ddp"))


def assigned_in_modules(tree: ast.AST, variables: dict[str, Any]) -> set[str]:
    """`config.LR = 0.1` on a module of the user's, as "config:LR". The ranks' own import of it would miss that."""
    found = set()
    for node in ast.walk(tree):
        stored = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
        called = isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        path: Any = node if stored else node.func.value if called else None  # type: ignore[attr-defined]
        while isinstance(path, ast.Attribute | ast.Subscript) and not isinstance(path.value, ast.Name):
            path = path.value
        module = variables.get(path.value.id) if isinstance(path, ast.Attribute) else None  # type: ignore[attr-defined]
        if isinstance(module, types.ModuleType) and not is_library(module.__name__):
            value = vars(module).get(path.attr)
            if not isinstance(value, type | types.ModuleType) and (stored or isinstance(value, list | dict | set)):
                found.add(f"{module.__name__}:{path.attr}")
    return found


def _reach(shared: Shared, roots: Iterable[str], most: int) -> tuple[set[str], set[Key], bool]:
    """The names and the shared objects that code reading `roots` can get at, and whether that is all of them."""
    variables, torch = shared.namespace.variables, sys.modules.get("torch")
    names: set[str] = set()
    keys: set[Key] = set()
    seen: dict[int, Any] = {id(variables): variables}
    pending: list[Any] = []
    complete = True

    def read(more: Iterable[str]) -> None:
        pending.extend(shared.namespace.get(name) for name in set(more) - names)
        names.update(more)

    read(set(roots))
    while pending and len(seen) < most:
        obj = pending.pop()
        if type(obj) in ATOMS or obj is UNBOUND or id(obj) in seen or isinstance(obj, types.ModuleType):
            continue
        seen[id(obj)] = obj
        keys.update(filter(None, [shared.table.keys.get(id(obj))]))
        if isinstance(obj, types.FunctionType):
            if obj.__globals__ is variables:
                read(analysis.of_code(obj.__code__).reads)
                complete &= not analysis.of_code(obj.__code__).dynamic
            pending += [*(obj.__closure__ or ()), obj.__defaults__, obj.__kwdefaults__, vars(obj)]
        elif isinstance(obj, type):
            pending += [*vars(obj).values(), *obj.__bases__] if obj.__module__ == "__main__" else []
        elif isinstance(obj, types.GeneratorType | types.CoroutineType):
            complete = False
        elif torch and isinstance(obj, torch.Tensor):
            pending += (
                [obj.untyped_storage()] if obj.layout is torch.strided and type(obj).__module__ != "__main__" else []
            )
            pending += [obj.grad] if obj.is_leaf else []
        elif torch and isinstance(obj, torch.UntypedStorage):
            complete &= obj.resizable() or id(obj) in shared.table.keys  # else it may be over a shared array
        elif type(obj).__name__ in ("ndarray", "memmap"):
            pending += [obj.base, *(obj.flat[:most] if obj.dtype == object else ())]
        else:
            pending += [type(obj), *gc.get_referents(obj)]
    return names, keys, complete and not pending
