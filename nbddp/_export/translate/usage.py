"""What each cell uses and changes, following the notebook's functions, classes and aliases.

Pure; used by the exporting process. Reads err towards too many: a cell that the ranks need must not be left to rank 0.
"""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from nbddp._export.translate import effects
from nbddp._export.translate.effects import Effects, executed, loaded, root
from nbddp._export.translate.magic_lines import RUNTIME
from nbddp._objects import names

Function = ast.FunctionDef | ast.AsyncFunctionDef
#: Calls whose result is made of the very objects in their receiver or arguments.
_VIEWS = re.compile(
    r"(named_)?(parameters|buffers|modules|children)|get_submodule|state_dict|values|items|get|getattr"
    r"|view|detach|numpy|enumerate|zip|reversed|iter"
)


@dataclass
class Usage:
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    #: The writes that are certain.
    binds: set[str] = field(default_factory=set)
    #: Imports that an earlier cell has made already.
    repeats: set[str] = field(default_factory=set)
    dynamic: bool = False
    #: The functions that it calls which assign global names.
    global_setters: set[str] = field(default_factory=set)
    effects: Effects = field(default_factory=Effects)
    #: What its strings and imports may name on disk.
    words: set[str] = field(default_factory=set)
    #: For each variable after the cell, the variables whose objects it may hold.
    holds: Mapping[str, frozenset[str]] = field(default_factory=dict)


def closure(start: Iterable[str], edges: Mapping[str, Iterable[str]]) -> set[str]:
    found = set(start)
    pending = list(found)
    for name in pending:
        new = set(edges.get(name, ())) - found
        found |= new
        pending += new
    return found


class Tracker:
    """Give it the cells in order."""

    def __init__(self) -> None:
        self.imports: dict[str, str] = {RUNTIME: RUNTIME, "nbddp": "nbddp"}
        self.bound: set[str] = set()
        #: The bound names, without those of modules, functions and classes that never change.
        self.variables: set[str] = set()
        self._imported: set[tuple[str, str]] = set()
        self._definitions: dict[str, Function | ast.ClassDef] = {}
        #: The code that a variable's value may run later. It looks its globals up only then.
        self._carries: dict[str, set[ast.AST]] = defaultdict(set)
        self._holds: dict[str, frozenset[str]] = defaultdict(frozenset)
        #: A narrower `_holds`: changing the variable in place changes these too.
        self._aliases: dict[str, set[str]] = defaultdict(set)
        self._names: dict[ast.AST, names.Names] = {}

    def add(self, tree: ast.Module, modules: Iterable[str] = ()) -> Usage:
        own = names.of_cell(tree)
        usage = Usage(own.reads | own.mentions, set(own.writes), set(own.binds), dynamic=own.dynamic)
        self.imports.update({module: module for module in modules})
        carried = {code for name in usage.reads for code in self._carries[name]}
        imported, origins = set(self._imported), dict(self.imports)
        for node in at_top_level(tree):
            self._follow(node, usage)
        new = {name for name, _ in self._imported - imported}
        usage.repeats = {name for name in usage.repeats - new if origins.get(name) == self.imports.get(name)}
        self.bound |= own.writes

        usage.words = effects.words(tree) | own.imports
        pending = list(carried | {code for name in usage.reads for code in self._carries[name]})
        for code in pending:
            inner = self._names_in(code)
            usage.reads |= inner.reads | inner.mentions | (inner.writes - inner.binds)
            usage.dynamic |= inner.dynamic
            usage.words |= effects.words(code) | inner.imports
            pending += {more for name in inner.reads for more in self._carries[name]}.difference(pending)

        usage.effects.add(effects.of(tree.body, self.imports))
        for function, arguments in self._called(tree):
            self._add_call(usage, function, arguments)
        usage.effects.mutated = closure(usage.effects.mutated, self._aliases)
        self.variables |= usage.writes - set(self._definitions) - set(self.imports)
        self.variables |= usage.effects.mutated & self.bound
        usage.holds = dict(self._holds)
        return usage

    def _follow(self, node: ast.AST, usage: Usage) -> None:
        if isinstance(node, ast.Import | ast.ImportFrom):
            self._import(node, usage)
        elif isinstance(node, Function | ast.ClassDef):
            self._definitions[node.name] = node
            self._carries[node.name].add(node)
            for decorator in node.decorator_list:  # a registry may keep it
                self._carries[root(decorator)].add(node)
        elif isinstance(node, ast.Assign):
            self._flow(node.targets, node.value, usage)
        elif isinstance(node, ast.AnnAssign | ast.AugAssign | ast.NamedExpr) and node.value:
            self._flow([node.target], node.value, usage)
        elif isinstance(node, ast.For | ast.AsyncFor | ast.comprehension):
            self._flow([node.target], node.iter, usage)
        elif isinstance(node, ast.withitem) and node.optional_vars:
            self._flow([node.optional_vars], node.context_expr, usage)
        elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
            is_method = isinstance(call.func, ast.Attribute) and root(call) not in self.imports
            self._flow([call.func] if is_method else [], call, usage)  # `hooks.append(f)` keeps `f`

    def _import(self, node: ast.Import | ast.ImportFrom, usage: Usage) -> None:
        for alias in node.names:
            if alias.name == "*":
                usage.effects.settings.add(ast.unparse(node))
                continue
            name = alias.asname or alias.name.partition(".")[0]
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            origin = full if alias.asname or isinstance(node, ast.ImportFrom) else name
            usage.repeats.add(name)
            self._imported.add((name, full))
            self.imports[name] = origin

    def _flow(self, targets: list[ast.expr], value: ast.expr, usage: Usage) -> None:
        sources = loaded(value)
        code = {part for name in sources for part in self._carries[name]}
        code |= {part for part in ast.walk(value) if isinstance(part, ast.Lambda | ast.GeneratorExp)}
        for target in targets:
            parts = list(ast.walk(target))
            rebound = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
            for name in rebound:
                self._aliases[name] |= _viewed(value) - set(self.imports)
                if name in usage.writes:
                    self.imports.pop(name, None)
                    self._definitions.pop(name, None)
                    usage.repeats.discard(name)
            for name in rebound or {root(target)}:
                self._carries[name] |= code
                self._holds[name] |= sources - set(self.imports) - set(self._definitions)

    def _names_in(self, code: ast.AST) -> names.Names:
        if code not in self._names:
            statement = ast.Expr(code) if isinstance(code, ast.expr) else code
            assert isinstance(statement, ast.stmt)
            self._names[code] = names.of_cell(ast.fix_missing_locations(ast.Module([statement], [])))
        return self._names[code]

    def _called(self, tree: ast.Module) -> list[tuple[Function, set[str]]]:
        """The notebook's functions that running `tree` visibly calls, each with the variables that it is given."""
        called: dict[Function, set[str]] = {}
        pending: list[tuple[ast.AST, set[str]]] = [(tree, set())]
        for scope, given in pending:
            for node, _ in executed(scope):
                calls = [node] if isinstance(node, ast.Call) else getattr(node, "decorator_list", [])
                for call in calls:
                    for function in self._callees(call.func if isinstance(call, ast.Call) else call):
                        if function not in called:
                            pending.append((ast.Module(function.body, []), called.setdefault(function, set())))
                        called[function] |= given | loaded(call)
        return list(called.items())

    def _callees(self, callee: ast.expr) -> list[Function]:
        wanted = callee.attr if isinstance(callee, ast.Attribute) else "__init__"
        if isinstance(callee, ast.Name):
            candidates: list[ast.AST | None] = [
                self._definitions.get(name) for name in closure([callee.id], self._aliases)
            ]
        else:
            candidates = [code for code in self._carries[root(callee)] if isinstance(code, ast.ClassDef)]
        members = [part for code in candidates if isinstance(code, ast.ClassDef) for part in code.body]
        methods = [part for part in members if isinstance(part, Function) and part.name == wanted]
        return methods + [code for code in candidates if isinstance(code, Function)]

    def _add_call(self, usage: Usage, function: Function, arguments: set[str]) -> None:
        inner, used = effects.of(function.body, self.imports), self._names_in(function)
        if assigned := used.writes - {function.name}:
            usage.writes |= assigned
            usage.global_setters.add(function.name)
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        if function.name == "__init__":
            parameters.discard("self")
        # Which argument a parameter stands for is left to the check at run time, unless there is no doubt.
        variables = arguments & self.variables
        through_argument = len(variables) == 1 and inner.mutated & parameters
        inner.mutated = (inner.mutated & used.reads) | (variables if through_argument else set())
        if inner.paths & parameters:
            inner.paths |= arguments | {word for word in usage.words if "." in word}
        usage.effects.add(inner)


def at_top_level(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all below it, without the insides of functions and classes."""
    yield node
    if not isinstance(node, Function | ast.ClassDef):
        for child in ast.iter_child_nodes(node):
            yield from at_top_level(child)


def _viewed(value: ast.expr) -> set[str]:
    """The variables that `value` is a part of, rather than a result of."""
    if isinstance(value, ast.Name):
        return {value.id}
    if isinstance(value, ast.Attribute | ast.Subscript | ast.Starred):
        return _viewed(value.value)
    if isinstance(value, ast.Call) and _VIEWS.fullmatch(ast.unparse(value.func).rpartition(".")[2]):
        return {name for part in (value.func, *value.args) for name in _viewed(part)}
    return set()
