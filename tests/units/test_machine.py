"""The cell's state machine and the diagnosis, without processes."""

import pytest

from nbddp._kernel.run.deadlocks import diagnose, mismatch_in
from nbddp._kernel.run.state_machine import Machine
from nbddp._protocol import messages as m


def waiting(rank, operation="all_reduce", sequence=1, issued=None, idle=False, peers=()):
    wait = m.Wait(operation, "0", (0, 1), sequence, peers, idle=idle)
    return m.Status(1, rank, "waiting", wait=wait, issued={"0": issued or ({sequence: operation} if sequence else {})})


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (waiting(0), m.Status(1, 1, "running"), None),
        (waiting(0), m.Status(1, 1, "breakpoint"), None),
        (waiting(0), waiting(1), None),
        (waiting(0, "send", 0, peers=(1,)), waiting(1, "recv", 0, peers=(0,)), None),
        (waiting(0), m.Status(1, 1, "done", issued={"0": {1: "all_reduce"}}), None),
        (waiting(0), m.Status(1, 1, "done", issued={"0": {}}), "ended"),
        (waiting(0), waiting(1, "barrier"), "mismatch"),
        (waiting(0), waiting(1, "recv", 0, peers=(0,)), "cycle"),
        (waiting(0, idle=True), waiting(1, idle=True), "stalled"),
    ],
)
def test_diagnosis(first, second, cause):
    verdict = diagnose({0: first, 1: second}, [0] if second.state == "done" else [0, 1], [])
    assert (verdict and verdict.cause) == cause


def steps(machine, now):
    return [
        (c.what if isinstance(c.what, str) else type(c.what).__name__, c.ranks)
        for c in machine.commands(now)
        if not isinstance(c.what, m.Gauge)
    ]


def stopped(idle):
    machine = Machine(1, [0, 1])
    machine.press(10)
    machine.gauged(m.Gauged(1, [], idle))
    return machine


def test_a_stop_escalates_only_against_the_ranks_that_have_not_ended():
    machine = stopped(idle=[1])
    assert steps(machine, 10) == [("Hold", [0, 1])]
    assert steps(machine, 10.8) == [("Release", [0, 1])]
    machine.hear(0, m.Report(1, True), 11)
    assert steps(machine, 12) == [("Abort", [0, 1]), ("insist", [1])]
    assert steps(machine, 21.9) == []
    assert [command.what.action for command in machine.commands(22) if isinstance(command.what, m.Release)] == ["force"]
    assert steps(machine, 25) == [("kill", [1])]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_nothing_is_aborted_or_killed_while_a_rank_works(on_gpu):
    machine = stopped(idle=[0, 1] if on_gpu else [0])
    for now in range(12, 600):
        machine.hear(0, waiting(0), now)
        machine.hear(1, m.Status(1, 1, "running", gpu_work="a kernel" * on_gpu), now)
        assert {what for what, _ in steps(machine, now)} <= ({"Release", "insist"} if now == 12 else set())
    machine.hear(1, m.Report(1, True), 600)
    assert steps(machine, 600) == [("Abort", [0, 1])]


def test_a_rank_that_spins_in_a_collective_shows_no_progress():
    machine = stopped(idle=[])
    machine.hear(1, m.Report(1, True), 11)
    machine.hear(0, waiting(0), 12)
    assert ("Abort", [0, 1]) in steps(machine, 12)


@pytest.mark.parametrize("failed_first", [False, True])
def test_only_a_second_press_kills_at_once(failed_first):
    machine = Machine(1, [0, 1])
    if failed_first:
        machine.hear(0, m.Failed(1, m.Failure("ValueError", "")), 1)
    machine.press(10)
    assert "kill" not in dict(steps(machine, 10))
    machine.press(12)
    assert steps(machine, 12) == [("kill", [0, 1])]


@pytest.mark.parametrize(
    ("second", "complete", "spoilt"),
    [
        (m.Calls((0, 1), 2, {2: "b"}), True, None),
        (m.Calls((0, 1), 2, {1: "a", 2: "c"}), True, {0, 1}),
        (m.Calls((0, 1), 2, {1: "a", 2: "c"}, aborted_from=2), False, {0}),
        (m.Calls((0, 1), 2, {1: "a", 2: "barrier"}), False, {0}),
        (m.Calls((0, 1), 1, {1: "a"}), True, {0}),
        (m.Calls((0, 1), 1, {1: "a"}), False, None),
        (m.Calls((1, 2), 2, {1: "c", 2: "c"}), True, None),
    ],
)
def test_a_mismatch_spoils_the_ranks_that_went_on_with_it(second, complete, spoilt):
    found = mismatch_in({0: {"0": m.Calls((0, 1), 2, {1: "a", 2: "b"})}, 1: {"0": second}}, complete)
    assert (found and found.spoilt) == spoilt


def test_ranks_stop_together_once_the_one_behind_has_caught_up():
    machine = Machine(1, [0, 1])
    machine.press(10)
    for counts, action, ranks in (((4, 5), "go", [0]), ((5, 5), "stop", [0, 1])):
        for rank, count in enumerate(counts):
            machine.hear(rank, m.Held(1, True, {"0": count}), 10)
        first = machine.commands(10.1)[0]
        assert (first.what.action, first.ranks) == (action, ranks)


def test_a_victim_that_reports_first_is_not_the_root_cause():
    machine = Machine(1, [0, 1])
    machine.hear(0, m.Failed(1, m.Failure("RuntimeError", "Connection closed by peer")), 1)
    machine.hear(1, m.Exited(1, -11), 1.01)
    assert [rank for rank, _ in machine.faults] == [1] and list(machine.victims) == [0]


def test_a_verdict_needs_fresh_reports_that_keep_agreeing():
    machine = Machine(1, [0, 1])
    for now, expected in ((0, None), (60, None), (60.8, None), (61.6, "deadlock")):
        machine.commands(now)
        machine.hear(0, waiting(0), now)
        machine.hear(1, waiting(1, "barrier"), now)
        machine.commands(now)
        assert machine.reason == expected
