"""A run is driven by any thread, tells its listeners what happens, and changes the notebook only when collected."""

BEGIN = """
import threading
from nbddp._kernel import api
from nbddp._kernel.ipython import cell_source
from nbddp._kernel.run import events
from nbddp._options import CellOptions
from nbddp._protocol import messages

def begin(text):
    session, seen, printed = api.current, [], threading.Event()
    code = cell_source.read(session.shell, text)
    with session.showing(quiet=True) as screen:
        plan = session.prepare(messages.Run(0, "cell", code.text, code.file), code.names, CellOptions(), screen)
        run = session.begin(plan, screen)
    run.listeners[:] = [seen.append, lambda event: isinstance(event, events.Printed) and printed.set()]
    driver = threading.Thread(target=run.drive)
    driver.start()
    return run, driver, seen, printed

def finish(run):
    with api.current.working():
        return api.current.finish(run)
"""


def test_a_run_on_another_thread_reaches_the_notebook_when_it_is_collected(nb):
    nb.run(BEGIN)
    nb.run("x = 0\nrun, driver, seen, printed = begin('x = rank + 1\\nprint(x)')\ndriver.join()")
    assert nb.value("run.state, x") == ("ended", 0)
    lines = nb.value("sorted(part for event in seen if isinstance(event, events.Printed) for part in event.parts)")
    assert lines == [(0, "stdout", "1\n"), (1, "stdout", "2\n")]
    assert nb.value("sorted(event.rank for event in seen if isinstance(event, events.RankEnded))") == [0, 1]
    assert nb.value("type(seen[-1]).__name__") == "Ended"
    assert nb.value("finish(run).failed") is False
    assert nb.value("run.state, nbddp.per_rank('x')") == ("collected", [1, 2])


def test_another_thread_stops_a_run_and_its_work_is_kept(nb):
    nb.run(BEGIN)
    cell = "done = rank + 1\ndist.barrier()\nprint('spinning')\nwhile True: time.sleep(0.01)"
    nb.run(f"run, driver, seen, printed = begin({cell!r})\nprinted.wait()")
    assert nb.value("run.state") == "running"
    nb.run("run.stop()\ndriver.join()")
    assert nb.fail("finish(run)").ename == "KeyboardInterrupt"
    assert nb.value("nbddp.per_rank('done')") == [1, 2]
