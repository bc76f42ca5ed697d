"""When a cell that is being ended says what it waits for."""

import pytest

from nbddp._kernel.views.outlet import Outlet
from nbddp._kernel.views.stopping import Stopping


@pytest.mark.parametrize(
    ("works", "first_said"),
    [(lambda tick: True, 40), (lambda tick: tick % 3, 40), (lambda tick: tick < 3 or 50 <= tick < 55, None)],
    ids=["all along", "with pauses", "only to wake up"],
)
def test_only_lasting_work_is_named(works, first_said):
    said = []
    view = Stopping(Outlet(None), say=lambda text: said.append(tick))
    for tick in range(100):
        view.update(False, {0: "a call"} if works(tick) else {}, tick / 10)
    assert said == ([first_said] if first_said else [])
