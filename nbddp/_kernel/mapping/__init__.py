"""The kernel's side of `nbddp.map`: one run on every rank, in which each is dealt an item whenever it is free.

However it ends, the results of the calls that finished are in the list that the caller gave.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from nbddp._kernel.advice import failures, map_failures
from nbddp._kernel.mapping.dealer import Dealer
from nbddp._kernel.run.progress import Items
from nbddp._kernel.run.run import Plan, Result
from nbddp._kernel.session import Session
from nbddp._kernel.variables import MapTrip
from nbddp._kernel.views.screen import Screen
from nbddp._objects.names import Names
from nbddp._options import CellOptions
from nbddp._protocol import messages as m
from nbddp._protocol.records import FUNCTION
from nbddp._training import metrics


def run(
    session: Session, function: Callable[[Any], Any], items: Sequence[Any], options: CellOptions, results: list[Any]
) -> None:
    names = [f"@items[{place}]" for place in range(len(items))]
    with session.showing() as screen:
        for name, value in zip([FUNCTION, *names], [function, *items], strict=True):
            session.namespace.set(name, value)
        session.variables.libraries.may_have_changed = True
        trip = session.variables.map_trip()
        try:
            plan = _prepare(session, Names(reads={FUNCTION, *names}), options, screen)
            trip.load(plan.inputs, names)
            screen.board.items = Items(items)
            _deal(session, plan, screen, trip, names, results)
        finally:
            trip.close()
            session.variables.unbind(FUNCTION, *names)


def _prepare(session: Session, names: Names, options: CellOptions, screen: Screen) -> Plan:
    """Calls start from the notebook's values, so the notebook must first have those that were left on the ranks."""
    while True:
        plan = session.prepare(m.Run(0, "map"), names, options, screen)
        if not session.variables.pull_inputs(plan.inputs):
            return plan


def _deal(session: Session, plan: Plan, screen: Screen, trip: MapTrip, names: list[str], results: list[Any]) -> None:
    pool, provided = session.pool, plan.order.provided
    assert pool.layout is not None
    # The run itself has no variables: the calls' go to a table of their own on each rank.
    plan.order.provided, plan.order.backend = {}, pool.layout.backend
    nothing = dataclasses.replace(plan.inputs, names=Names(), roots=set(), needed=set(), submodules=[])
    seeds = session.surroundings.seeds()
    run = session.begin(dataclasses.replace(plan, inputs=nothing, discard=True), screen)
    pool.joined = False  # each rank has left the group for one of its own
    dealer = Dealer(run, pool, trip, names, results, seeds, provided)
    run.drive(pool.nodes.button.take, dealer)
    try:
        dealer.wait_for_results()
    finally:
        result = run.collect()
    if dealer.curves:
        metrics.curves.clear()
        metrics.curves.update(dealer.curves)
    if error := _error_of(result, dealer, plan):
        raise error


def _error_of(result: Result, dealer: Dealer, plan: Plan) -> BaseException | None:
    ended_early = failures.error_of(result, plan.timeout, lambda name: [])
    return map_failures.error_of(dealer.items, dealer.faults, ended_early)
