"""A pool needs neither the main thread, nor the thread that started it."""

from concurrent.futures import ThreadPoolExecutor

from nbddp._kernel.pool.layout import Layout
from nbddp._kernel.pool.nodes import Nodes
from nbddp._kernel.pool.pool import Pool
from nbddp._kernel.settings import Settings


def on_a_thread_that_ends(function, *args):
    with ThreadPoolExecutor(1) as threads:
        threads.submit(function, *args).result()


def test_each_step_of_a_pools_life_can_be_another_threads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notices, layout = [], Layout(("cpu", "cpu"), "gloo")
    pool = Pool(Nodes(notices.append), Settings(preload=False))
    try:
        on_a_thread_that_ends(pool.ensure, layout)
        before = dict(pool.pids)
        on_a_thread_that_ends(pool.kill_ranks, [1])
        on_a_thread_that_ends(pool.ensure, layout)
        assert pool.joined and pool.pids[0] == before[0] and pool.pids[1] != before[1]
        on_a_thread_that_ends(pool.stop_ranks)
        assert not pool.alive and notices == []
    finally:
        on_a_thread_that_ends(pool.nodes.close)
