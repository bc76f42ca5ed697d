"""`%%ddp --compare`: the same cell on one rank and on the pool, from the same start, keeping neither result."""

from __future__ import annotations

import dataclasses

import msgspec

from nbddp._errors import NbddpError
from nbddp._kernel.run.run import Cell
from nbddp._kernel.session import Session
from nbddp._kernel.views import comparison
from nbddp._objects.names import Names
from nbddp._options import CellOptions
from nbddp._protocol import messages as m


def compare(session: Session, order: m.Run, names: Names, options: CellOptions) -> None:
    order.measure, order.roots = True, ["@weights"]
    pool, shared = session.pool, session.shared
    with session.ready(order, names, options) as (plan, inputs, screen):
        layout = pool.layout
        assert layout is not None
        if split := [name for name in sorted(shared.ledger.names & inputs.needed) if shared.ledger.differs(name)]:
            raise NbddpError(
                f"--compare cannot give one rank the same start: `{split[0]}` already differs by rank. Make it inside "
                "this cell."
            )
        shared.bring_home()  # the runs are about to overwrite what only the ranks have
        plan.discard = True
        together = Cell(session, plan, inputs, screen).run()
        session.outbound.publish(inputs := session.outbound.find(names))  # again, if the run cost the ranks
        pool.ensure(layout)
        pool.join(1)
        cores = pool.inventories()[pool.node_of(0).name].cores  # one process would have the machine to itself
        single = dataclasses.replace(plan, order=msgspec.structs.replace(order, threads=cores), ranks=[0], shown=[])
        alone = Cell(session, single, inputs, screen).run()
        pool.ensure(layout)
        screen.board.curves = {}
    comparison.show(alone, together, session.shell if session.is_rich else None)
