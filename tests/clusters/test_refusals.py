"""What is refused before any cluster is asked, and from what nodes say of themselves."""

import shutil
from pathlib import Path

import msgspec
import pytest
import torch

import nbddp
from nbddp._errors import NbddpError
from nbddp._kernel.pool import layout
from nbddp._kernel.pool.clusters import compatibility
from nbddp._kernel.pool.clusters.hosts import survey_here
from nbddp._node import bootstrap
from nbddp._options import PoolOptions
from nbddp._protocol.messages import Inventory

FOUND = msgspec.convert(survey_here(), compatibility.Survey)
PACKAGES = {"nbddp": "1.0", "torch": "2.9.0+cpu", "cryptography": "44"}


def survey(packages=None, **changes):
    return msgspec.structs.replace(FOUND, packages=PACKAGES | (packages or {}), **changes)


def test_the_survey_finds_the_true_versions():
    assert (FOUND.packages["nbddp"], FOUND.packages["torch"]) == (nbddp.__version__, torch.__version__)


@pytest.mark.parametrize(
    ("node", "words"),
    [
        (survey(python="3.9"), "has Python 3.9"),
        (survey({"torch": "2.8.0"}), "has torch version 2.8.0, and the notebook 2.9.0"),
        (survey({"nbddp": "0.9"}), "has nbddp version 0.9"),
        (survey({"nbddp": None}), "does not have nbddp installed"),
        (survey({"cryptography": None}), "does not have cryptography installed"),
        (survey(protocol="other"), "has another build of nbddp"),
    ],
)
def test_other_software_is_refused_by_the_name_of_the_node(node, words):
    with pytest.raises(NbddpError, match=f"odd {words}") as refusal:
        compatibility.check_software(survey(), {"fine": survey(), "odd": node})
    assert "fine" not in str(refusal.value)


@pytest.mark.parametrize("file", ["messages/with_ranks.py", "messages/with_nodes.py", "records.py"])
def test_a_changed_message_makes_another_build(file, tmp_path, monkeypatch):
    copy = shutil.copytree(Path(nbddp.__file__).parent / "_protocol", tmp_path / "_protocol")
    monkeypatch.setattr(bootstrap, "_folder", lambda package: str(tmp_path))
    assert bootstrap.survey()["protocol"] == FOUND.protocol
    (copy / file).write_text((copy / file).read_text().replace(": int\n", ": float\n", 1))
    assert bootstrap.survey()["protocol"] != FOUND.protocol


def test_the_kernel_may_have_the_cpu_build_of_torch():
    compatibility.check_software(survey(), {"node": survey({"torch": "2.9.0+cu128", "cryptography": "41"})})


def test_too_few_gpus_names_the_node():
    nodes = {
        name: Inventory(gpus, ["gloo", "nccl"], "2.9.0", hostname=name) for name, gpus in (("big", 8), ("small", 4))
    }
    with pytest.raises(NbddpError, match="4 can be seen on small"):
        layout.resolve(PoolOptions(8), None, nodes)
    with pytest.raises(NbddpError, match="small has 4"):
        layout.check_fits(layout.resolve(PoolOptions(8), None, {"big": nodes["big"]}), nodes)


def test_two_engines_may_not_share_gpus():
    compatibility.check_own_gpus({"a": survey(visible="0,1"), "b": survey(visible="2,3")})
    with pytest.raises(NbddpError, match="a and b are one machine"):
        compatibility.check_own_gpus({"a": survey(visible=None), "b": survey(visible=None)})


def test_names_are_unique_on_one_host():
    hosts = {index: survey(hostname=name) for index, name in enumerate(("a", "b", "a"))}
    assert compatibility.names(hosts, []) == {0: "a/0", 1: "b", 2: "a/2"}
    assert compatibility.names({2: hosts[2]}, ["a/0", "b"]) == {2: "a/2"}


@pytest.mark.slow
def test_bad_options_are_refused_and_the_pool_stays(open_notebook):
    for package in ("ray", "ipyparallel"):
        pytest.importorskip(package)
    nb = open_notebook()
    pids = nb.on_ranks("os.getpid()")
    nb.run("number = 3")
    for options, words in {
        "--nodes 2": "go with --ray or --ipyparallel",
        "--ray --nodes 0": "--nodes takes a whole number",
        "--ray --ipyparallel number": "not allowed with",
        "--ray": "ray.init",
        "--ipyparallel absent": "there is no `absent`",
        "--ipyparallel number": "takes an ipyparallel Client",
    }.items():
        assert words in nb.fail(f"%ddp start {options}").text
    assert nb.on_ranks("os.getpid()") == pids
