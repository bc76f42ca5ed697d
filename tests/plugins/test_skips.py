"""The plugin, in a pytest of its own."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
import pytest
@pytest.fixture
def tool(): pytest.skip("no tool")
def test_listed(): pytest.skip("no GPU")
def test_listed_with_another_reason(): pytest.skip("no disk")
def test_unlisted(): pytest.skip("no GPU")
def test_fixture(tool): pass
@pytest.mark.skipif(True, reason="marked")
def test_marked(): pass
@pytest.mark.xfail
def test_expected(): assert False
def test_given_up(): pytest.xfail("known")
"""
UNLISTED = {"test_listed_with_another_reason", "test_unlisted", "test_fixture", "test_marked", "test_module.py"}


@pytest.mark.parametrize(("ci", "workers"), [("", 0), ("true", 0), ("true", 1)])
def test_only_unlisted_skips_fail_and_only_in_ci(tmp_path, ci, workers):
    shutil.copy(Path(__file__).with_name("skips.py"), tmp_path / "conftest.py")
    (tmp_path / "allowed_skips.txt").write_text("# why\n\n*::test_listed* | no GPU\ntest_listed_module.py | no hub\n")
    (tmp_path / "test_cases.py").write_text(TESTS)
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_listed_module.py").write_text("import pytest\npytest.skip('no hub', allow_module_level=True)")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "xdist.plugin", f"-n{workers}", "--continue-on-collection-errors"],
        env={**os.environ, "CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    failed = set(re.findall(r"^(?:FAILED|ERROR) (?:\S+::)?(\S+)", done.stdout, re.MULTILINE))
    assert (done.returncode, failed) == ((1, UNLISTED) if ci else (0, set())), done.stdout
    assert f" {2 if ci else 7} skipped, 2 xfailed" in done.stdout
