"""Which of the user's files are packed for other machines, and how a node mirrors them."""

import importlib
import sys

import pytest

from nbddp._protocol import shipping
from nbddp._usercode import shipping_in, shipping_out


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "home")

    def write_(files):
        for name, text in files.items():
            (path := tmp_path / "home" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        importlib.invalidate_caches()

    return write_


def files_in(items):
    return {inner for item in items.values() for inner in shipping.decode_files(item)}


def test_imports_are_followed_without_being_run(write):
    write({"first.py": "import os, torch\nfrom second.deep import x\n1 / 0", "second/deep.py": "", "unused.py": ""})
    write({"second/labels.json": "{}", "second/.hidden.py": ""})
    assert files_in(shipping_out.Shipper().items(["first", "absent"])) == {"first.py", "second/deep.py"}
    assert "first" not in sys.modules


def test_a_package_takes_its_small_text_files(write):
    write({"pack/__init__.py": "", "pack/a.yaml": "1", "pack/big.csv": "1" * (1 << 20), "pack/weights.pt": ""})
    assert files_in(shipping_out.Shipper().items(["pack"])) == {"pack/__init__.py", "pack/a.yaml"}


def test_absences_are_explained(write):
    write({"vast.py": "#" * (9 << 20), "unseen.py": ""})
    assert shipping_out.Shipper().items(["vast"]) == {}
    assert "more than 8.0 MiB" in shipping_out.why_absent("vast")
    assert "installed package" in shipping_out.why_absent("pytest")
    assert "`import unseen`" in shipping_out.why_absent("unseen")
    assert shipping_out.why_absent("nowhere_at_all") == ""


def test_the_mirror_follows_edits_and_deletions(write, tmp_path, monkeypatch):
    monkeypatch.setenv(shipping.MODULES_FOLDER, str(mirror := tmp_path / "mirror"))
    write({"pack/__init__.py": "A = 1", "pack/old.py": ""})
    packer, path = shipping_out.Shipper(), list(sys.path)
    shipping_in.install(packer.items(["pack"]))
    assert sys.path[0] == str(mirror) and (mirror / "pack/old.py").exists()
    sys.path[:] = path
    write({"pack/__init__.py": "A = 22"})
    (tmp_path / "home/pack/old.py").unlink()
    shipping_in.install(packer.items([]))
    assert {file.name: file.read_text() for file in (mirror / "pack").iterdir()} == {"__init__.py": "A = 22"}
