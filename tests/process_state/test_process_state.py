"""The table of settings, and what the kernel sends and takes by it. No process is needed: ranks are their reports."""

import importlib
import logging
import os
import pickle
import random
import sys
import types
from unittest import mock

import pytest

from nbddp import _host
from nbddp._process_state import environment, log_settings, setting_table
from nbddp._process_state.kernel_side import Surroundings
from nbddp._process_state.setting_table import SEEDED, Setting
from nbddp._rules.seeds import PYTHON
from nbddp._usercode.reloading import Reloader


@pytest.fixture
def notices(monkeypatch):
    said = []
    monkeypatch.setattr(_host.current, "notice", said.append)
    monkeypatch.setattr(setting_table, "_told", set())
    return said


@pytest.fixture
def library(monkeypatch):
    """A library with one setting, `level`, that has no row yet."""
    monkeypatch.setattr(setting_table, "TABLE", dict(setting_table.TABLE))
    monkeypatch.setitem(sys.modules, "tuned", types.SimpleNamespace(level=1))
    return sys.modules["tuned"]


def add_row(set_=lambda tuned, level: setattr(tuned, "level", level), **options):
    Setting("level", "tuned", lambda tuned: tuned.level, set_, **options)


@pytest.fixture
def kernel():
    kernel = Surroundings()
    yield kernel
    kernel.close()


def send(kernel, ranks=(0, 1), local=True):
    return kernel.outgoing(dict.fromkeys(ranks, local), (), False, ())


def test_healthy_settings_give_no_notice_and_are_sent_once(kernel, notices):
    first = send(kernel)
    assert first[0] is first[1] and pickle.loads(first[0]["working directory"])[0] == os.getcwd()
    assert send(kernel) == {0: {}, 1: {}}
    assert notices == []


def test_one_row_makes_a_setting_follow_both_ways(library, kernel):
    add_row()
    send(kernel)
    library.level = 2
    assert send(kernel) == {rank: {"level": pickle.dumps(2)} for rank in (0, 1)}
    kernel.incoming({0: {"level": pickle.dumps(3)}, 1: {}}, lead=0, local=True)
    assert library.level == 3
    assert send(kernel) == {0: {}, 1: {"level": pickle.dumps(3)}}


def test_a_rank_keeps_its_own_choice_unless_the_cell_is_discarded(library, kernel):
    add_row()
    send(kernel)
    kernel.incoming({0: {}, 1: {"level": pickle.dumps(3)}}, lead=0, local=True)
    assert send(kernel) == {0: {}, 1: {}}
    kernel.incoming({0: {"level": pickle.dumps(4)}, 1: {}}, lead=0, local=True, keep=False)
    assert (library.level, send(kernel)) == (1, {0: {"level": pickle.dumps(1)}, 1: {}})


def test_a_setting_of_a_library_that_the_kernel_lacks_reaches_a_new_rank(library, kernel, monkeypatch):
    add_row()
    monkeypatch.delitem(sys.modules, "tuned")
    send(kernel)
    kernel.incoming({0: {"level": pickle.dumps(3)}}, lead=0, local=True)
    kernel.lose(0)
    assert send(kernel)[0]["level"] == pickle.dumps(3)


def test_a_rank_does_not_report_a_preference(library):
    add_row(comes_back=False)
    assert "level" in setting_table.snapshot().keys() - setting_table.snapshot(preferences=False).keys()


def test_a_setting_that_cannot_be_pickled_gives_one_notice(library, notices):
    add_row(comes_back=False)
    library.level = (n for n in ())
    assert ["level" in setting_table.snapshot() for _ in range(2)] == [False, False]
    assert len(notices) == 1 and "'level' could not be read (TypeError" in notices[0]


def test_a_preference_that_is_refused_gives_one_notice_and_any_other_setting_raises(library, notices):
    add_row(lambda *_: int("x"), comes_back=False)
    for level in (2, 3):
        setting_table.apply({"level": pickle.dumps(level)})
    assert len(notices) == 1 and "'level' could not be set (ValueError" in notices[0]
    add_row(lambda *_: int("x"))
    with pytest.raises(ValueError, match="invalid literal"):
        setting_table.apply({"level": pickle.dumps(2)})


def test_a_flag_that_torch_refuses_to_read_is_not_set(monkeypatch):
    def refuse():
        raise RuntimeError("a mix of the legacy and new APIs")

    calls = []
    torch = types.SimpleNamespace(is_anomaly_enabled=refuse, set_anomaly_enabled=calls.append)
    monkeypatch.setitem(sys.modules, "torch", torch)
    setting_table.apply({"is_anomaly_enabled": pickle.dumps(False)})
    torch.is_anomaly_enabled = lambda: False
    setting_table.apply({"is_anomaly_enabled": pickle.dumps(True)})
    assert calls == [True]


def test_a_directory_that_is_gone_gives_a_notice(tmp_path, notices):
    setting_table.apply({"working directory": pickle.dumps((str(tmp_path / "gone"), 1))})
    assert len(notices) == 1 and "'working directory' could not be set" in notices[0]


@pytest.mark.parametrize(("name", "value"), [("PLAIN", ""), ("ODD:'\\é\udcff", "=\udcff")])
def test_a_variable_is_set_and_removed(monkeypatch, name, value):
    before = setting_table.snapshot()
    monkeypatch.setenv(name, value)
    monkeypatch.setenv("LOCAL_RANK", "7")
    after = setting_table.snapshot()
    assert len(setting_table.difference(after, before)) == 1
    setting_table.apply(setting_table.difference(before, after))
    assert name not in os.environ
    setting_table.apply(setting_table.difference(after, before))
    assert os.environ[name] == value


def test_another_machine_gets_and_gives_only_what_holds_anywhere(kernel, monkeypatch):
    for name in ("NCCL_DEBUG", "PL_GLOBAL_SEED", "MY_TOKEN", "MY_FLAG", "MY_CACHE"):
        monkeypatch.setenv(name, "old")
    sent = send(kernel, local=False)[0]
    assert sent.keys() >= {"env:'NCCL_DEBUG'", "env:'PL_GLOBAL_SEED'"}
    assert sent.keys().isdisjoint({"env:'MY_TOKEN'", "working directory", "module search path"})
    kernel.incoming({0: {"env:'MY_FLAG'": b"=new", "env:'MY_CACHE'": b"=/there"}}, lead=0, local=False)
    assert (os.environ["MY_FLAG"], os.environ["MY_CACHE"]) == ("new", "old")
    assert send(kernel, local=False)[1]["env:'MY_FLAG'"] == b"=new"


def test_ranks_that_were_seeded_apart_stay_so_until_the_notebook_seeds(kernel):
    send(kernel)
    states = {rank: pickle.dumps(random.Random(rank).getstate()) for rank in (0, 1)}
    kernel.incoming({rank: {PYTHON: states[rank], SEEDED + PYTHON: b"%d" % rank} for rank in states}, 0, local=True)
    assert random.getstate() == random.Random(0).getstate()
    assert send(kernel) == {0: {}, 1: {}}
    random.seed(0)
    assert send(kernel) == {0: {}, 1: {PYTHON: states[0]}}


def test_a_rank_that_sat_a_cell_out_still_reloads(kernel, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "edited_module.py").write_text("A = 1")
    rank = Reloader()
    module = importlib.import_module("edited_module")
    monkeypatch.setitem(sys.modules, "edited_module", sys.modules.pop("edited_module"))
    rank.note_new_modules()
    assert not rank.reload(send(kernel)[1])
    os.utime(tmp_path / "edited_module.py", (1, 1))
    importlib.reload(module)
    send(kernel, ranks=[0])
    module.A = "stale"
    assert rank.reload(send(kernel)[1])
    assert module.A == 1


def test_a_log_file_keeps_its_format_and_a_missing_folder_costs_only_its_own(tmp_path):
    logger = logging.getLogger("a_run")
    (tmp_path / "gone").mkdir()
    for path in (tmp_path / "gone/log", tmp_path / "log"):
        logger.addHandler(handler := logging.FileHandler(path, delay=True))
        handler.setFormatter(logging.Formatter("<{message}>", style="{"))
        handler.formatter.converter = lambda seconds: None
    sent = pickle.dumps({"a_run": log_settings.loggers(logging)["a_run"]})
    logger.handlers.clear()
    (tmp_path / "gone").rmdir()
    with pytest.raises(FileNotFoundError):
        log_settings.set_loggers(logging, pickle.loads(sent))
    logger.error("hello")
    log_settings.set_loggers(logging, {})
    assert ((tmp_path / "log").read_text(), logger.handlers) == ("<hello>\n", [])


def test_frameworks_are_not_loaded_while_torch_is_being_imported(tmp_path, monkeypatch):
    loads = []
    monkeypatch.setattr(environment.dispatch, "load_extensions", lambda: loads.append(sys.modules["torch"].done))
    (tmp_path / "torch.py").write_text(f"import {environment.__name__} as e; done = 0; e.worth_preloading(); done = 1")
    monkeypatch.syspath_prepend(tmp_path)
    with mock.patch.dict(sys.modules):
        sys.modules.pop("torch", None)
        importlib.import_module("torch")
        environment.worth_preloading()
    assert loads == [1]


def test_frameworks_add_their_modules_once_there_is_torch():
    importlib.import_module("torch")
    environment.load_frameworks()
    assert {"accelerate", "torchmetrics", "transformers", "transformers.trainer"} <= set(environment.PRELOADED)
