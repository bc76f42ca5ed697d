"""What users wrote or stored with a released commit still works. `make_fixtures.py` made each folder here."""

import inspect
import json
import pickle
import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
from released import specimens
from training.harness import Ranks

import nbddp
from nbddp import script

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/signatures.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def read(path):
    return json.loads(path.read_text())


def test_every_call_that_was_valid_is_valid_and_means_the_same(release):
    for name, released in read(release / "signatures.json").items():
        home, _, short = name.partition(":")
        assert short in pkgutil.resolve_name(home).__all__
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        current = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]
        positional = [row for row in released if row[1].startswith("POSITIONAL")]
        assert current[: len(positional)] == positional, name
        assert [row for row in released if row not in current] == [], name
        assert all(row[2] or row[1].startswith("VAR") for row in current if row not in released), name


def test_a_stored_reference_to_a_helper_is_the_helper(release):
    helpers = pickle.loads((release / "helpers.pickle").read_bytes())
    assert helpers == {name: getattr(nbddp, name) for name in helpers}


def test_stored_objects_give_what_they_gave_in_one_process(release):
    expected = {name: values[0] for name, values in read(release / "stored.json").items()}
    assert specimens.use_all(release / "stored.zip") == expected


def test_stored_objects_give_what_they_gave_on_two_ranks(release):
    ranks = Ranks(2)
    try:
        found = ranks.run(lambda: specimens.use_all(release / "stored.zip"))
    finally:
        ranks.close()
    expected = read(release / "stored.json")
    assert found == [{name: values[1 + rank] for name, values in expected.items()} for rank in range(2)]


def test_the_exported_script_uses_the_whole_interface(release):
    source = (release / "exported.py").read_text()
    for name, parameters in read(release / "signatures.json").items():
        if name.startswith(f"{script.__name__}:"):
            calls = " ".join(re.findall(rf"script_\.{name.partition(':')[2]}\(.*", source))
            assert calls, name
            assert [p for p, _, default in parameters if default and f"{p}=" not in calls] == [], name


@pytest.mark.slow
def test_the_exported_script_gives_what_it_gave(release, tmp_path):
    environment = specimens.environment(Path(nbddp.__file__).parents[1])
    command = [*specimens.TORCHRUN, release / "exported.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr[-3000:]
    assert "nbddp:" not in done.stderr
    assert read(tmp_path / "work" / "result.json") == read(release / "exported.json")
