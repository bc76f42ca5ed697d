import pytest
from training.harness import Ranks


@pytest.fixture(scope="package")
def pools():
    """Ranks by their number. Each set starts when it is first used."""
    started = {size: Ranks(size) for size in (1, 2, 3, 5)}
    yield started
    for ranks in started.values():
        ranks.close()


@pytest.fixture
def two(pools):
    return pools[2]


@pytest.fixture
def three(pools):
    return pools[3]
