"""With a name that nbddp needs taken out of torch, cells still run, and the user is told once."""

import os

import pytest

#: For every process but the kernel. One name is missed in the fork server, and one only by a rank that needs it.
SITE = """
import sys
if any(part.startswith("nbddp._rank") for part in sys.orig_argv):
    import torch
    del torch._C._storage_Use_Count, torch._C._distributed_c10d._dump_fr_trace
"""


@pytest.mark.slow
def test_each_missing_name_costs_one_notice(open_notebook, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(SITE)
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    nb = open_notebook(env={"PYTHONPATH": path})
    nb.run("doomed = torch.ones(2)")
    source = "%%ddp --devices cpu -n 2\ntotal = torch.ones(1); dist.all_reduce(total)"

    notices = nb.run(f"{source}\ndel doomed").notices.splitlines()
    assert len(notices) == 2, notices
    assert "_storage_Use_Count" in notices[0]
    assert "it has no torch._C._distributed_c10d._dump_fr_trace" in notices[1]
    assert nb.value("total.item(), 'doomed' in globals()") == (2.0, False)
    assert nb.run(source).notices == nb.run("%ddp restart").notices == nb.run(source).notices == ""
