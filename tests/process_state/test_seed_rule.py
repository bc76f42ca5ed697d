"""The rule for seeds, with bytes in place of generators."""

import pytest

from nbddp._rules.seeds import GPU, NUMPY, PYTHON, TORCH, OwnStreams, RankSeeds, gpu_seed

STATES = {rank: {PYTHON: b"python %d" % rank, TORCH: b"torch %d" % rank} for rank in range(3)}
ON_GPUS = {rank: {**states, GPU: b"gpu %d" % rank} for rank, states in STATES.items()}
UNSEEDED = {rank: {} for rank in STATES}


@pytest.fixture
def apart():
    own = OwnStreams()
    own.after_cell({rank: {TORCH: b"%d" % rank} for rank in STATES}, STATES)
    return own


def test_ranks_that_were_seeded_differently_keep_that_stream_alone(apart):
    assert [apart.of(rank) for rank in STATES] == [{}, {TORCH: b"torch 1"}, {TORCH: b"torch 2"}]


def test_seeding_only_some_ranks_sets_them_apart():
    own = OwnStreams()
    own.after_cell({0: {}, 1: {PYTHON: b"7"}}, STATES)
    assert own.of(1) == {PYTHON: b"python 1"}


@pytest.mark.parametrize("marks", [{}, {TORCH: b"7"}])
def test_ranks_that_were_seeded_alike_or_not_at_all_follow_the_notebook(marks):
    own = OwnStreams()
    own.after_cell(dict.fromkeys(STATES, marks), STATES)
    assert own.of(1) == {}


def test_a_kept_stream_goes_on_from_where_each_cell_left_it(apart):
    apart.after_cell(UNSEEDED, {1: {TORCH: b"later"}})
    assert (apart.of(1), apart.of(2)) == ({TORCH: b"later"}, {TORCH: b"torch 2"})


def test_seeding_all_ranks_alike_ends_it(apart):
    apart.after_cell({rank: {TORCH: b"7"} for rank in STATES}, STATES)
    assert apart.of(1) == {}


def test_seeding_that_stream_in_the_notebook_ends_it(apart):
    apart.reseeded(NUMPY)
    assert apart.of(1) == {TORCH: b"torch 1"}
    apart.reseeded(TORCH)
    assert apart.of(1) == {}


def test_every_gpu_keeps_its_stream_until_the_notebook_seeds_torch():
    own = OwnStreams()
    own.after_cell(UNSEEDED, ON_GPUS)
    assert [own.of(rank) for rank in (0, 1)] == [{GPU: b"gpu 0"}, {GPU: b"gpu 1"}]
    own.reseeded(TORCH)
    own.after_cell({0: {}}, ON_GPUS)
    assert [own.of(rank) for rank in (0, 1)] == [{GPU: b"gpu 0"}, {GPU: b""}]


def test_gpu_seeds_differ_by_seed_and_by_rank_and_fit_a_generator():
    seeds = {gpu_seed(seed, rank) for seed in (0, 1, 11, 2**64 - 1) for rank in (0, 1, 11)}
    assert len(seeds) == 12 and all(0 <= seed < 2**63 for seed in seeds)


def test_a_gpu_is_seeded_at_first_and_then_only_when_the_notebook_seeds():
    rank = RankSeeds(1)
    assert [rank.begin_cell(seed) for seed in (5, 5, 6)] == [gpu_seed(5, 1), None, gpu_seed(6, 1)]
    rank.reseed_gpu()
    assert rank.begin_cell(6) == gpu_seed(6, 1)


def test_a_seed_that_a_cell_chose_is_left_on_the_gpu():
    rank = RankSeeds(1)
    rank.begin_cell(5)
    assert rank.end_cell(9) == {TORCH: b"9"}
    assert rank.begin_cell(9) is None


def test_marks_tell_how_the_cell_itself_seeded():
    def marks(state):
        rank = RankSeeds(0)
        rank.seeded(NUMPY, b"before the cell")
        rank.begin_cell(5)
        rank.seeded(PYTHON, state)
        return rank.end_cell(5)

    assert marks(b"a") == marks(b"a") != marks(b"b")
    assert set(marks(b"a")) == {PYTHON}


def test_a_seed_that_was_put_back_does_not_set_ranks_apart():
    ranks = [RankSeeds(0), RankSeeds(1)]
    for number, rank in enumerate(ranks):
        rank.begin_cell(5)
        rank.seeded(TORCH, b"%d" % number)
    assert [rank.end_cell(5) for rank in ranks] == [{TORCH: b"5"}] * 2
