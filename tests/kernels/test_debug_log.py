"""The debug log, from every process of a real pool."""

import re

from kernel import wait_until

SWITCH_ON = "%config DDPMagics.log_file = 'debug.log'"
LOG_ALL = "import logging\nlogging.basicConfig(level=logging.DEBUG, force=True)\n"
QUIET_AGAIN = "logging.basicConfig(level=logging.WARNING, handlers=[], force=True)"


def writers(path):
    """The pid of each role that has written a line."""
    return {role: int(pid) for role, pid in re.findall(r"(?m)^\S+ \S+ \S+ (.+?) pid (\d+) nbddp", path.read_text())}


def test_a_running_pool_logs_from_every_process_until_it_is_told_to_stop(nb):
    log = nb.cwd / "debug.log"
    nb.run(f"{SWITCH_ON}\nos.environ['A_TOKEN'] = 'a-secret'\nword = 'a-value'")
    pids = nb.on_ranks("word and os.getpid()")
    wait_until(lambda: len(writers(log)) == 5)
    found = writers(log)
    assert [found[role] for role in ("kernel", "rank 0", "rank 1")] == [nb.pid, *pids]
    assert len({found["supervisor"], found["fork server"], nb.pid, *pids}) == 5

    nb.run("%ddp restart")
    nb.fail("""
        %%ddp
        import logging
        if rank == 1:
            logging.getLogger("nbddp.test").debug("last %s", "words" * 30_000)
            os.kill(os.getpid(), 9)
    """)
    assert re.search(r"(?s) rank 1 pid \d+ nbddp.test: last words.*words\n.*rank 1 ended with -9", log.read_text())
    assert "a-secret" not in log.read_text() and "a-value" not in log.read_text()

    nb.run("%config DDPMagics.log_file = None")
    log.unlink()
    assert nb.on_ranks("__import__('logging').getLogger('nbddp.test').isEnabledFor(10)") == [False, False]
    assert list(nb.cwd.iterdir()) == []


def test_the_users_own_logging_shows_none_of_it(nb):
    cell = f"%%ddp\n{LOG_ALL}logging.getLogger('nbddp.test').debug('ours')\nlogging.debug('theirs')"
    try:
        for switch, files in (("pass", []), (SWITCH_ON, ["debug.log"])):
            said = "".join(nb.run(code).said for code in (LOG_ALL, switch, cell, cell))
            assert "[rank 1] DEBUG:root:theirs" in said and "nbddp" not in said and "ours" not in said
            assert [path.name for path in nb.cwd.iterdir()] == files
    finally:
        nb.run(QUIET_AGAIN)
