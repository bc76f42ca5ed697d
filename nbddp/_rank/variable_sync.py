"""Keeps a rank's variables in step with the notebook's: it takes the notebook's changes, and reports its own.

Changes are taken all or none. A report has every name that the cell rebound, and all that changed in what its roots
reach or that `stray_writes` finds; the bulk bytes stay here until the kernel fetches them.
"""

from __future__ import annotations

import gc
import itertools
import linecache
import sys
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbddp._compat.pytorch import cuda, wrappers
from nbddp._objects import refusals
from nbddp._objects.buffers import blobs
from nbddp._objects.kinds import models
from nbddp._objects.kinds.bulk import collector_paused
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan, import_submodules, source_texts
from nbddp._objects.table import UNBOUND, Namespace, Table
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File
from nbddp._protocol.records import RESULT, Changes, Key, Kind, decode_changes, encode_changes
from nbddp._rank.distributed.replicas import replicated
from nbddp._rank.frontend import tracebacks
from nbddp._rank.gpu.freeing import Releasing
from nbddp._rank.stray_writes import StrayWrites
from nbddp._usercode.tracking import LoadedModules, Located


class Variables:
    def __init__(self, namespace: Namespace) -> None:
        self._modules = LoadedModules(from_now=True)
        self.namespace = namespace
        self.table = Table(namespace, in_notebook=False)
        #: The scan for a report, while it runs.
        self._scan: Scan | None = None
        #: There is garbage in cycles worth a collection, once the rank is idle.
        self._untidy = False
        #: The id of each variable's value when the cell began.
        self._before: dict[str, int] = {}
        #: By digest: the bulk bytes of the last report, which the kernel may fetch.
        self._sources: dict[bytes, blobs.Source] = {}
        self.releasing = Releasing(self.table)
        self._epoch = self._supplies = 0
        self.epochs = itertools.count(1)  # for scans whose keys mean nothing afterwards
        self._supplied: set[str] = set()
        self.step_hooks: list[Any] = []
        self._strays = StrayWrites(self.table, ())

    def receive(self, data: bytes, files: Sequence[File], epoch: int) -> Patch:
        """Prepare a patch; the caller finishes it once it cannot be interrupted."""
        self._sources, self._epoch = {}, epoch
        changes, reader = self.unpack(data, files)
        patch = Patch(self.table, dict(changes.records), reader, needed=changes.needed)
        patch.prepare()
        return patch

    def unpack(self, data: bytes, files: Sequence[File]) -> tuple[Changes, blobs.Reader]:
        changes = decode_changes(data) if data else Changes()
        for file, text in changes.sources.items():
            remember_source(file, text)
        self.forget(changes.released)
        Located.add(changes.locations)
        import_submodules(changes.submodules)
        numbers = sorted({place.segment for place in changes.places.values()})
        reader = blobs.Reader(changes.inline, changes.places, dict(zip(numbers, files, strict=True)))
        return changes, reader

    def finish(self, patch: Patch) -> None:
        self._epoch += 1
        if patch.records:
            patch.finish(self._epoch)
        self.releasing.released += patch.failures  # so that they are sent again, and tried again
        for key in patch.objects:
            if isinstance(key, str):
                self.table.entries[key].obj = None  # only the notebook compares names by identity
                self._before[key] = id(self.namespace.get(key))

    def supply(self, data: bytes, files: Sequence[File], names: Iterable[str]) -> None:
        """Take more variables in the middle of a cell. Only some ranks may, so they must not differ in epoch."""
        epoch = self._epoch
        self._supplies += 1
        self.finish(self.receive(data, files, epoch + 2 * self._supplies))
        self._epoch = epoch
        self._supplied.update(names)

    @collector_paused()
    def begin(self, roots: Collection[str]) -> None:
        self._strays = StrayWrites(self.table, roots)
        self._supplies, self._supplied = 0, set()
        self._before = self.identities()
        wrappers.wrapped_lately.clear()
        for wrapper in wrappers.live_wrappers():
            if id(wrapper) in self.table.keys:
                wrapper.training = wrapper.module.training  # in the notebook, `net.eval()` reaches only the module
                if wrappers.is_outdated(wrapper):
                    wrappers.rewrap(wrapper)
        if cuda.on_gpu():
            self.releasing.begin_on_gpu()
            self.follow_moves()

    def identities(self) -> dict[str, int]:
        variables = self.namespace.variables
        return dict(zip(variables, map(id, variables.values()), strict=True))

    def is_untouched(self, name: str) -> bool:
        """Whether the running cell has left this name as it found it."""
        value = self.namespace.variables.get(name, UNBOUND)
        return self._before.get(name, id(UNBOUND)) == id(value)

    def _rebound(self) -> set[str]:
        """The variables that the cell has bound or deleted. `_exit_code` is the shell's, set by each `!command`."""
        names = {name for name, _ in self._before.items() ^ self.identities().items() if not self.is_untouched(name)}
        return {name for name in names if isinstance(name, str) and name.isidentifier() and name != "_exit_code"}

    @collector_paused()
    def report(self, roots: Iterable[str], attributes: set[str], is_spoilt: Callable[[Any], bool]) -> bytes:
        names = self._rebound()
        self._epoch += 1
        self.releasing.end()
        self._scan = scan = Scan(self.table, self._epoch)
        try:
            scan.visit(sorted(names.union(roots, self._supplied)), also_former=True)
            scan.visit(sorted(self.releasing.adrift & self.table.entries.keys(), key=str), also_former=True)
            scan.visit(self._strays.changed(scan.seen), also_former=True)
            if scan.blind:
                scan.visit(list(self.table.entries), also_former=True)
        finally:
            self._scan, self.releasing.adrift = None, set()
        refusals.spread_failures(scan)
        changed = scan.changes()
        if scan.failures:
            changed = refusals.without_orphans(scan, changed)
        scan.commit(changed)
        for key in scan.objects:
            if isinstance(key, str) and key in self.table.entries:
                self.table.entries[key].obj = None
        inline, rest = blobs.take_inline(scan.sources_of(changed).values())
        self._sources = {source.blob.digest: source for source in rest}
        released, self.releasing.released = self.releasing.released, []
        submodules, sources = scan.submodules(attributes), source_texts(changed.values())
        changes = Changes(list(changed.items()), inline, submodules=submodules, sources=sources, released=released)
        self._modules.refresh()
        changes.locations = self._modules.locations()
        changes.replicas = replicated(self.table, scan)
        if cuda.on_gpu():
            changes.spoilt = [key for key in changed if isinstance(key, int) and is_spoilt(scan.objects[key])]
            changes.spoilt += (k for k, why in scan.failures.items() if isinstance(k, int) and "CUDA error" in why)
        return encode_changes(changes)

    def pack(self, value: Any, first_segment: int) -> tuple[bytes, dict[int, File]]:
        """A copy for the notebook, but for the notebook's classes and functions, which go by their keys."""
        table = Table(Namespace(self.namespace.variables), in_notebook=False)
        for key, entry in list(self.table.entries.items()):
            if entry.record and entry.record.kind in (Kind.CLASS, Kind.FUNCTION) and not entry.private:
                table.put(key, entry)
        table.namespace.set(RESULT, value)
        scan = Scan(table, next(self.epochs))
        scan.seen.update(table.entries)
        scan.visit([RESULT], avoid=_OtherNames())
        refusals.spread_failures(scan)
        records = refusals.without_orphans(scan, scan.records) if scan.failures else scan.records
        inline, rest = blobs.take_inline(scan.sources_of(records).values())
        places, files = blobs.write_segments(rest, first_segment)
        changes = Changes(list(records.items()), inline, places, sources=source_texts(records.values()))
        self._modules.refresh()
        changes.locations = self._modules.locations()
        return encode_changes(changes), files

    def pack_variable(self, name: str, first_segment: int) -> tuple[bytes, dict[int, File]]:
        """Nothing, if it is not bound."""
        value = self.namespace.variables.get(name, UNBOUND)
        return (b"", {}) if value is UNBOUND else self.pack(value, first_segment)

    def interrupt_pickling(self) -> None:
        """A stop must end even a `__getstate__` that hangs. That object then stays here, and the rest go back."""
        if self._scan and self._scan.current is not None and tracebacks.stack_of(sys._getframe()):
            raise InterruptedError("pickling it was stopped")

    def fetch(self, order: m.Fetch) -> tuple[m.Fetched, list[File]]:
        sources = self._sources
        if not sources.keys() >= set(order.digests):  # they were left here by an earlier cell
            scan = Scan(self.table, 0)
            scan.visit(order.keys, only=set(order.keys))
            sources = scan.sources
        try:
            wanted = [sources[digest] for digest in order.digests if digest in sources]
            places, files = blobs.write_segments(wanted, order.first_segment, order.on_disk)
        except (OSError, RuntimeError, MemoryError) as error:
            return m.Fetched(error=m.printable(str(error))), []
        return m.Fetched(places), [files[number] for number in sorted(files)]

    def forget(self, keys: Iterable[Key]) -> None:
        self._sources = {}
        for key in keys:
            entry = self.table.entries.get(key)
            if isinstance(key, str):
                if ":" not in key:
                    self.namespace.set(key, UNBOUND)
            elif entry and entry.record and entry.record.kind in (Kind.OBJECT, Kind.WRAPPER, Kind.OPAQUE, Kind.CLASS):
                self._untidy = True
        self.table.drop(keys)

    def drop_all(self) -> None:
        self.forget([*self.table.entries, *self.namespace.user_names()])

    def tidy(self) -> None:
        if self._untidy:
            gc.collect()
        self._untidy = False
        cuda.release_cache()

    def follow_moves(self) -> None:
        """An optimizer from the notebook has its state on the CPU, though the cell may yet move its parameters."""
        for handle in self.step_hooks:
            handle.remove()
        known = {id(entry.obj) for entry in self.table.entries.values() if isinstance(entry.obj, torch.optim.Optimizer)}

        def follow(optimizer: Any, *_: Any) -> None:
            if id(optimizer) in known:
                known.discard(id(optimizer))
                mover: Any = types.SimpleNamespace(move=lambda t, device: setattr(t, "data", t.data.to(device)))
                models.follow_parameters(optimizer, mover)

        self.step_hooks = [register_optimizer_step_pre_hook(follow)] if known else []


class _OtherNames:
    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key != RESULT


def remember_source(file: str, text: str) -> None:
    """Tracebacks, pdb, `inspect` and Triton read a cell's source from here."""
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
