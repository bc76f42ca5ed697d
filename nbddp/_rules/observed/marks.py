"""Sees a cell's own statements write to what cannot be watched: a name, a container, an array, a class, a module.

`d[k] = 0` becomes `(site(d) if site else d)[k] = 0`, so that everything is evaluated once, and in its order. A site
gives back the very object, unless that differs by rank: then a go-between does the write, and reports it if it went
through. After enough writes the site's name is None, and all that is left of the mark is one test. A long
`for` loop does without even that: once all its sites are None, it goes on in an unmarked copy.
"""

from __future__ import annotations

import ast
import builtins
import collections
import copy
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from nbddp._rules.observed import OVERWRITING, Observer, doubts, is_array, is_tensor
from nbddp._rules.observed.attribute_watch import MOST_WRITES

_CONTAINERS = (dict, list, set, collections.deque)
_numbers = itertools.count()


class Marks(ast.NodeTransformer):
    """Marks the top-level code of cells. What it adds has the position of what it stands beside."""

    def __init__(self, observer: Observer, is_apart: Callable[[str], bool]) -> None:
        self._observer, self._is_apart = observer, is_apart
        self._sites: list[_Site] = []
        self._in_loop = False

    def remove(self) -> None:
        while self._sites:
            self._sites.pop().retire()

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda | ast.GeneratorExp):
            return node  # these outlast the cell
        outside, earlier = self._in_loop, len(self._sites)
        unmarked = copy.deepcopy(node) if isinstance(node, ast.For) else None
        self._in_loop |= isinstance(
            node, ast.For | ast.AsyncFor | ast.While | ast.ListComp | ast.SetComp | ast.DictComp
        )
        try:
            marked = self._marked(self.generic_visit(node))
            if unmarked and (sites := self._sites[earlier:]):
                self._go_on_in(unmarked, marked, sites)
            return marked
        finally:
            self._in_loop = outside

    def _go_on_in(self, unmarked: ast.For, marked: ast.For, sites: list[_Site]) -> None:
        """The copy is the loop's `else`, so a `break` in either ends both."""
        site = self._add(_Loop(self._observer, sites))
        marked.iter = _passed_to(site, marked.iter)
        unmarked.iter = _placed(ast.parse(f"{site}.take() if {site} else ()", mode="eval").body, unmarked.iter)
        unmarked.orelse, marked.orelse = marked.orelse, [unmarked]

    def _marked(self, node: ast.AST) -> Any:
        observer = self._observer
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                node.value = self._through(node.value, _Owner)
            case ast.Call(ast.Attribute(attr=name) as method) if name in doubts.WRITING or _is_in_place(name):
                method.value = self._through(method.value, _Owner)
            case ast.Call(ast.Name(name)) if observer.sure_writes(observer.table.namespace.get(name)):
                node.func = self._through(node.func, _setter)
            case ast.For(target) | ast.AsyncFor(target):
                node.body[:0] = self._after(node, [target])
            case ast.With(items) | ast.AsyncWith(items):
                node.body[:0] = self._after(node, [item.optional_vars for item in items])
            case ast.AugAssign(ast.Name(name) as target):
                return [node, *self._after_update(node, name, target)]
            case ast.Assign(targets):
                return [node, *self._after(node, targets)]
            case ast.AnnAssign(target, value=ast.expr()):
                return [node, *self._after(node, [target])]
            case ast.NamedExpr(ast.Name(name)) if self._is_apart(name):
                observer.doubts.add(name)
        return node

    def _after_update(self, node: ast.stmt, name: str, target: ast.expr) -> list[ast.stmt]:
        """`total += x` is most of many a loop, and even one test would slow it. It rarely leaves `total` as is."""
        observer, value = self._observer, self._observer.table.namespace.get(name)
        if is_array(value) and observer.concerns(value):
            return [self._statement(node, lambda: observer.called(observer.table.namespace.get(name), "fill"))]
        if self._in_loop and self._is_apart(name):
            observer.doubts.add(name)
        return [] if self._in_loop else self._after(node, [target])

    def _after(self, node: ast.stmt, targets: Iterable[ast.expr | None]) -> list[ast.stmt]:
        names = list(filter(self._is_apart, _names_in(targets)))
        return [self._statement(node, lambda: [*map(self._observer.bound, names)])] if names else []

    def _statement(self, beside: ast.stmt, report: Callable[[], object]) -> ast.stmt:
        site = self._add(_Statement(self._observer, report))
        return cast(ast.stmt, _placed(ast.parse(f"if {site}: {site}()").body[0], beside))

    def _through(self, operand: ast.expr, go_between: Callable[[Observer, Any], Any]) -> ast.expr:
        return _passed_to(self._add(_Operand(self._observer, go_between)), operand)

    def _add(self, site: _Site) -> str:
        """A builtin survives `%reset` and is not in `dir()`. A global is found sooner, which matters in a loop."""
        self._sites.append(site)
        vars(builtins)[site.name] = site
        if self._in_loop:
            self._observer.table.namespace.variables[site.name] = site
        return site.name


def _names_in(targets: Iterable[ast.expr | None]) -> Iterator[str]:
    for target in targets:
        match target:
            case ast.Name(name):
                yield name
            case ast.Tuple(members) | ast.List(members):
                yield from _names_in(members)
            case ast.Starred(member):
                yield from _names_in([member])


def _passed_to(site: str, operand: ast.expr) -> ast.expr:
    marked = _placed(ast.parse(f"{site}() if {site} else 0", mode="eval").body, operand)
    marked.body.args, marked.orelse = [operand], copy.deepcopy(operand)
    return cast(ast.expr, marked)


def _placed(node: Any, beside: ast.AST) -> Any:
    for part in ast.walk(node):
        ast.copy_location(part, beside)
    return node


def _is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.endswith("__")


class _Site:
    def __init__(self, observer: Observer) -> None:
        self.name, self._observer = f"__nbddp_{next(_numbers)}__", observer

    @property
    def is_resting(self) -> bool:
        return vars(builtins)[self.name] is None

    def rest(self) -> None:
        for scope in (vars(builtins), self._observer.table.namespace.variables):
            if self.name in scope:
                scope[self.name] = None

    def retire(self) -> None:
        """The builtin stays, since the cell is still running if it has run another."""
        self.rest()
        self._observer.table.namespace.variables.pop(self.name, None)


class _Statement(_Site):
    def __init__(self, observer: Observer, report: Callable[[], object]) -> None:
        super().__init__(observer)
        self._report = report

    def __call__(self) -> None:
        if not sys._getframe(1).f_code.co_flags & inspect.CO_OPTIMIZED:  # under `%timeit` its names are local ones
            self._report()
        self.rest()


class _Loop(_Site):
    """Gives the marked loop the first items, and the unmarked one the rest. Only iterators in C stand in between."""

    def __init__(self, observer: Observer, inside: list[_Site]) -> None:
        super().__init__(observer)
        self._inside = [site for site in inside if not isinstance(site, _Loop)]
        self._entries = 0
        self._rest: Iterable[Any] = ()

    def __call__(self, items: Iterable[Any]) -> Iterable[Any]:
        self._entries += 1
        if self._entries > MOST_WRITES:  # a short loop inside a long one
            self.rest()
            return items
        return itertools.chain.from_iterable(self._parts(itertools.chain(items)))

    def _parts(self, items: Iterator[Any]) -> Iterator[Iterator[Any]]:
        yield itertools.islice(items, MOST_WRITES)
        if not self.is_resting and all(site.is_resting for site in self._inside):
            self._rest = items
        else:
            yield items

    def take(self) -> Iterable[Any]:
        rest, self._rest = self._rest, ()
        return rest


class _Operand(_Site):
    def __init__(self, observer: Observer, go_between: Callable[[Observer, Any], Any]) -> None:
        super().__init__(observer)
        self._go_between, self._left = go_between, MOST_WRITES
        self._met: set[Any] = set()

    def __call__(self, operand: Any) -> Any:
        observer = self._observer
        concerned = self._go_between is _setter or observer.concerns(operand)
        self._left -= 1
        if concerned:
            self._met.add(observer.key_of(operand))
        if self._left <= 0:
            self.rest()
            for key in self._met - {None}:
                observer.doubts.add(key)
        return self._go_between(observer, operand) if concerned else operand


def _setter(observer: Observer, function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        result = function(*args, **kwargs)
        for name in observer.sure_writes(function):
            observer.bound(name)
        return result

    return call


class _Owner:
    """Stands for an object that differs by rank, for one store or one call of a method."""

    def __init__(self, observer: Observer, owner: Any) -> None:
        object.__setattr__(self, "held", (observer, owner))
        if is_tensor(owner):  # as `t.data` is, it may be a new one, which counts its own writes
            observer.watch_tensor(owner)

    def __getattribute__(self, name: str) -> Any:
        __tracebackhide__ = True
        observer, owner = _held(self)
        found = getattr(owner, name)
        if name not in doubts.WRITING or not callable(found) or not (isinstance(owner, _CONTAINERS) or is_array(owner)):
            return found

        def call(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            result = found(*args, **kwargs)
            observer.called(owner, name, () if name in OVERWRITING else (*args, kwargs))
            return result

        return call

    def __setattr__(self, name: str, value: Any) -> None:
        __tracebackhide__ = True
        observer, owner = _held(self)
        setattr(owner, name, value)
        observer.set_attribute(owner, name)

    def __getitem__(self, index: Any) -> Any:
        __tracebackhide__ = True
        return _held(self)[1][index]

    def __setitem__(self, index: Any, value: Any) -> None:
        __tracebackhide__ = True
        observer, owner = _held(self)
        owner[index] = value
        observer.set_item(owner, index)

    def __delitem__(self, index: Any) -> None:
        __tracebackhide__ = True
        observer, owner = _held(self)
        del owner[index]
        if type(index) is slice:
            observer.set_item(owner, index)


def _held(go_between: _Owner) -> tuple[Observer, Any]:
    held: tuple[Observer, Any] = object.__getattribute__(go_between, "held")
    return held
