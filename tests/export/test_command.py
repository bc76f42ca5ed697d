"""The command and the text that it writes. Scripts run here against a stand-in for the runtime."""

import ast
import json
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import nbformat
import pytest
from export.scripts import export, write_notebook

import nbddp
from nbddp.__main__ import main
from nbddp._usercode import running


@pytest.fixture
def execute(tmp_path, monkeypatch):
    """Export cells, run them all in this process, and give their variables and shell commands."""
    commands = []
    script = types.SimpleNamespace(start=lambda namespace: None, shell=lambda text, **_: commands.append(text))
    script.run = running.run
    for name in ("ddp_cell", "shared_cell", "node_cell", "rank_0_cell", "finish"):
        setattr(script, name, lambda **_: True)
    monkeypatch.setattr(nbddp, "script", script, raising=False)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)

    def execute(*sources):
        namespace = {"commands": commands}
        exec(compile(export(tmp_path, *sources), "train.py", "exec"), namespace)
        return namespace

    return execute


@pytest.mark.parametrize(
    "sources, expected",
    [
        (['x = """a\n  b\n"""'], "a\n  b\n"),
        (['n = 1\nx = f"""{n}\n{n}"""'], "1\n1"),
        (['x = """\n%time\n!ls"""'], "\n%time\n!ls"),
        (["x = (7\n% 4)"], 3),
        (["if True:\n\tx = 1"], 1),
        (["# why\n\n%%ddp -n 2  # two\nx = 1"], 1),
        (["n = 2", "%%ddp -n {n} --show $n\nx = 1"], 1),
        (["%%time\n%%ddp\nx = 1"], 1),
        (["%%ddp\n%%time\nx = 1"], 1),
        (["%%capture\nx = 1"], 1),
        (["%time x = 1"], 1),
        (["x = %time 1 + 1"], 2),
        (["é = 'é'\nfor _ in é:\n    %matplotlib inline\nx = é"], "é"),
        (["x = 1", "%%ddp --compare\nx = 2"], 1),
        (["x = 1", "%%ddp --on 0\n# nothing"], 1),
        (["x = 1", "x?", "%%html\n<b>x = 2</b>"], 1),
        (["script = 1", "x = script"], 1),
        (["y = 1", "from __future__ import annotations\ndef f(a: Missing): pass\nx = y"], 1),
        (["import asyncio\nx = await asyncio.sleep(0, 5)"], 5),
        (["v = 'b'\n%env NAME=a $v", "import os\nx = os.environ['NAME']"], "a b"),
        (["import os\nos.mkdir('a b')", "cd a b", "x = os.path.basename(os.getcwd())"], "a b"),
        (["%%writefile made.py\nx = \"\\\\n\" '''\"\"\"'''", "%run made.py"], '\\n"""'),
        (['%%writefile made.py\nx = "\\n"', "%run made.py"], "\n"),
        (["f = 'a.zip'\n!unzip {f} $f\n!echo $HOME {f}\n!awk '{print $1}'\nx = commands"], None),
    ],
)
def test_cells_mean_what_they_meant(execute, sources, expected):
    expected = expected or ["unzip a.zip a.zip", "echo $HOME {f}", "awk '{print $1}'"]
    assert execute(*sources)["x"] == expected


@pytest.mark.parametrize(
    "source", ["%matplotlib inline", "%timeit f()", "%%sql\nselect 1", "!pip install timm", "%pip install timm"]
)
def test_a_magic_that_is_left_out_is_reported_and_stays_as_a_comment(tmp_path, capsys, source):
    script = export(tmp_path, "%load_ext nbddp", source, "%%ddp\npass", "%ddp status")
    line, _ = capsys.readouterr().err.splitlines()
    assert line.startswith("nbddp: cell 2: ") and source.split("\n")[0].lstrip("!") in line
    assert f"# {source.splitlines()[0]}\n" in script


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("!pip uninstall -y a", ""),
        ("!pip install -q 'a>=2;python_version>\"3\"' > /dev/null 2>&1", ""),
        ("!yes | {sys.executable} -m pip -q uninstall a && pip3.11 install a | tail -1", ""),
        ("!sudo apt-get update; CC=gcc uv pip install a &> log", ""),
        ("!pip uninstall -y a && rm -r b", "true && rm -r b"),
        ("%%bash\npip install a \\\n  b\nunzip c", "true unzip c"),
        ("!pip list | grep install", "pip list | grep install"),
    ],
)
def test_packages_are_neither_installed_nor_removed(tmp_path, line, kept):
    calls = (node for node in ast.walk(ast.parse(export(tmp_path, line, "%%ddp\npass"))) if isinstance(node, ast.Call))
    commands = [call.args[0].value for call in calls if ast.unparse(call.func) == "script.shell"]
    assert " ".join(" ".join(commands).split()) == kept


@pytest.mark.parametrize("version", [2, 3])
def test_an_old_format_gives_the_script_that_the_new_one_does(tmp_path, version):
    script = export(tmp_path, "x = 1\ny = 2", "%%ddp\nif x:\n    y += 1")
    book = nbformat.read(path := tmp_path / "train.ipynb", 4)
    path.write_text(nbformat.writes(book, version))
    assert main(["export", str(path), "--force"]) == 0
    assert (tmp_path / "train.py").read_text() == script


@pytest.mark.slow
@pytest.mark.parametrize("form", ["py:percent", "md"])
def test_a_notebook_of_jupytexts_gives_the_script_that_its_twin_does(tmp_path, form):
    import jupytext

    script = export(tmp_path, "!echo a\nx = 1", "%%ddp\nif x:\n    x += 1")
    path = tmp_path / f"book.{form[:2]}"
    jupytext.write(nbformat.read(tmp_path / "train.ipynb", 4), path, fmt=form)
    assert main(["export", str(path), "-o", str(tmp_path / "train.py"), "--force"]) == 0
    assert (tmp_path / "train.py").read_text() == script.replace("train.ipynb", path.name)


def test_run_passes_its_arguments(execute):
    script = "%%writefile made.py\nimport sys\nx = sys.argv[1:]"
    assert execute("lr = 0.1", script, "%run made.py --lr $lr 'a b'")["x"] == ["--lr", "0.1", "a b"]


def test_a_value_from_an_untranslated_magic_stops_the_script(execute):
    with pytest.raises(NotImplementedError, match="rows = %sql select 1"):
        execute("rows = %sql select 1")


def test_names_and_prose_stay_comments(tmp_path):
    prose = nbformat.v4.new_markdown_cell("Title\x0craise SystemExit\rraise SystemExit")
    path = tmp_path / 'coding: x """\nraise SystemExit #.ipynb'
    nbformat.write(nbformat.v4.new_notebook(cells=[prose, nbformat.v4.new_code_cell("pass")]), path)
    assert main(["export", str(path), "-o", str(tmp_path / "out.py")]) == 0
    script = (tmp_path / "out.py").read_bytes()
    assert b"# Title" in script and "SystemExit" not in compile(script, "out.py", "exec").co_names


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_saved_on_windows_gives_the_same_script(tmp_path, encoding):
    expected = export(tmp_path, "%%ddp\nx = 'é' + \\\n    'a'")
    book = json.loads((tmp_path / "train.ipynb").read_bytes())
    book["cells"][0]["source"] = [line.replace("\n", "\r\n") for line in book["cells"][0]["source"]]
    (tmp_path / "train.ipynb").write_text(json.dumps(book, ensure_ascii=False), encoding=encoding)
    assert main(["export", str(tmp_path / "train.ipynb"), "--force"]) == 0
    assert (tmp_path / "train.py").read_text() == expected


def code(*sources, **metadata):
    return json.dumps({"cells": [{"cell_type": "code", "source": source} for source in sources], "metadata": metadata})


@pytest.mark.parametrize(
    "content, said",
    [
        (None, "No such file"),
        ("", "empty"),
        ('{"cells": [', "invalid JSON at line 1"),
        ("[1]", "not a notebook"),
        ("{\n<<<<<<< HEAD\n", "merge conflict"),
        (b"\x89PNG\xff", "not a notebook"),
        ('{"cells": [7]}', "cell 1 is damaged"),
        (code(), "no code"),
        (code("x <- 1", kernelspec={"language": "R"}), "language is R"),
        (code("x = 1", "def f(:"), "cell 2: SyntaxError"),
        (code("return 1"), "cell 1: SyntaxError"),
        (code("x = '\0'"), "cell 1: "),
        (code("x = 1", "%%ddp --nproc 2\npass"), "cell 2: %%ddp: unknown option"),
        (code("%%ddp --on {r}\npass"), "Write the value itself"),
        (code("x = 1\n%%ddp\npass"), "must be the first line"),
    ],
)
def test_a_broken_notebook_gets_one_clear_line_and_no_file_is_touched(tmp_path, capsys, content, said):
    notebook, output = tmp_path / "train.ipynb", tmp_path / "train.py"
    if content is not None:
        notebook.write_bytes(content if isinstance(content, bytes) else content.encode())
    output.write_text("mine")
    before = set(tmp_path.iterdir())
    assert main(["export", str(notebook), "--force"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and "train.ipynb" in line
    assert output.read_text() == "mine" and set(tmp_path.iterdir()) == before


def test_an_existing_file_is_replaced_only_with_force_and_keeps_its_mode(tmp_path, capsys):
    notebook, output = write_notebook(tmp_path / "train.ipynb", "%%ddp\npass"), tmp_path / "train.py"
    output.write_text("mine")
    output.chmod(0o750)
    assert main(["export", str(notebook)]) == 1
    assert "--force" in capsys.readouterr().err and output.read_text() == "mine"
    assert main(["export", str(notebook), "--force"]) == 0
    assert "ddp_cell" in output.read_text() and output.stat().st_mode & 0o777 == 0o750


@pytest.mark.parametrize("output", ["train.ipynb", "link.py", ".", "missing/train.py"])
def test_an_output_that_cannot_be_a_script_is_refused(tmp_path, monkeypatch, capsys, output):
    monkeypatch.chdir(tmp_path)
    before = write_notebook(Path("train.ipynb"), "%%ddp\npass").read_bytes()
    Path("link.py").symlink_to("train.ipynb")
    assert main(["export", "train.ipynb", "-o", output, "--force"]) == 1
    assert output in capsys.readouterr().err and Path("train.ipynb").read_bytes() == before


def test_cells_that_were_run_out_of_order_or_failed_or_are_skipped_are_reported(tmp_path, capsys):
    cells = [nbformat.v4.new_code_cell("%%ddp\npass", execution_count=count) for count in (5, 2)]
    cells[0].outputs.append(nbformat.v4.new_output("error", ename="KeyboardInterrupt", evalue="", traceback=[]))
    cells.append(nbformat.v4.new_code_cell("not Python at all!", metadata={"tags": ["skip-execution"]}))
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "train.ipynb")
    assert main(["export", str(tmp_path / "train.ipynb")]) == 0
    said = capsys.readouterr().err
    assert "cell 2: it was last run before cell 1" in said and "cell 3: it is tagged" in said
    assert "cell 1: its last run failed" in said


def test_the_command_writes_to_standard_output_without_importing_torch(tmp_path):
    notebook = write_notebook(tmp_path / "train.ipynb", "%%ddp\nprint(rank, 'é')")
    command = [sys.executable, "-X", "importtime", "-m", "nbddp", "export", notebook, "-o", "-"]
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, env=ascii_only)
    assert "print(rank, 'é')" in done.stdout and not re.search(r"\btorch\b", done.stderr)
    assert list(tmp_path.iterdir()) == [notebook]
