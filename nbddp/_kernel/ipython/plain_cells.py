"""Looks at each plain cell before it runs: to fetch what it needs, to warn of per-rank values, to see assignments."""

from __future__ import annotations

import ast
import gc
import sys
import types
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from IPython.core.error import InputRejected

from nbddp._compat import seed_hooks
from nbddp._errors import NbddpError
from nbddp._kernel.advice import failures
from nbddp._kernel.ipython import assignments
from nbddp._kernel.ipython.cell_source import magics_in
from nbddp._kernel.variables.notebook_side import Shared
from nbddp._objects import names as analysis
from nbddp._objects.kinds.base import ATOMS
from nbddp._objects.table import UNBOUND
from nbddp._protocol.records import Key
from nbddp._rules.ledger import EVERY

if TYPE_CHECKING:
    from nbddp._kernel.session import Session

_LISTING_MAGICS = frozenset({"who", "whos", "who_ls", "store", "debug", "run"})


class Watch(ast.NodeTransformer):
    """IPython calls `visit` with each plain cell's tree, and with the code that `%time` and its like run."""

    def __init__(self, session: Session) -> None:
        self._session, self._shared = session, session.shared
        self._marker = assignments.Marker(session.shared, session.outbound)

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.Module) or _is_ours(node):
            return node
        try:
            return self._watch(node)
        except InputRejected:
            raise
        except Exception as error:  # IPython would drop this transformer for good, and later cells would read stale
            self._shared.say(
                f"this cell could not be analysed ({type(error).__name__}), so what it assigns may not replace the "
                "ranks' own values. If results were left on the ranks, run `%ddp pull` and then this cell again."
            )
            return node

    def _watch(self, node: ast.Module) -> Any:
        shared = self._shared
        self._session.outbound.modules.note_assignments(node)
        if not (shared.behind or shared.ledger.own or shared.ledger.shelved or seed_hooks.unwrapped):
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
        return ast.fix_missing_locations(self._marker.visit(node))

    def _prepare_for(self, tree: ast.Module, used: analysis.Names) -> None:
        shared = self._shared
        loaded = {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        updated = {
            n.target.id for n in ast.walk(tree) if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)
        }
        roots = (used.reads & (loaded | updated)) | used.mentions
        with self._session.working():
            while True:
                try:
                    names, keys, complete = _reach(shared, roots, 200_000 if shared.behind else 2_000)
                except Exception:  # a proxy or a tensor subclass that refuses to be looked into may lead anywhere
                    names, keys, complete = set(roots), set(), False
                complete &= used.attributes.isdisjoint(
                    ["__main__", "user_ns", *(["modules"] if "sys" in names else [])]
                )
                complete &= "__main__" not in names and not used.dynamic and _LISTING_MAGICS.isdisjoint(magics_in(tree))
                wanted = shared.ledger.reach([*names, *keys], EVERY) & shared.behind if complete else set(shared.behind)
                if not wanted:
                    break
                with self._session.showing_transfers():
                    shared.pull(wanted)
            for name in names:  # `from random import seed`, which the cell is about to call
                seed_hooks.unwrapped.get(id(shared.namespace.get(name)), lambda: None)()
            perhaps_assigned = used.writes - used.binds - updated  # as in `with no_grad(): out = ...`, then `out`
            for name in sorted((names & shared.ledger.names) - shared.noticed - perhaps_assigned):
                shared.noticed.add(name)
                if shared.ledger.differs(name):
                    shared.say(
                        f"`{name}` differs by rank, and the notebook has rank 0's. nbddp.per_rank({name!r}) lists them "
                        "all; inside a %%ddp cell, nbddp.gather or nbddp.mean combines them."
                    )


def _is_ours(tree: ast.Module) -> bool:
    call = tree.body[0].value if len(tree.body) == 1 and isinstance(tree.body[0], ast.Expr) else None
    texts = [arg.value for arg in call.args if isinstance(arg, ast.Constant)] if isinstance(call, ast.Call) else []
    return bool(texts and magics_in(tree)) and (texts[0] == "ddp" or str(texts[-1]).lstrip().startswith("%%ddp"))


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
        if type(obj) is dict and "__spec__" in obj:  # a module's globals
            continue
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
        elif torch and isinstance(obj, torch.Tensor) and not torch.nn.parameter.is_lazy(obj):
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
