"""The setting and the environment variable that switch the debug log."""

import logging

import pytest
from traitlets import TraitError

from nbddp import _debug_log
from nbddp._errors import NbddpError
from nbddp._kernel.settings import Settings

log = logging.getLogger("nbddp.test")


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    _debug_log.follow_environment.cache_clear()
    yield
    _debug_log.follow_environment.cache_clear()
    _debug_log.write_to(None)


@pytest.mark.parametrize("path", ["absent/debug.log", ".", "nul\0"])
def test_a_bad_path_is_refused_and_the_log_goes_on(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = Settings(log_file="good.log")
    with pytest.raises(TraitError, match="debug log cannot be written to"):
        settings.log_file = path
    monkeypatch.chdir(tmp_path.parent)
    log.debug("still here")
    assert settings.log_file == "good.log" and "nbddp.test: still here" in (tmp_path / "good.log").read_text()


def test_the_environment_gives_the_default_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NBDDP_LOG_FILE", str(tmp_path / "debug.log"))
    settings = Settings()
    log.debug("on")
    settings.log_file = ""
    Settings()
    log.debug("off")
    assert (tmp_path / "debug.log").read_text().endswith("nbddp.test: on\n")
    assert not log.isEnabledFor(logging.DEBUG)


def test_a_bad_path_in_the_environment_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("NBDDP_LOG_FILE", str(tmp_path / "absent" / "debug.log"))
    with pytest.raises(NbddpError, match=r"No such file or directory.*NBDDP_LOG_FILE"):
        Settings()
