"""A notebook and its ranks in this process: real objects, records and rules, with each rank a table."""

import ast
import itertools
from types import SimpleNamespace

from nbddp._kernel.variables import plain_code
from nbddp._kernel.variables.plain_watch import PlainWatch
from nbddp._objects import names as analysis
from nbddp._objects.buffers.blobs import Reader, take_inline
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import Entry, Namespace, Table
from nbddp._rules import deliveries, writes
from nbddp._rules.ledger import NOTEBOOK, Ledger
from nbddp._rules.observed import Observer


def namespace():
    return Namespace({"__name__": "__main__", "SimpleNamespace": SimpleNamespace})


class World:
    def __init__(self, size=2):
        self.ledger, self.notices, self.epochs = Ledger(), [], itertools.count(1)
        self.table, self.behind, self.blobs = Table(namespace(), in_notebook=True), set(), {}
        self.observer = Observer(self.table, self.ledger, self.forget, self.notices.append)
        self.watch = PlainWatch(self)
        self.resize(size)

    def resize(self, size):
        """Also a restart, if the size is the same."""
        self.ledger.resize(size)
        self.tables = {rank: Table(namespace(), in_notebook=False) for rank in range(size)}

    def changes(self, table, epoch):
        scan = Scan(table, epoch, per_rank=self.ledger.per_rank if table.in_notebook else set())
        names = {*table.namespace.variables, *(key for key in table.entries if isinstance(key, str))}
        scan.visit(sorted(name for name in names - {"rank", "SimpleNamespace"} if not name.startswith("__")))
        scan.visit([key for key in table.entries if isinstance(key, int)])
        scan.commit(changed := scan.changes())
        self.blobs |= take_inline(scan.sources_of(changed).values())[0]
        return changed

    def patch(self, table, records):
        patch = Patch(table, records, Reader(self.blobs, {}, {}), self.ledger.notebook.__getitem__)
        patch.prepare()
        patch.finish(next(self.epochs))

    def forget(self, names):
        for name in names:
            self.ledger.forget(name)
        self.table.drop(names)

    def plain(self, code):
        tree, variables, entries = ast.parse(code), self.table.namespace, self.table.entries
        used = analysis.of_cell(tree)
        tree = self.watch.begin(tree, plain_code.reach(self, used.reads, False), used.reads | used.attributes)
        try:
            exec(compile(tree, "<cell>", "exec"), variables.variables)
        finally:
            self.watch.end()
            self.forget([n for n in self.ledger.names if n not in entries or variables.get(n) is not entries[n].obj])

    def ddp(self, code, on=None, bound=()):
        """Raises if the cell reads what was made for another number of ranks."""
        changed = self.changes(self.table, next(self.epochs))
        writes.by_notebook(self.ledger, changed, self.table.entries, self.notices.append)
        reads = analysis.of_cell(ast.parse(code)).reads & self.ledger.names
        refused = deliveries.refused(self.ledger, set(self.ledger.names), reads)
        self.notices += (f"a plain cell may have written to `{name}`" for name in self.observer.doubts.take(reads))
        ranks, reports, failed = on or list(self.tables), {}, False
        for parcel in deliveries.parcels(self.ledger, self.ledger.names - refused.keys(), ranks):
            for rank in parcel.ranks:
                self.patch(self.tables[rank], parcel.records)
                self.ledger.delivered(parcel.records, rank)
        epoch = next(self.epochs)
        for rank in ranks:
            try:
                exec(code, self.tables[rank].namespace.variables.__ior__({"rank": rank}))
            except ZeroDivisionError:
                failed = True
            reports[rank] = self.changes(self.tables[rank], epoch)
        left_out = self.tables.keys() - ranks
        renewed = writes.by_ranks(self.ledger, reports, ranks[0], left_out, set(bound), failed)
        self.observer.doubts.drop(key for report in reports.values() for key in report)
        self.patch(self.table, {key: self.ledger.record(key, NOTEBOOK) for key in renewed})
        for name in self.ledger.names - self.table.entries.keys():
            self.table.put(name, Entry(self.table.namespace.get(name), None))

    def values(self, expression):
        self.ddp(f"if False: {expression}")
        return [eval(expression, dict(table.namespace.variables)) for table in self.tables.values()]
