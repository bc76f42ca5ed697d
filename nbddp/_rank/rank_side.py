"""A rank's side of the shared variables: it takes the notebook's changes, and reports its own."""

from __future__ import annotations

import gc
import importlib.util
import inspect
import linecache
import os
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nbddp._compat.pytorch import cuda, wrappers
from nbddp._objects import refusals
from nbddp._objects.buffers import blobs
from nbddp._objects.kinds import code, dtensors, models
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan, import_submodules, source_texts
from nbddp._objects.table import UNBOUND, Namespace, Table
from nbddp._protocol import messages as m
from nbddp._protocol.channel import File
from nbddp._protocol.records import Changes, Key, Kind, Trait, decode_changes, encode_changes
from nbddp._rank.gpu.freeing import Releasing


class Variables:
    def __init__(self, namespace: Namespace) -> None:
        sys.meta_path.append(_Located)
        self.namespace = namespace
        self.table = Table(namespace, in_notebook=False)
        self.scan: Scan | None = None
        #: There is garbage in cycles worth a collection, once the rank is idle.
        self.untidy = False
        self._before: dict[str, int] = {}
        self._sources: dict[bytes, blobs.Source] = {}
        self.releasing = Releasing(self.table)
        self._epoch = self._supplies = 0
        self._supplied: set[str] = set()
        self._step_hooks: list[Any] = []

    def receive(self, data: bytes, files: Sequence[File], epoch: int) -> Patch:
        """Prepare a patch; the caller finishes it once it cannot be interrupted."""
        self._sources, self._epoch = {}, epoch
        changes = decode_changes(data) if data else Changes()
        for file, text in changes.sources.items():
            remember_source(file, text)
        self.forget(changes.released)
        _Located.files.update(changes.locations)
        import_submodules(changes.submodules)
        numbers = sorted({place.segment for place in changes.places.values()})
        reader = blobs.Reader(changes.inline, changes.places, dict(zip(numbers, files, strict=True)))
        patch = Patch(self.table, dict(changes.records), reader)
        patch.prepare()
        return patch

    def finish(self, patch: Patch) -> None:
        self._epoch += 1
        if patch.records:
            patch.finish(self._epoch)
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

    def begin(self) -> None:
        self._supplies, self._supplied = 0, set()
        self._before = self._identities()
        wrappers.wrapped_lately.clear()
        for wrapper in wrappers.live_wrappers():
            if id(wrapper) in self.table.keys:
                wrapper.training = wrapper.module.training  # in the notebook, `net.eval()` reaches only the module
                if wrappers.is_outdated(wrapper):
                    wrappers.rewrap(wrapper)
        if cuda.on_gpu():
            self.releasing.begin_on_gpu()
            self._follow_moves()

    def _identities(self) -> dict[str, int]:
        variables = self.namespace.variables
        return dict(zip(variables, map(id, variables.values()), strict=True))

    def is_untouched(self, name: str) -> bool:
        """Whether the running cell has left this name as it found it."""
        value = self.namespace.variables.get(name, UNBOUND)
        return self._before.get(name, id(UNBOUND)) == id(value)

    def report(self, roots: Iterable[str], attributes: set[str], is_spoilt: Callable[[Any], bool]) -> bytes:
        names = {name for name, _ in self._before.items() ^ self._identities().items() if not self.is_untouched(name)}
        names = {name for name in names if isinstance(name, str) and name.isidentifier() and name != "_exit_code"}
        self._epoch += 1
        self.releasing.end()
        self.scan = scan = Scan(self.table, self._epoch)
        try:
            scan.visit(sorted(names.union(roots, self._supplied)), also_former=True)
            scan.visit(sorted(self.releasing.adrift & self.table.entries.keys(), key=str), also_former=True)
            if scan.blind:
                scan.visit(list(self.table.entries), also_former=True)
        finally:
            self.scan, self.releasing.adrift = None, set()
        refusals.spread_failures(scan)
        changed = scan.changes()
        changed = refusals.without_orphans(scan, changed) if scan.failures else changed
        scan.commit(changed)
        for key in scan.objects:
            if isinstance(key, str) and key in self.table.entries:
                self.table.entries[key].obj = None
        inline, rest = blobs.take_inline(scan.sources_of(changed).values())
        self._sources = {source.blob.digest: source for source in rest}
        released, self.releasing.released = self.releasing.released, []
        submodules, sources = scan.submodules(attributes), source_texts(changed.values())
        changes = Changes(list(changed.items()), inline, submodules=submodules, sources=sources, released=released)
        changes.replicas = self._replicas(scan)
        if cuda.on_gpu():
            changes.spoilt = [key for key in changed if isinstance(key, int) and is_spoilt(scan.objects[key])]
            changes.spoilt += (k for k, why in scan.failures.items() if isinstance(k, int) and "CUDA error" in why)
        return encode_changes(changes)

    def _replicas(self, scan: Scan) -> list[int]:
        """The tensors that DDP keeps equal, with the optimizers and schedulers over them."""
        live = [wrapper for wrapper in wrappers.live_wrappers() if id(wrapper) in self.table.keys]
        partial = {id(w.module) for w in wrappers.live_wrappers() if w.process_group.size() != _world_size()}
        tensors: set[int] = set()
        for module in (*(wrapper.module for wrapper in live), *wrappers.wrapped_lately):
            ignored = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
            named = (*module.named_parameters(), *module.named_buffers()) if id(module) not in partial else ()
            tensors.update(id(t) for name, t in named if name not in ignored and not dtensors.is_shard(t))
            # Moving a module gives it new buffers, so which tensors it has is part of what the ranks agree on.
            tables = (table for part in module.modules() for table in (part._parameters, part._buffers) if table)
            tensors |= {id(table) for table in tables if all(t is None or id(t) in tensors for t in table.values())}
        if not tensors:
            return []
        trainable = [scan.objects[key] for key, record in scan.records.items() if record.traits & Trait.TRAINABLE]
        for obj in sorted(trainable, key=lambda obj: not isinstance(obj, torch.optim.Optimizer)):
            if isinstance(obj, torch.optim.Optimizer) and not hasattr(obj, "process_group"):
                if all(id(p) in tensors for group in obj.param_groups for p in group["params"]):
                    tensors.add(id(obj))
            elif isinstance(obj, torch.optim.lr_scheduler.LRScheduler) and id(vars(obj).get("optimizer")) in tensors:
                tensors.add(id(obj))
        return sorted(key for key in map(self.table.keys.get, tensors) if key in scan.records and key is not None)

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
            if isinstance(key, str):
                self.namespace.set(key, UNBOUND) if ":" not in key else None
            elif (entry := self.table.entries.get(key)) and entry.record:
                self.untidy |= entry.record.kind in (Kind.OBJECT, Kind.WRAPPER, Kind.OPAQUE, Kind.CLASS)
        self.table.drop(keys)

    def drop_all(self) -> None:
        self.forget([*self.table.entries, *self.namespace.user_names()])

    def tidy(self) -> None:
        if self.untidy:
            gc.collect()
        self.untidy = False
        cuda.release_cache()

    def _follow_moves(self) -> None:
        """An optimizer from the notebook has its state on the CPU, though the cell may yet move its parameters."""
        for handle in self._step_hooks:
            handle.remove()
        known = {id(entry.obj) for entry in self.table.entries.values() if isinstance(entry.obj, torch.optim.Optimizer)}

        def follow(optimizer: Any, *_: Any) -> None:
            if id(optimizer) in known:
                known.discard(id(optimizer))
                mover: Any = types.SimpleNamespace(move=lambda t, device: setattr(t, "data", t.data.to(device)))
                models.follow_parameters(optimizer, mover)

        self._step_hooks = [register_optimizer_step_pre_hook(follow)] if known else []


class _Located:
    """Finds the modules that the notebook imported from outside `sys.path`, as `torch.hub.load` does."""

    files: ClassVar[dict[str, str]] = {}

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        file = cls.files.get(name, "")
        return importlib.util.spec_from_file_location(name, file) if os.path.exists(file) else None


def _world_size() -> int:
    """From the environment, since an aborted NCCL group is gone from torch.distributed altogether."""
    return int(os.environ["WORLD_SIZE"])


def remember_source(file: str, text: str) -> None:
    """Tracebacks, pdb, `inspect` and Triton read a cell's source from here."""
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)


def find_notebook_classes() -> None:
    """`inspect` looks for a class in its module's file, and the notebook has none."""
    getfile = inspect.getfile

    def getfile_or_cell(object: Any) -> str:
        return (code.class_source(object) if isinstance(object, type) else "") or getfile(object)

    inspect.getfile = getfile_or_cell
