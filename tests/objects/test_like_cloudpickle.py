"""Whatever cloudpickle can carry, nbddp carries, in both directions."""

import importlib.util
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
from objects import sweep
from objects.hinted import CASES, NEEDS, PRELUDE

import nbddp
from nbddp._objects.buffers import blobs
from nbddp._objects.patch import Patch
from nbddp._objects.table import Namespace, Table

#: Where nbddp differs from cloudpickle, by reason: words of the fault, and an object of the sweep that shows it.
DIFFERENCES = {
    "cloudpickle sends an open file as a copy of its text, which is no longer the file": (
        "TextIOWrapper: refused",
        "open(os.__file__)",
    ),
    "the shell, its widgets and device meshes belong to their process": (
        "belongs to the process that made it",
        "IPython.core.interactiveshell.ExecutionResult(None)",
    ),
    "its __reduce__ gives its own keywords the first time and a copy after that, so it is sent twice": (
        "methodcaller: seems to have changed",
        'operator.methodcaller("a", b=1)',
    ),
}


def swept(folder, each, *packages):
    """How many objects were compared, the faults that no reason explains, and all the faults."""
    path = os.pathsep.join([str(Path(__file__).parents[1]), str(Path(nbddp.__file__).parents[1])])
    done = subprocess.run(
        [sys.executable, "-m", "objects.sweep", f"--each={each}", *packages],
        env={**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1"},
        cwd=folder,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    result = json.loads(done.stdout)
    known = [words for words, _ in DIFFERENCES.values()]
    unexplained = {name: why for name, why in result["faults"].items() if not any(words in why for words in known)}
    return result["compared"], unexplained, result["faults"]


@pytest.mark.slow
def test_the_objects_of_the_standard_library_and_the_numeric_ones(tmp_path):
    packages = "stdlib typing_extensions IPython numpy.typing pandas torch sklearn.ensemble sklearn.pipeline"
    compared, unexplained, faults = swept(tmp_path, 3, *packages.split())
    assert unexplained == {}
    assert compared > 1000
    assert [reason for reason, (words, example) in DIFFERENCES.items() if words not in faults.get(example, "")] == []


@pytest.mark.slow
def test_the_objects_of_the_frameworks(tmp_path):
    packages = [
        *("transformers.trainer", "transformers.models.llama.modeling_llama", "datasets", "peft", "accelerate"),
        *("lightning", "omegaconf", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "torch._dynamo"),
    ]
    if missing := [name for name in packages if not importlib.util.find_spec(name.partition(".")[0])]:
        pytest.skip(f"{missing[0]} is not installed")
    compared, unexplained, _ = swept(tmp_path, 20, *packages)
    assert unexplained == {}
    assert compared > 2000


def run_as_main(monkeypatch, module, source):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", module)
        exec(source, vars(module))


@pytest.mark.parametrize("case", CASES)
def test_a_notebooks_definitions_behave_the_same_on_arrival(case, monkeypatch):
    if case in NEEDS:
        pytest.importorskip(NEEDS[case])
    source, check = CASES[case]
    here = types.ModuleType("__main__")
    run_as_main(monkeypatch, here, PRELUDE + source)
    names = [name for name in vars(here) if not name.startswith("__")]
    for from_notebook in (True, False):
        there = types.ModuleType("__main__")
        sender, receiver = sweep.Side(vars(here), from_notebook), sweep.Side(vars(there), not from_notebook)
        sender.send(receiver, names)
        assert (sender.changed(names), receiver.changed(names)) == ([], [])
        run_as_main(monkeypatch, there, check)
        receiver.send(sender, names)  # whatever using them has changed
        run_as_main(monkeypatch, here, check)
        here = there


def test_a_sentinel_that_the_notebook_put_in_a_library_arrives(monkeypatch):
    """Its name leads nowhere on the other side, whose copy of the library is as it was imported."""
    library = types.ModuleType("library_with_a_sentinel")
    library.__file__, library.UNSET = json.__file__, object()
    monkeypatch.setitem(sys.modules, library.__name__, library)
    scan = sweep.Side({"value": library.UNSET}, True).scan(["value"])
    del library.UNSET
    patch = Patch(table := Table(Namespace({}), in_notebook=False), scan.changes(), blobs.Reader({}, {}, {}))
    patch.prepare()
    patch.finish(None)
    assert table.namespace.get("value") is library.UNSET


# Real processes have neither typing's caches nor the classes in common.
IN_A_KERNEL = [case for case in CASES if case not in NEEDS]


def test_hinted_code_reaches_the_ranks(nb):
    nb.run(PRELUDE)
    for case in IN_A_KERNEL:
        source, check = CASES[case]
        nb.run(source)
        assert nb.run(f"%%ddp\n{check}").notices == "", case


def test_hinted_code_comes_back(nb):
    nb.run(PRELUDE)
    for case in IN_A_KERNEL:
        source, check = CASES[case]
        nb.run(f"%%ddp\n{source}")
        assert nb.run(check).notices == "", case


@pytest.mark.parametrize("case", NEEDS)
def test_a_librarys_typed_objects_go_both_ways(nb, case):
    pytest.importorskip(NEEDS[case])
    source, check = CASES[case]
    nb.run(PRELUDE + source)
    assert nb.run(f"%%ddp\n{check}").notices == ""
    nb.run(f"%%ddp\n{source}")
    nb.run(check)  # with a notice for pydantic, whose schemas hold the address of the class on each rank


def test_a_global_that_one_function_sets_on_the_ranks_is_read_by_another_in_the_notebook(nb):
    nb.run(CASES["functions_with_the_same_globals"][0])
    nb.run("%%ddp\nchoose(7)")
    assert nb.value("choice()") == 7
    nb.run("choose(8)")
    assert nb.on_ranks("choice()") == [8, 8]
