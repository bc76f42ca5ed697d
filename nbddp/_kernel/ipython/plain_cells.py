"""Looks at each plain cell before it runs: to fetch what it needs, to warn of per-rank values, to see writes.

A cell is left as it is while the ranks have nothing that the notebook has not.
"""

from __future__ import annotations

import ast
import builtins
import logging
import sys
from typing import Any

from IPython.core.error import InputRejected

from nbddp._compat import seed_hooks
from nbddp._compat.import_hooks import is_fully_imported
from nbddp._errors import NbddpError
from nbddp._kernel.advice import failures
from nbddp._kernel.ipython.cell_source import magics_in
from nbddp._kernel.session import Session
from nbddp._kernel.variables import Reach
from nbddp._objects import names as analysis

_log = logging.getLogger(__name__)
_LET_GO = "__nbddp_let_go__"
_LISTING_MAGICS = frozenset({"who", "whos", "who_ls", "store", "debug", "run"})


class Watch(ast.NodeTransformer):
    """IPython calls `visit` with each plain cell's tree, and with the code that `%time` and its like run."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._variables = session.variables
        #: What the running cell is sure to bind, if it runs to its end.
        self.binds: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, ast.Module) or _is_ours(node):
            return node
        try:
            return self._freeing(self._watch(node))
        except InputRejected:
            raise
        except Exception as error:  # IPython would drop this transformer for good, and later cells would read stale
            _log.debug("a plain cell could not be analysed", exc_info=True)
            self._session.say(
                f"this cell could not be analysed ({type(error).__name__}), so what it assigns may not replace the "
                "ranks' own values. If results were left on the ranks, run `%ddp pull` and then this cell again."
            )
            return node

    def _freeing(self, tree: ast.Module) -> ast.Module:
        """After `del model`, the cell's next statement may need the GPU's memory, so nbddp lets go of it too."""
        if is_fully_imported("torch") and sys.modules["torch"].cuda.is_initialized():
            vars(builtins)[_LET_GO] = self._let_go
            for index, statement in reversed(list(enumerate(tree.body[:-1]))):
                names = (node.id for target in getattr(statement, "targets", ()) for node in _names_in(target))
                if any(map(self._variables.is_shared, names)):
                    call = ast.Expr(ast.Call(ast.Name(_LET_GO, ast.Load()), [], []))
                    tree.body.insert(index + 1, ast.copy_location(call, statement))
        return ast.fix_missing_locations(tree)

    def _let_go(self) -> None:
        with self._session.working(beside=True):  # entering it does that
            pass

    def _watch(self, tree: ast.Module) -> ast.Module:
        self._variables.libraries.may_have_changed = True
        self._variables.modules.note_assignments(tree)
        self._variables.modules.note_changes(tree)
        if not (
            self._session.background or self._variables.any_shared or self._variables.any_apart or seed_hooks.unwrapped
        ):
            return tree
        try:
            used = analysis.of_cell(tree)
        except SyntaxError:  # IPython is about to say so
            return tree
        self._variables.note_plain_cell(used)
        self.binds |= used.binds
        if not (self._variables.any_apart or seed_hooks.unwrapped):
            return tree
        try:
            with self._session.working(beside=True):
                reach = self._prepare_for(tree, used)
        except (NbddpError, KeyboardInterrupt) as error:
            # IPython lets only this class of exception stop a cell.
            rejected = type(type(error).__name__, (InputRejected,), {})(str(error))
            shown = error if isinstance(error, NbddpError) else failures.stopped([], "fetching was stopped")
            rejected._render_traceback_ = shown._render_traceback_  # type: ignore[union-attr]
            raise rejected from None
        if not self._variables.any_apart:
            return tree
        return self._variables.plain_watch.begin(tree, reach, used.reads | used.attributes)

    def _prepare_for(self, tree: ast.Module, used: analysis.Names) -> Reach:
        variables, nodes = self._variables, list(ast.walk(tree))
        loaded = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}
        updated = {n.target.id for n in nodes if isinstance(n, ast.AugAssign) and isinstance(n.target, ast.Name)}
        roots = (used.reads & (loaded | updated)) | used.mentions
        while True:  # what is pulled may lead to more
            reach = variables.reach(roots, everything=_sees_all_variables(tree, used, roots))
            if not reach.behind:
                break
            with self._session.showing(beside=True):
                variables.pull(reach.behind)
        for name in reach.names:  # `from random import seed`, which the cell is about to call
            seed_hooks.unwrapped.get(id(variables.namespace.get(name)), lambda: None)()
        perhaps_assigned = used.writes - used.binds - updated  # as in `with no_grad(): out = ...`, then `out`
        variables.notices.point_out_differences(reach.names - perhaps_assigned)
        return reach


def _names_in(target: ast.expr) -> list[ast.Name]:
    return [node for node in ast.walk(target) if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)]


def _sees_all_variables(tree: ast.Module, used: analysis.Names, roots: set[str]) -> bool:
    """Whether it has a way to variables that it does not name."""
    by_sys_modules = "sys" in roots and "modules" in used.attributes
    by_attribute = not used.attributes.isdisjoint(["__main__", "user_ns"])
    return used.dynamic or by_sys_modules or by_attribute or not _LISTING_MAGICS.isdisjoint(magics_in(tree))


def _is_ours(tree: ast.Module) -> bool:
    """Whether it is the call that IPython makes of `%ddp` or `%%ddp`, also under another cell magic."""
    match tree.body:
        case [ast.Expr(ast.Call(args=arguments))] if magics_in(tree):
            texts = [str(argument.value) for argument in arguments if isinstance(argument, ast.Constant)]
            return bool(texts) and (texts[0] == "ddp" or texts[-1].lstrip().startswith("%%ddp"))
    return False
