import random
from collections import deque

import pytest
from views.boards import board_of

from nbddp._kernel.views.dashboard.stragglers import Pace


def watch(board, seconds, pace=None, start=0.0):
    pace = pace or Pace()
    for tick in range(int(seconds * 2)):
        pace.observe(board.rows.values(), start + tick / 2)
    return pace


def with_values(field, values):
    board = board_of(len(values))
    for row, value in zip(board.rows.values(), values, strict=True):
        setattr(row.status, field, value)
    return board


@pytest.mark.parametrize(
    "field, values, slow",
    [
        ("waiting_share", [0.6, 0.02], {1}),
        ("waiting_share", [0.0, 0.5, 0.6, 0.55], {0}),
        ("waiting_share", [0.7, 0.1, 0.7, 0.05], {1, 3}),
        ("waiting_share", [0.5, 0.45, 0.55, 0.5], set()),
        ("waiting_share", [0.9, 0.0, 0.0, 0.0], set()),  # one rank is idle, and none is slow
        ("waiting_share", [0.0], set()),
        ("rate", [10, 4, 10], {1}),
        ("rate", [10, 9.5, 10], set()),
        ("rate", [10, None], set()),
        ("progress", [0.8, 0.3], {1}),
    ],
)
def test_the_straggler_is_the_rank_that_the_others_wait_for(field, values, slow):
    pace = watch(with_values(field, values), 20)
    assert pace.now.ranks == pace.overall().ranks == slow


def test_rates_of_different_things_are_not_compared():
    board = with_values("rate", [0.1, 50])
    board.rows[0].bar = "epoch 1/9"
    assert not watch(board, 20).now.ranks


def test_a_rank_at_a_breakpoint_is_not_slow():
    board = with_values("waiting_share", [1.0, 0.0])
    board.rows[1].state = "breakpoint"
    assert not watch(board, 20).overall().ranks


def test_the_last_rank_still_running_is_marked():
    board = board_of(3)
    board.rows[0].state = board.rows[2].state = "done"
    assert watch(board, 3).now.ranks == {1}


def test_the_mark_moves_with_the_cause_and_the_summary_keeps_the_whole():
    pace = watch(with_values("waiting_share", [0.9, 0.0]), 100)
    watch(with_values("waiting_share", [0.0, 0.9]), 15, pace, start=100)
    assert (pace.now.ranks, pace.overall().ranks) == ({0}, {1})


@pytest.mark.parametrize("size", [2, 8, 64])
def test_the_noise_of_sampling_does_not_mark_a_balanced_run(size):
    chance, marked = random.Random(size), 0
    for _ in range(5):
        board, pace, samples = board_of(size), Pace(), [deque(maxlen=25) for _ in range(size)]
        for tick in range(300):
            for row, own in zip(board.rows.values(), samples, strict=True):
                own.append(chance.random() < 0.4)
                row.status.waiting_share = sum(own) / len(own)
            if tick % 3 == 2:
                pace.observe(board.rows.values(), tick / 5)
                marked += bool(pace.now.ranks)
        assert not pace.overall().ranks
    assert marked <= 5  # of 500 drawings
