"""Whatever cloudpickle can carry, nbddp carries, in both directions."""

import json
import os
import re
import subprocess
import sys
import types

import pytest
from state import sweep
from state.hinted import CASES, NEEDS, PRELUDE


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
