"""The dashboard's life, with real widget models, a clock that the test moves, and a record of what is sent."""

import subprocess
import sys

import ipywidgets
import pytest
from views.boards import Page, board_of, end

from nbddp._kernel.views.dashboard import schedule
from nbddp._protocol.messages import Wait

pytestmark = pytest.mark.jupyter
WIDGET = "application/vnd.jupyter.widget-view+json"


class Screen:
    def __init__(self, monkeypatch):
        self.now, self.displays, self.sent, self.models = 0.0, [], [], []
        monkeypatch.setattr(schedule, "display", lambda data, **how: self.displays.append((data, how)))
        monkeypatch.setattr(ipywidgets.Widget, "_widget_construction_callback", self.models.append)
        monkeypatch.setattr(ipywidgets.Widget, "_should_send_property", lambda *_: False)
        monkeypatch.setattr(ipywidgets.HTML, "notify_change", lambda _, change: self._changed(change))

    def _changed(self, change):
        if change["name"] == "value" and change["owner"].comm:
            self.sent.append(change["new"])

    def open(self, board, rich=True):
        board.started = self.now
        self.dash = schedule.Dashboard(board, rich, lambda: self.now)
        return self.dash

    def wait(self, seconds, each_tick=lambda: None):
        for _ in range(round(seconds * 20)):
            self.now += 0.05
            each_tick()
            self.dash.refresh()

    @property
    def live(self):
        return Page("".join(model.value for model in self.models if isinstance(model, ipywidgets.HTML) and model.comm))

    @property
    def last(self):
        return self.displays[-1][0]


@pytest.fixture
def screen(monkeypatch):
    screen = Screen(monkeypatch)
    yield screen
    for model in screen.models:
        model.close()


def test_a_cell_that_ends_at_once_shows_nothing(screen):
    screen.open(board := board_of(2))
    screen.wait(0.3)
    end(board)
    screen.dash.close()
    assert not screen.displays and not screen.models


def test_a_quick_cell_that_logged_gets_the_static_form_alone(screen):
    screen.open(board := board_of(2))
    board.curves = {"loss": [3.0, 2.0]}
    end(board)
    screen.dash.close()
    assert len(screen.displays) == 1 and "loss: 3 █▁ 2 (2 steps)" in screen.last["text/plain"] and not screen.models


def test_rows_appear_once_the_pool_has_started(screen):
    screen.open(board := board_of(0))
    screen.wait(1)
    assert "Getting ready" in screen.live.text
    board.rows.update(board_of(2).rows)
    screen.wait(2)
    assert "2 ranks" in screen.live.text and sum(tag == "input" for tag, _ in screen.live.elements) == 2


def test_a_prompt_shows_it_at_once(screen):
    screen.open(board := board_of(2))
    board.rows[1].state = "breakpoint"
    screen.dash.refresh(force=True)
    assert WIDGET in screen.last and "at a breakpoint" in screen.live.text


def test_the_same_slot_becomes_static_and_every_model_is_closed(screen):
    screen.open(board := board_of(2))
    screen.wait(1)
    end(board)
    screen.dash.close()
    screen.dash.close()
    screen.wait(1)
    (live, shown), (static, replaced) = screen.displays
    assert WIDGET in live and set(static) == {"text/html", "text/plain"}
    assert replaced["update"] and replaced["display_id"] == shown["display_id"]
    assert screen.models and not any(model.comm for model in screen.models)


def test_it_returns_after_the_output_is_cleared_but_not_for_every_clear(screen):
    screen.open(board := board_of(2))
    screen.wait(1)
    screen.wait(1, screen.dash.cleared)
    assert 3 <= len(screen.displays) <= 7 and len({data[WIDGET]["model_id"] for data, _ in screen.displays}) == 1
    screen.dash.cleared()
    end(board)
    screen.dash.close()
    assert "text/html" in screen.last and not screen.displays[-1][1]["update"]


def test_a_row_tells_what_its_rank_is_doing(screen):
    usage = {"cpu": 97.0, "memory": 3 << 30, "gpu_load": 88.0, "gpu_memory": 20 << 30, "gpu_capacity": 80 << 30}
    screen.open(board := board_of(2, "cuda:1", progress=0.45, rate=12.5, **usage))
    row = board.rows[1]
    row.state, row.status.wait = "waiting", Wait("all_reduce", "0", (0, 1))
    row.line, row.bar = "In[3]:7  loss.backward()", "45%|████ | 45/100 [00:03<00:04]"
    row.recent.append("\x1b[31mepoch 2\x1b[0m")
    board.transfer = ("sending data", 1 << 20, 4 << 20)
    screen.wait(1)
    for part in (
        *("node-0", "cuda:1", "waiting in all_reduce", "In[3]:7 loss.backward()", "45/100", "12.5 it/s"),
        *("97%", "3.0 GiB", "88%", "20.0 / 80 GiB", "epoch 2", "1.0 MiB of 4.0 MiB"),
    ):
        assert part in screen.live.text
    assert "straggler" not in screen.live.text and "[31m" not in screen.live.text


def test_the_straggler_is_named_in_every_form(screen):
    screen.open(board := board_of(4, waiting_share=0.8))
    board.rows[2].status.waiting_share = 0.0
    screen.wait(5)
    assert screen.live.text.count("mostly waiting") == 3
    assert screen.live.text.count("straggler") == 1 and "Rank 2 is the slowest" in screen.live.text
    end(board)
    screen.dash.close()
    assert "Rank 2 was the slowest" in screen.last["text/html"] and "Rank 2 was" in screen.last["text/plain"]


def test_users_text_stays_text(screen):
    text = '<img src=x onerror="f()">&lt;$x$\ud800'
    screen.open(board := board_of(9))
    board.curves, board.remark, board.backend = {text: [1.0, 2.0]}, text, text
    board.transfer = (text, 0, 0)
    for row in board.rows.values():
        row.node, row.device, row.line, row.bar = text + str(row.rank), text, text, text
        row.state, row.status.wait = "waiting", Wait(text, "0", ())
        row.recent.append(text)
    screen.wait(1)
    live = screen.live
    end(board, "failed")
    screen.dash.close()
    for page in live, Page(screen.last["text/html"]):
        assert "img" not in page.tags and text[:-1] in page.text
    assert "$x$" not in screen.last["text/html"]  # which a front end would typeset
    assert "".join(screen.last.values()).encode()


def test_the_static_form_repeats_neither_output_nor_source_and_reads_without_styles(screen):
    screen.open(board := board_of(2))
    board.rows[1].line = "In[3]:7  explode()"
    board.rows[1].recent.append("printed")
    screen.wait(1)
    end(board, "stopped")
    board.outcome = board.rows[1].state = "failed"
    screen.dash.close()
    assert screen.last["text/plain"] == "Failed after 12 s · 2 ranks · gloo\n  rank 0 stopped; rank 1 failed"
    page = Page(screen.last["text/html"])
    assert "table" in page.tags and "✗ failed" in page.text and "explode()" in page.text
    assert "printed" not in page.text and "node-0" not in page.text


def test_64_noisy_ranks_and_many_metrics_stay_within_the_budget(screen):
    screen.open(board := board_of(64, "cuda:0"))
    board.curves = {f"metric {index}": [] for index in range(200)}

    def change():
        for row in board.rows.values():
            row.status.cpu = screen.now * 20
            row.recent.append(f"{screen.now}" + "<&>" * 1000)
        for values in board.curves.values():
            values += [screen.now, -screen.now] * 5

    screen.wait(10, change)
    assert 8 < len(screen.sent) <= 10 * 5 and sum(len(value.encode()) for value in screen.sent) < 10 * 200_000
    assert len(screen.models) <= 8 and "176 more" in screen.live.text
    assert not any("checkbox" in value for value in screen.sent)  # sending them again would close the open rows


def test_a_terminal_gets_a_few_plain_lines(screen, capsys):
    screen.open(board := board_of(2), rich=False)
    screen.wait(3)
    assert not capsys.readouterr().out
    screen.wait(60)
    end(board)
    screen.dash.close()
    lines = capsys.readouterr().out.splitlines()
    assert 2 < len(lines) < 8 and lines[-1] == "Done in 12 s · 2 ranks · gloo"
    assert not screen.displays and not screen.models


def test_ipywidgets_is_imported_only_to_draw():
    code = """
import sys
from nbddp._kernel.run.progress import Board
from nbddp._kernel.views.dashboard.schedule import Dashboard
Dashboard(Board(), rich=True).close()
assert "ipywidgets" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
