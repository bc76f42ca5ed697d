"""`save`, `barrier` and the notebook's log files, in an exported script."""

import pytest
import torch
from export.scripts import IMPORTS, Run, export, world

pytestmark = pytest.mark.slow


def test_saving_and_logging_mean_what_they_do_in_the_notebook(tmp_path):
    export(
        tmp_path,
        IMPORTS,
        "import logging\nlogging.basicConfig(filename='train.log', format='%(message)s')\nmodel = nn.Linear(1, 1)",
        """
        %%ddp
        logging.warning("training")
        nbddp.save({"rank": rank, "model": DDP(model)}, "a.pt")
        say("read", torch.load("a.pt", weights_only=False)["rank"])
        nbddp.barrier()
        """,
        "logging.warning('done')\nnbddp.barrier()\nnbddp.save([1], 'b.pt')",
    )
    assert Run(tmp_path, world(2)).checked().agreed("read") == 0
    assert type(torch.load(tmp_path / "a.pt", weights_only=False)["model"]) is torch.nn.Linear
    assert torch.load(tmp_path / "b.pt") == [1]
    assert sorted((tmp_path / "train.log").read_text().splitlines()) == [
        "[rank 0] training",
        "[rank 1] training",
        "done",
    ]
