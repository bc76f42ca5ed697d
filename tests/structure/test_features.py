"""A release that lacks what a `Feature` needs costs that feature and one notice; the installed ones lack nothing."""

import importlib
import importlib.util
import pkgutil
import sys
import threading
import types

import pytest

from nbddp import _compat, _host, _integrations
from nbddp._compat import features
from nbddp._compat.features import Feature
from nbddp._errors import NbddpError

LIBRARY = """
def double(x): return 2 * x

class Base:
    def method(self, x): return x
    @staticmethod
    def static(x): return x
    @classmethod
    def of_class(cls, x): return len(cls.__name__) * x

class Derived(Base): pass

Fixed = int
"""


@pytest.fixture
def library(monkeypatch):
    module = types.ModuleType("library")
    exec(LIBRARY, vars(module))
    monkeypatch.setitem(sys.modules, "library", module)
    monkeypatch.setattr(features, "TABLE", [])
    return module


@pytest.fixture
def notices(monkeypatch):
    said = []
    monkeypatch.setattr(_host, "current", types.SimpleNamespace(notice_once=said.append))
    return said


def row(**fields):
    return Feature("Counting", "library", "nothing is counted", **fields)


def plus_one(original, *args):
    return original(*args) + 1


@pytest.mark.parametrize(
    ("fields", "fault"),
    [
        ({"needs": ["library:double", "library:Base._gone"]}, "it has no library.Base._gone"),
        ({"needs": ["library._gone:double"]}, "it has no library._gone.double"),
        ({"probe": lambda: False}, "it does not behave as nbddp expects"),
        ({"probe": lambda: 1 // 0}, "trying it raised ZeroDivisionError"),
    ],
)
def test_a_row_that_fails_gives_one_notice_and_patches_nothing(library, notices, fields, fault):
    feature = row(patches={"library:double": plus_one}, **fields)
    assert feature.fault.startswith(fault)
    assert (notices, features.missed()) == ([], [])  # nobody has wanted it yet
    feature.install()
    assert not feature.holds
    assert library.double(3) == 6
    assert features.missed() == [feature]
    assert notices == [
        f"Counting does not work with this release of library ({feature.fault}). Without it, nothing is counted."
    ]


def test_a_row_that_is_required_raises_each_time(library, notices):
    row(needs=["library:double"]).require()
    feature = row(needs=["library:_gone"])
    for _ in range(2):
        with pytest.raises(NbddpError, match=r"it has no library\._gone.*nothing is counted\. Upgrade"):
            feature.require()
    assert notices == []


def test_a_probe_may_wait_for_a_thread_that_probes(library):
    """As when it imports a library that another thread is importing, under a hook."""
    other = threading.Thread(target=row(needs=["library:double"]).install)

    def probe():
        other.start()
        other.join(10)
        return not other.is_alive()

    assert row(probe=probe).holds


def test_patches_are_made_all_or_none(library, notices):
    row(patches={"library:double": plus_one, "library:_gone": plus_one}).install()
    with pytest.raises(TypeError):
        row(patches={"library:double": plus_one, "library:Fixed.bit_length": plus_one}).install()
    assert library.double(3) == 6


@pytest.mark.parametrize("owner", ["Base", "Derived"])
def test_each_kind_of_function_is_patched_once(library, notices, owner):
    targets = ["double", f"{owner}.method", f"{owner}.static", f"{owner}.of_class"]
    feature = row(patches={f"library:{target}": plus_one for target in targets})
    feature.install()
    feature.install()
    derived = library.Derived()
    assert (library.double(3), derived.method(3), derived.static(3), derived.of_class(3)) == (7, 4, 4, 22)
    assert (library.Derived.static(3), library.Derived.of_class(3)) == (4, 22)
    assert (library.double.__module__, library.double.__name__, notices) == ("library", "double", [])


def test_patches_for_a_block_leave_nothing_behind(library):
    before = [dict(vars(owner)) for owner in (library, library.Base, library.Derived)]
    targets = ["library:double", "library:Base.static", "library:Derived.method"]
    with pytest.raises(KeyboardInterrupt), row(needs=targets).patched(dict.fromkeys(targets, plus_one)):
        assert (library.double(3), library.Base.static(3), library.Derived().method(3)) == (7, 4, 4)
        raise KeyboardInterrupt
    assert [dict(vars(owner)) for owner in (library, library.Base, library.Derived)] == before


def test_every_row_holds_on_the_installed_libraries():
    for package in (_compat, _integrations):
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            importlib.import_module(module.name)
    installed = [feature for feature in features.TABLE if importlib.util.find_spec(feature.library)]
    assert [feature.notice for feature in installed if feature.fault] == []
