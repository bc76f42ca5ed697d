"""Notices a cell that has left NaN in a model that had none. Runs in the kernel, once the notebook has the results."""

from __future__ import annotations

from typing import Any

from nbddp._kernel.variables.history.undo import Undo
from nbddp._kernel.variables.notebook_side import NotebookSide, quoted
from nbddp._objects.buffers import devices
from nbddp._protocol.records import ABSENT, Key, Kind, Record, Trait
from nbddp._rules.ledger import NOTEBOOK


def weights_before(side: NotebookSide, seen: set[Key], changed: set[Key]) -> dict[Key, Record]:
    """Before the ledger takes a cell's changes: for each parameter that they write to, its storage's old record."""
    notebook = side.ledger.notebook
    records = ((key, notebook.get(key, ABSENT)) for key in (seen | changed if changed else ()))
    parameters = ((key, r) for key, r in records if r.traits & Trait.PARAMETER and r.kind is Kind.TENSOR)
    return {key: notebook[r.storage] for key, r in parameters if key in changed or r.storage in changed}


def notice(side: NotebookSide, before: dict[Key, Record], undo: Undo) -> str:
    entries = side.table.entries
    tensors = {key: entries[key].obj for key in before.keys() & entries.keys()}
    spoilt = [key for key, t in tensors.items() if t.is_floating_point() and t.element_size() > 1 and _has_nan(t)]
    if not spoilt or any(_had_nan(side, before[key], tensors[key].dtype) for key in spoilt):
        return ""
    names = [name for name in side.ledger.names_reaching(spoilt, NOTEBOOK) if name.isidentifier()]
    models = [name for name in names if hasattr(type(side.namespace.get(name)), "forward")]
    back = "`%ddp undo` takes the cell back, if you run it before another %%ddp cell. " * undo.is_possible
    return f"this cell has left NaN in {quoted(models or names)}, which had none. {back}--detect-nan finds its source."


def _has_nan(tensor: Any) -> bool:
    """The sum needs no memory, but infinities make it NaN too."""
    data = tensor.detach()
    return not data.is_meta and (total := data.sum().item()) != total and bool(data.isnan().any())


def _had_nan(side: NotebookSide, storage: Record, dtype: Any) -> bool:
    blobs = [blob for blob in storage.blobs if blob.digest in side.store and blob.size % dtype.itemsize == 0]
    return any(_has_nan(devices.from_host(side.store.reader([blob]).private(blob)).view(dtype)) for blob in blobs)
