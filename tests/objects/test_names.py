import ast

import pytest

from nbddp._objects.names import of_cell


@pytest.mark.parametrize(
    ("source", "reads", "binds"),
    [
        ("a = b", "b", "a"),
        ("n += 1", "n", "n"),
        ("a = 1; a + b", "b", "a"),
        ("a = a + 1", "a", "a"),
        ("if c: a = 1\na", "a c", ""),
        ("if c: a = 1\nelse: a = 2\na", "c", "a"),
        ("for x in xs: y = x\ny", "xs y", ""),
        ("with f() as g: g.read()", "f", "g"),
        ("try: a = 1\nexcept E as e: e\na", "E a", ""),
        ("del a", "a", ""),
        ("import a.b, c as d; from e import f; a, d, f", "", "a d f"),
        ("[x * k for x in xs]", "k xs", ""),
        ("class A:\n    lr = lr", "lr __name__", "A"),
        ("def f(a, b=c): return a + d + f()", "c d", "f"),
        ("def f():\n    x = 1\n    return lambda: x + y", "y", "f"),
        ("match p:\n    case [a, *b]: a + b + c", "p c", ""),
        ("globals()['a'] = globals()['b']", "b", "a"),
        ("model.eval()", "model", ""),
    ],
)
def test_reads_and_binds(source, reads, binds):
    names = of_cell(ast.parse(source))
    assert (names.reads, names.binds, names.dynamic) == (set(reads.split()), set(binds.split()), False)


@pytest.mark.parametrize("source", ["eval(text)", "globals()[name]", "locals()", "def f(): exec(text)"])
def test_computed_names_may_be_any(source):
    assert of_cell(ast.parse(source)).dynamic


def test_words_in_strings_that_are_looked_up():
    assert {"a", "limit"} <= of_cell(ast.parse("eval('a + 1'); frame.query('x < @limit')")).mentions
