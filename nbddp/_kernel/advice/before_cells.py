"""Notices for a `%%ddp` cell that is about to do something else than its author may think. A healthy cell gets none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from nbddp._kernel.pool.layout import Layout
from nbddp._kernel.variables import Inputs, Variables
from nbddp._objects.table import UNBOUND
from nbddp._rules import provided


def notices(variables: Variables, inputs: Inputs, layout: Layout, autoreload: bool) -> Iterator[str]:
    yield from _own_rank_or_device(variables, inputs, layout)
    for module in variables.modules.edited(inputs.scan.modules):
        if not autoreload:
            yield (
                f"`{module}` has been edited since the notebook imported it, and a rank that imports it now runs "
                "other code than the notebook. Reload it in a plain cell, or use %autoreload."
            )
    if layout.size > 1:
        yield from _prepared_alone(variables, inputs)


def _own_rank_or_device(variables: Variables, inputs: Inputs, layout: Layout) -> Iterator[str]:
    read = inputs.names.reads | (inputs.code.reads - inputs.names.binds)
    for name, of_ranks in (("rank", range(layout.size)), ("device", layout.devices)):
        value = variables.namespace.get(f"@{name}")
        if name in read and value is not UNBOUND and (notice := provided.notice(name, value, of_ranks)):
            yield notice


def _prepared_alone(variables: Variables, inputs: Inputs) -> Iterator[str]:
    names = inputs.names
    if "backward" not in names.attributes or "prepare" in names.attributes | inputs.code.attributes | names.reads:
        return
    for name in sorted(names.reads):
        value = variables.namespace.get(name)
        # In a world of one, `prepare` wraps nothing, and only gives the model a `no_sync` that does nothing.
        prepared = hasattr(type(value), "forward") and vars(value).get("no_sync") is contextlib.nullcontext
        if prepared and not variables.is_wrapped(value):
            yield (
                f"`{name}` was prepared in a plain cell, which is a world of one, so the ranks will not "
                "average its gradients. Call nbddp.prepare inside the %%ddp cell."
            )
