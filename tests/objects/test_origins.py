"""Which modules are the user's own."""

import sys
import types

from nbddp._objects.origins import is_library_file
from nbddp._usercode.tracking import OwnModules


def test_new_modules_are_found_after_a_reload_or_a_removal(monkeypatch, tmp_path):
    def load(name):
        module = sys.modules.pop(name, None) or types.ModuleType(name)
        module.__file__ = str(tmp_path / f"{name}.py")
        monkeypatch.setitem(sys.modules, name, module)

    own = OwnModules(from_now=True)
    load("first")
    assert own.new() == ["first"] and own.new() == []
    load("helper")
    load("first")  # as a reload that imports something new
    assert "helper" in own.new()
    del sys.modules["helper"]
    load("other")
    assert "other" in own.new()


def test_a_package_installed_beside_the_users_modules_is_a_library(monkeypatch, tmp_path):
    (info := tmp_path / "tool-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("tool/__init__.py,,\nsingle.py,,\n")
    monkeypatch.syspath_prepend(tmp_path)
    names = ("tool/inner.py", "single.py", "mine.py", "tools/mine.py")
    assert [is_library_file(str(tmp_path / name)) for name in names] == [True, True, False, False]
