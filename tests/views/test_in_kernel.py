"""The dashboard as a front end receives it from a real kernel with real ranks."""

import pytest

pytestmark = pytest.mark.jupyter
WIDGET = "application/vnd.jupyter.widget-view+json"
TRAINING = """
    %%ddp
    for step in range(150):
        time.sleep(0.02 if rank == {slow} else 0.001)
        dist.all_reduce(torch.ones(1))
        nbddp.log(loss=1 / (step + 1))
"""


def test_a_cell_ends_static_within_the_message_budget_and_closes_most_of_its_models(nb):
    cell = nb.run(TRAINING.format(slow=1))
    opened, closed = ({c["comm_id"] for _, k, c in cell.messages if k == kind} for kind in ("comm_open", "comm_close"))
    assert cell.displays(WIDGET) and len(opened - closed) <= 4  # for a page that was reloaded meanwhile
    times = [at for at, kind, _ in cell.messages if kind.startswith("comm_") or "display" in kind]
    assert len(times) < 20 * cell.seconds
    final = [content["data"] for _, kind, content in cell.messages if kind == "update_display_data"][-1]
    assert WIDGET not in final and "(150 steps)" in final["text/plain"] and "<table>" in final["text/html"]


@pytest.mark.slow
def test_a_slow_rank_is_named(nb):
    assert "Rank 0 was the slowest" in nb.run(TRAINING.format(slow=0).replace("150", "400")).text
