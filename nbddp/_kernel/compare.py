"""`%%ddp --compare`: the same cell on the pool and on one rank. Both have the same start, and neither is kept."""

from __future__ import annotations

import dataclasses

import msgspec

from nbddp._errors import NbddpError
from nbddp._kernel.session import Session
from nbddp._kernel.views import comparison
from nbddp._objects.names import Names
from nbddp._options import CellOptions
from nbddp._protocol import messages as m


def compare(session: Session, order: m.Run, names: Names, options: CellOptions) -> None:
    order.measure, order.roots = True, ["@weights"]
    pool, variables = session.pool, session.variables
    with session.showing(options.quiet) as screen:
        plan = dataclasses.replace(session.prepare(order, names, options, screen), discard=True)
        layout = pool.layout
        assert layout is not None
        if split := variables.differing(plan.inputs.needed):
            raise NbddpError(
                f"--compare cannot give one rank the same start: `{split[0]}` already differs by rank. Make it inside "
                "this cell."
            )
        variables.bring_home()  # the runs are about to overwrite what only the ranks have
        together = session.wait_for(plan, screen)
        inputs = variables.find(names)  # again, in case the run has cost the ranks
        variables.publish(inputs)
        pool.ensure(layout)
        pool.join(1)
        cores = pool.inventories()[pool.node_of(0).name].cores  # one process would have the machine to itself
        single = msgspec.structs.replace(order, threads=cores)
        alone = session.wait_for(dataclasses.replace(plan, order=single, inputs=inputs, ranks=[0], shown=[]), screen)
        pool.ensure(layout)
        screen.board.curves = {}
    comparison.show(alone, together, screen.rich_shell)
