"""What keeps the source easy to find one's way in. import-linter holds the direction of imports."""

import ast
from collections import Counter
from pathlib import Path

import nbddp

FILES = sorted(Path(nbddp.__file__).parent.rglob("*.py"))


def test_no_folder_has_more_than_15_files():
    assert {folder: count for folder, count in Counter(path.parent for path in FILES).items() if count > 15} == {}


def test_no_file_name_is_used_twice():
    counts = Counter(path.name for path in FILES if path.name != "__init__.py")
    assert [name for name, count in counts.items() if count > 1] == []


def test_every_module_opens_with_a_docstring():
    assert [path for path in FILES if not ast.get_docstring(ast.parse(path.read_text()))] == []
