"""The debug log of an exported script."""

import re

import pytest
from export.scripts import IMPORTS, Run, export, world


@pytest.mark.slow
def test_all_ranks_append_to_the_file_that_the_environment_names(tmp_path):
    export(tmp_path, IMPORTS, "%%ddp\nimport logging\nlogging.getLogger('nbddp.test').debug('from %d', rank)")
    run = Run(tmp_path, [env | {"NBDDP_LOG_FILE": "debug.log"} for env in world(2)]).checked()
    found = re.findall(r" rank (\d) pid \d+ nbddp.test: from (\d)\n", (tmp_path / "debug.log").read_text())
    assert sorted(found) == [("0", "0"), ("1", "1")] and "nbddp.test" not in run.output
