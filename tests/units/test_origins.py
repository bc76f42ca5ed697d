"""The user's modules are found as they arrive, also where `sys.modules` does more than grow."""

import sys
import types

from nbddp._state.origins import OwnModules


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
