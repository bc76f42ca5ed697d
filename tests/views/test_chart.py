import math
import re
from array import array

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from views.boards import Page

from nbddp._kernel.views.chart import chart, sparkline
from nbddp._kernel.views.downsampling import Outline

pytestmark = pytest.mark.filterwarnings("error")


def points(curve):
    return [(int(x), int(y)) for x, y in re.findall(r"(-?\d+),(-?\d+)", curve["d"])]


@settings(max_examples=60, deadline=None, database=None)
@given(st.lists(st.floats(), max_size=30), st.integers(1, 40))
def test_any_floats_are_drawn_inside_the_frame(values, repeats):
    (*curves,) = Page(chart({"loss": values * repeats})).curves
    for curve in curves:
        assert not re.search("nan|inf", curve["d"])
        assert all(0 <= x <= 999 and 0 <= y <= 299 for x, y in points(curve))
        assert bool(points(curve)) == any(map(math.isfinite, values))


def test_an_outline_is_the_same_however_the_values_arrive():
    chance = np.random.default_rng(0)
    values = chance.normal(size=5000)
    values[chance.integers(5000, size=50)] = np.nan
    grown = Outline()
    for stop in [*sorted(chance.integers(5000, size=200)), 5000]:
        grown.follow(values[:stop].tolist())
    np.testing.assert_allclose(grown.buckets(), Outline(values).buckets())
    _, low, mean, high = grown.buckets()
    assert (low.min(), high.max()) == (np.nanmin(values), np.nanmax(values))
    assert mean[0] == pytest.approx(np.nanmean(values[:32]))


def test_each_value_is_read_once():
    class Counted(list):
        read = 0

        def __getitem__(self, part):
            self.read += len(found := super().__getitem__(part))
            return found

    values, outline = Counted(), Outline()
    for _ in range(100):
        values += [1.0] * 100
        outline.follow(values)
    assert values.read == len(values)


def test_millions_of_points_stay_small_and_keep_a_lone_spike_and_a_lone_nan():
    values = array("d", [1.0]) * 3_000_000
    values[1_234_567], values[2_000_000] = 42.0, math.nan
    html = chart({"loss": values})
    assert len(html) < 8000
    assert all(part in Page(html).text for part in ("42", "1 not finite", "3,000,000 steps"))


def test_curves_share_their_axes_and_differ_by_more_than_colour():
    first, second = Page(chart({"1 rank": [4, 3, 2, 1, 0], "2 ranks": [2, 1, 0]})).curves
    assert points(first)[::4] == [(0, 0), (999, 299)] and points(second)[::2] == [(0, 150), (500, 299)]
    assert first["stroke-dasharray"] != second["stroke-dasharray"]


def test_a_loss_that_falls_by_orders_of_magnitude_gets_a_log_scale():
    assert "log scale" in chart({"loss": [0.8**step for step in range(100)]})
    assert "log scale" not in chart({"lr": [step / 1e5 for step in range(1, 1000)]})


def test_a_sparkline_shows_the_course_and_the_gaps():
    assert sparkline(Outline([7, 4, math.inf, 0])) == "█▅·▁"
