"""What the ranks print and display."""

import re

import pytest

pytestmark = pytest.mark.jupyter


def test_lines_arrive_whole_in_order_and_while_the_cell_runs(nb):
    cell = nb.run(
        """
        %%ddp
        import ctypes, logging, subprocess, sys
        for n in range(300): print(n, end=" "); sys.stdout.flush(); print(str(rank) * 100)
        os.write(1, b"fd\\n"); ctypes.CDLL(None).puts(b"C"); subprocess.run(["echo", "child"]); logging.error("logged")
        while not os.path.exists("seen"): time.sleep(0.01)
        print("no newline", end="")
        """,
        when={"[rank 1] child": (nb.cwd / "seen").touch},
    )
    for rank in (0, 1):
        lines = [line for line in re.findall(rf"^\[rank {rank}\] (.*)", cell.said, re.M) if "logged" not in line]
        assert lines == [*(f"{n} {str(rank) * 100}" for n in range(300)), "fd", "C", "child", "no newline"]
        assert f"[rank {rank}] ERROR:root:logged" in cell.said


def test_the_notebooks_logging_and_warning_settings_hold(nb):
    nb.run(
        "import logging, warnings; warnings.filterwarnings('ignore', 'hush'); logging.getLogger('mine').setLevel(10)"
    )
    said = nb.run("""
        %%ddp
        logging.basicConfig(); logging.getLogger("mine").debug("fine")
        warnings.warn("hush"); warnings.warn("every" + "one")
        if rank: warnings.warn("only" + " me")
    """).said
    assert said.count("everyone") == 1 and re.search(r"\[ranks 0-1\] .*everyone", said)
    assert (
        re.search(r"\[rank 1\] .*only me", said) and "Warning: hush" not in said and "[rank 0] DEBUG:mine:fine" in said
    )


def test_show_filters_and_the_log_has_everything(nb):
    assert nb.run("%%ddp --show 1\nprint('value', rank)").said == "[rank 1] value 1\n"
    assert "value 0" in nb.run("%ddp log 0").said


def test_floods_keep_their_start_and_end(nb):
    for code, start, end in (
        ("for n in range(300_000): print('line', n)", "[rank 1] line 0\n", "[rank 1] line 299999\n"),
        ("print('start' + 'x' * 100_000_000 + 'end')", "[rank 1] startxx", "xxend\n"),
        ("os.write(1, b'start\\n' + b'\\xff\\xfe\\n' * 900_000 + b'end\\n');", "[rank 1] start\n", "[rank 1] end\n"),
    ):
        cell = nb.run(f"%%ddp\n{code}")
        assert start in cell.said and end in cell.said and "left out; see `%ddp log 1`" in cell.said
        assert len(cell.said.encode()) < 1_000_000 * max(cell.seconds, 3) and len(cell.messages) < 200 * max(
            cell.seconds, 3
        )
    assert len(nb.run("%ddp log 1").said) < 1_000_000


def test_a_flood_of_displays_keeps_its_last(nb):
    cell = nb.run("%%ddp --on 0\nfor n in range(3000): display({'text/html': f'<{n}>'}, raw=True)")
    assert (
        len(cell.displays("text/html")) < 1500 and "<2999>" in cell.displays("text/html") and "left out" in cell.notices
    )


def test_every_kind_of_bar_is_one_tidy_output(nb):
    for code, final in (
        ("from tqdm import tqdm\nfor _ in tqdm(range(50), mininterval=0): time.sleep(0.003)", "50/50"),
        ("from tqdm.notebook import trange\nfor _ in trange(7): pass", "7/7"),
        (
            "from tqdm.auto import trange\nfor _ in trange(3):\n    for _ in trange(9, leave=False): time.sleep(0.01)",
            "3/3",
        ),
        ("for n in range(50): print(f'at {n}', end='\\r', flush=True); time.sleep(0.003)", "at 49"),
    ):
        cell = nb.run(f"%%ddp --quiet\n{code}")
        assert len(cell.displays("text/plain")) == 1 and cell.said == "", cell.text
        assert cell.text.splitlines()[-1].startswith("[rank 0] ") and final in cell.text.splitlines()[-1]


def test_displays_show_once_if_alike_and_labelled_otherwise(nb):
    nb.run("import pandas as pd; from IPython.display import HTML, clear_output")
    cell = nb.run(
        "%%ddp --quiet\ntable = pd.DataFrame({'a': [1]}); table._repr_html_(); dist.barrier()\nprint('before'); display(table); print('after'); display(HTML(f'<i>{rank}</i>'))"
    )
    assert ["<table" in html for html in cell.displays("text/html")] == [True, False, False]
    assert cell.text.index("[rank 0] before") < cell.text.index("0  1") < cell.text.index("[rank 0] after")
    assert "[rank 1] \n<IPython" in cell.text


def test_a_display_that_comes_late_is_not_repeated_but_accounted_for(nb):
    code = "%%ddp --quiet\nwhile rank and not os.path.exists('go'): time.sleep(0.01)\ndisplay(6 * 7)"
    cell = nb.run(code, when={"42": (nb.cwd / "go").touch})
    assert cell.text == "[rank 0] 42\n[rank 1] (the same display as rank 0's above)\n"


def test_updates_clearing_and_figures(nb):
    cell = nb.run("""
        %%ddp --quiet
        import matplotlib.pyplot as plt
        from IPython.display import clear_output
        dist.barrier(); clear_output(); handle = display("first", display_id=True); handle.update("second")
        plt.plot([1, 2]);
    """)
    kinds = [kind for _, kind, _ in cell.messages]
    assert kinds.count("clear_output") == 1 and cell.text.count("'first'") == cell.text.count("'second'") == 1
    assert len({content["transient"]["display_id"] for _, _, content in cell.messages if content.get("transient")}) == 1
    assert len(cell.displays("image/png")) == 1


def test_the_last_expression(nb):
    cell = nb.run("%%ddp --quiet\n[6 * 7]")
    assert (
        cell.text == "[42]\n" and "execute_result" in [kind for _, kind, _ in cell.messages] and nb.value("_") == [42]
    )
    assert nb.run("%%ddp --quiet\n40 + rank").text == "[rank 0] 40\n[rank 1] 41\n"
    assert nb.run("%%ddp --quiet\n42;  # silent").text == ""


def test_shell_commands_time_and_await(nb):
    nb.run("import asyncio; word = 'hello'; n = 2")
    said = nb.run("%%ddp\n!echo {word} $rank\nlines = !echo out\n%time m = n + 1\nk = await asyncio.sleep(0, 5)").said
    assert "[rank 1] hello 1" in said and "[rank 0] Wall time" in said
    assert nb.value("list(lines), m, k") == (["out"], 3, 5)
    assert "[rank 1] Wall time" in nb.run("%%ddp\n%%time\nn += 1").said and nb.value("n") == 3


def test_history_has_the_means_over_ranks(nb):
    nb.run("%%ddp\nfor step in range(3): nbddp.log(loss=torch.tensor(step + rank))\nif rank == 0: nbddp.log(score=4)")
    assert nb.value("nbddp.history()") == {"loss": [0.5, 1.5, 2.5], "score": [4]}
    assert "takes one number" in nb.fail("%%ddp\nnbddp.log(loss=torch.ones(2))").text
    nb.run("nbddp.log(plain=1)")
    assert nb.value("nbddp.history()") == {"plain": [1]}
