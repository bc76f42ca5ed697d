"""The example notebooks that matter most on GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


@pytest.mark.timeout(1200)
def test_the_fine_tune_goes_on_after_a_stop_and_a_failure(fresh):
    """The notebook's own assertions check the steps that it kept, and what the model has learnt."""
    pytest.importorskip("trl")
    nb, errors = fresh(), []
    for cell in json.loads(next(NOTEBOOKS.glob("07-*.ipynb")).read_text())["cells"]:
        if "raises-exception" in cell["metadata"].get("tags", ()):
            errors.append(nb.fail("".join(cell["source"]), timeout=600).ename)
        elif cell["cell_type"] == "code":
            nb.run("".join(cell["source"]), timeout=600)
    assert errors == ["KeyboardInterrupt", "RankError"]
    assert set(nb.on_ranks("dist.get_backend(), model.device == device")) == {("nccl", True)}


def test_exact_validation_passes_its_own_checks_when_exported(two_gpus, tmp_path):
    export = ["nbddp", "export", next(NOTEBOOKS.glob("02-*.ipynb")), "-o", "train.py"]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    for command in (export, torchrun):
        done = subprocess.run([sys.executable, "-m", *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
    assert "largest difference" in done.stdout
