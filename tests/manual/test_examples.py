"""The README's examples and the notebooks run as they stand, also from an installed package."""

import os
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SETUP, TRAIN, LAUNCH = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
CPU = {
    **{name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"},
    "CUDA_VISIBLE_DEVICES": "",
}


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=CPU, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def notices_in(output):
    return re.findall(r"^nbddp:.*", output, re.MULTILINE)


def accuracy_in(output):
    return float(re.search(r"accuracy: ([\d.]+)", output)[1])


@pytest.mark.slow
def test_the_readmes_first_example_trains_in_ten_lines(open_notebook):
    nb = open_notebook(extension=False, imports=False)
    nb.run(SETUP)
    assert nb.run(TRAIN).notices == "" and len((SETUP + TRAIN).splitlines()) <= 10
    assert nb.value("(model.weight - 1).abs().max().item()") < 0.01


@pytest.mark.slow
def test_the_readmes_launch_example_can_be_pasted_at_the_prompt(tmp_path):
    assert len(LAUNCH.splitlines()) <= 10
    assert (
        float(re.match(r"\[0, 1\] tensor\(([\d.]+)", output_of(sys.executable, "-iq", input=LAUNCH, cwd=tmp_path))[1])
        < 0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("notebook", sorted((ROOT / "notebooks").glob("0[2-6]*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_without_a_notice(notebook, tmp_path):
    """The quickstart is run from an install, and the fine-tune through faults with the tests for GPUs."""
    (copy := tmp_path / notebook.name).write_bytes(notebook.read_bytes())
    notices = notices_in(output_of(sys.executable, ROOT / "notebooks/run.py", copy))
    assert ["cannot take input" in notice for notice in notices] == [True] * ("debugging" in notebook.name)


@pytest.mark.slow
def test_the_long_run_resumes(tmp_path):
    (copy := tmp_path / "long.ipynb").write_bytes((ROOT / "notebooks/08-long-run.ipynb").read_bytes())
    (notice,) = notices_in(output_of(sys.executable, ROOT / "notebooks/run.py", copy))
    assert "resuming from" in notice


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_quickstart_outside_the_checkout(source, tmp_path):
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    python = tmp_path / "env/bin/python"
    # The dependencies are borrowed. A folder named in a .pth file does not bring its own, so the checkout stays unseen.
    next(tmp_path.glob("env/lib/*/site-packages")).joinpath("borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if source == "wheel":
        output_of(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    output_of(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", package, cwd=tmp_path)
    assert str(tmp_path) in output_of(python, "-c", "import nbddp; print(nbddp.__file__)", cwd=tmp_path)
    for name in ("run.py", "01-quickstart.ipynb"):
        (tmp_path / name).write_bytes((ROOT / "notebooks" / name).read_bytes())
    output = output_of(python, "run.py", "01-quickstart.ipynb", cwd=tmp_path)
    assert accuracy_in(output) > 0.95 and notices_in(output) == []
