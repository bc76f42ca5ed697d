"""The magics as people type them, right and wrong."""

import pytest

pytestmark = pytest.mark.jupyter


def test_the_line_is_read_as_people_type_it(nb):
    nb.run("k = 2; shown = [0, 1]")
    for cell in (
        "%%ddp -n2\nprint(world_size)",
        "%%ddp --nprocs=2 --show {shown}\nprint(world_size)",
        "%%ddp -n {k}  # it's {two} ranks\nprint(world_size)",
        "%%ddp --nproc-per-node $k \r\nif True:\r\n    print(world_size)\r\n",
        "# a comment\n\n%%ddp\nprint(world_size)",
        "%%time\n%%ddp\nprint(world_size)",
    ):
        assert "[rank 1] 2\n" in nb.run(cell).said, cell


def test_bad_input_gets_one_message_and_changes_nothing(nb):
    nb.run("import threading; settings = {'inner': [(1, threading.Lock())]}")
    nb.run("%%ddp\nmine = rank")
    before = nb.on_ranks("os.getpid(), mine")
    for cell, words in {
        "%%ddp --sho 0\nmine = 9": "unknown option --sho (did you mean --show?)",
        "%%ddp -n 0\nmine = 9": "at least 1",
        "%%ddp -n 100000\nmine = 9": "the limit is 64",
        "%%ddp -n two\nmine = 9": "whole number",
        "%%ddp --devices 0,1\nmine = 9": "no GPU can be seen",
        "%%ddp --backend nope\nmine = 9": "no nope backend",
        "%%ddp -n 3 --on 3\nmine = 9": "only ranks 0-2",
        "%%ddp --show 1-\nmine = 9": "not a list of ranks",
        "%%ddp --timeout -1\nmine = 9": "positive number",
        "%%ddp -n 3\nmine = 9\nfor": "SyntaxError: invalid syntax, on line 3",
        "%%ddp -n 3\nmine = 9; settings": "`settings['inner'][0][1]` (lock) cannot be pickled",
        "%%ddp\nmine = 9\n%pip list": "%pip cannot run on the ranks",
        "import os\n%%ddp\nmine = 9": "must come before any code",
        "%ddp sttus": "no command 'sttus'",
        "%ddp log 7": "no log for rank 7",
        "%ddp pull nothing": "no variable `nothing`",
        "%ddp debug": "no failure to debug",
    }.items():
        said = nb.fail(cell).said
        assert words in said and "Traceback" not in said, said
    assert nb.on_ranks("os.getpid(), mine") == before


def test_windows_is_refused(nb):
    text = nb.fail("""
        from unittest import mock
        with mock.patch("sys.platform", "win32"): nbddp.launch(print)
    """).text
    assert "Windows" in text and "WSL" in text


def test_the_pools_commands(nb):
    assert "3 ranks running (cpu), backend gloo" in nb.run("%ddp start -n 3").said
    assert f"pid {nb.on_ranks('os.getpid()')[2]}" in nb.run("%ddp").said
    assert "No pool is running" in nb.run("%ddp stop").said
    assert nb.survivors() == []
    nb.run("%config DDPMagics.nprocs = 1")
    assert nb.on_ranks("world_size") == [1]


@pytest.mark.parametrize("magic", ["%%ddp", "%ddp"])
def test_help(nb, magic):
    text = nb.value(f"get_ipython().object_inspect_text({magic!r})")
    assert ("--no-return" if magic == "%%ddp" else "%ddp restart") in text


def test_the_extension_can_be_reloaded(nb):
    nb.run("%%ddp --no-return\nkept = torch.full((100_000,), rank)")
    nb.run("%reload_ext nbddp")
    assert nb.on_ranks("kept.sum().item()") == [0, 100_000]
