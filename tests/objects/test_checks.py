"""An object that is patched ends as the sender has it, and stays the same object or says that it has not."""

import builtins
import textwrap
import threading
import time

import pytest
from objects.sweep import Side

from nbddp import _host
from nbddp._objects.buffers import blobs
from nbddp._objects.patch import Patch

PRELUDE = """
import collections, copy, dataclasses, functools, io, itertools, random, types, numpy as np, scipy.sparse, torch
"""
#: How `x` is made, a change that can be made again and again, and what is looked at.
IN_PLACE = {
    "CSR values": ("x = torch.eye(2).to_sparse_csr()", "x.values().mul_(3)", "x.to_dense().tolist()"),
    "CSR structure": (
        "x = torch.eye(2).to_sparse_csr()",
        "x.add_(torch.ones(2, 2).to_sparse_csr())",
        "x.to_dense().tolist()",
    ),
    "CSC through a view": ("x = torch.eye(2).to_sparse_csc(); v = x.values()", "v += 1", "x.to_dense().tolist()"),
    "BSR": ("x = torch.eye(4).to_sparse_bsr((2, 2))", "x.mul_(2)", "x.to_dense().tolist()"),
    "COO": ("x = torch.eye(2).to_sparse()", "x.add_(torch.ones(2, 2).to_sparse())", "x.to_dense().tolist()"),
    "a sparse parameter": (
        "x = torch.nn.Parameter(torch.eye(2).to_sparse())",
        "torch.sparse.sum(x).backward()",
        "x.grad.to_dense().tolist(), x.requires_grad, type(x).__name__",
    ),
    "quantized": (
        "x = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)",
        "x.copy_(x.dequantize() + 1)",
        "x.dequantize().tolist()",
    ),
    "dok_matrix": ("x = scipy.sparse.dok_matrix((4, 4))", "x[x.nnz, 0] = 2", "x.toarray().tolist()"),
    "a resized dok_array": (
        "x = scipy.sparse.dok_array((1, 1))",
        "x.resize(x.nnz + 2, 1); x[x.nnz, 0] = 2",
        "x.toarray().tolist()",
    ),
    "lil_matrix": ("x = scipy.sparse.lil_matrix((4, 4))", "x[x.nnz, 0] = 2", "x.toarray().tolist()"),
    "deleted slots": (
        "class S: __slots__ = ('a', 'b', '__c')\nx = S(); x.a = x.b = x._S__c = 1; names = ['a', 'b', '_S__c']",
        "delattr(x, names.pop())",
        "[hasattr(x, name) for name in ('a', 'b', '_S__c')]",
    ),
    "slots behind a __setstate__": (
        """
        class S:
            __slots__ = ('a', 'b', 'c')
            def __getstate__(self): return [(n, getattr(self, n)) for n in self.__slots__ if hasattr(self, n)] + [0]
            def __setstate__(self, state): [setattr(self, *pair) for pair in state[:-1]]
        x = S(); x.a = x.b = x.c = 1; names = list('abc')
        """,
        "delattr(x, names.pop())",
        "[hasattr(x, name) for name in 'abc']",
    ),
    "an array that is a view": (
        "class A(np.ndarray): pass\nx = np.zeros(2).view(A); x.n = 0; v = np.asarray(x)[1:]",
        "x.n += 1; v += 1",
        "x.n, x.tolist()",
    ),
    "an array that owns its memory": (
        "class A(np.ndarray): pass\nx = np.zeros(2).view(A).copy(); x.n = []; v = x[1:]",
        "x.n.append(1); v += 1",
        "x.n, x.tolist()",
    ),
    "an array with its own __reduce__": (
        """
        class A(np.ndarray):
            def __reduce__(self): make, args, state = super().__reduce__(); return make, args, (*state, self.n)
            def __setstate__(self, state): self.n = state[-1]; super().__setstate__(state[:-1])
        x = np.zeros(2).view(A); x.n = 0
        """,
        "x.n += 1; x += 1",
        "x.n, x.tolist()",
    ),
    "a masked array": ("x = np.ma.array([1, 2, 3, 4])", "x[x.count() - 1] = np.ma.masked; x += 1", "x.tolist()"),
    "a matrix and records": (
        "x = np.matrix([[1, 2]]); r = np.rec.array([(1, 2.0)], names='a,b')",
        "x += 1; r.a += 1",
        "x.tolist(), r.a.tolist()",
    ),
    "Counter": ("class C(collections.Counter): pass\nx = C('a'); x.n = 0", "x.n += 1; x['b'] += 1", "x.n, dict(x)"),
    "defaultdict": (
        "class D(collections.defaultdict):\n def __init__(s, n): super().__init__(list); s.n = n\nx = D(0)",
        "x.n += 1; x[x.n].append(1)",
        "x.n, dict(x)",
    ),
    "Random": ("class R(random.Random): pass\nx = R(1); x.n = 0", "x.n += x.random()", "x.n"),
    **{
        f"{base}.__setitem__": (
            f"class D({base}):\n def __setitem__(s, k, v): super().__setitem__(k, 2 * v)\nx = D(); x['a'] = 1",
            "x[len(x)] = 1",
            "dict(x)",
        )
        for base in ("dict", "collections.OrderedDict", "collections.Counter", "collections.UserDict")
    },
    "dict.items": (
        "class D(dict):\n def items(s): return [(k, v + 1) for k, v in super().items()]\nx = D(a=1)",
        "x[len(x)] = 1",
        "dict(x)",
    ),
    "a dict that cannot be cleared": (
        "class D(dict):\n def clear(s): raise TypeError\nx = D(a=1)",
        "x[len(x)] = 1",
        "dict(x)",
    ),
    **{
        f"{base}.extend": (
            f"class L({base}):\n def extend(s, v): super().extend(2 * n for n in v)\nx = L()",
            "x.extend([1])",
            "list(x)",
        )
        for base in ("list", "collections.deque")
    },
    "set.__init__": (
        "class S(set):\n def __init__(s, v): super().__init__(2 * n for n in v)\nx = S([1])",
        "x.add(max(x) + 1)",
        "sorted(x)",
    ),
    "an exception that words its message": (
        "class E(Exception):\n def __init__(s, a, b): super().__init__(f'bad {a}'); s.b = b\nx = E(1, 2)",
        "x.b += 1",
        "str(x), x.b",
    ),
    "a __setstate__ that adds to what is there": (
        """
        class Log:
            def __getstate__(self): return tuple(self.lines)
            def __setstate__(self, lines): vars(self).setdefault('lines', []).extend(lines)
        x = Log(); x.lines = [0]
        """,
        "x.lines.append(1)",
        "x.lines",
    ),
    "a __setstate__ that refuses a used object": (
        """
        class Once:
            def __setstate__(self, state):
                if vars(self): raise ValueError
                vars(self).update(state); self.me = self.__setstate__
            def __getstate__(self): return {'n': self.n}
        x = Once(); x.n = 0; x.me = x.__setstate__
        """,
        "x.n += 1",
        "x.n, x.me.__self__ is x",
    ),
    "a __del__ that closes what a copy shares": (
        """
        class Owner:
            def __getstate__(self): return {'log': self.log, 'items': self.items}
            def __setstate__(self, state): self.log, self.items = state['log'], list(state['items'])
            def __del__(self): self.log.append('closed')
        x = Owner(); x.log, x.items = [], []
        """,
        "x.items.append(1)",
        "x.items, x.log",
    ),
    "BytesIO": ("x = io.BytesIO(b'abcd')", "x.truncate(len(x.getvalue()) - 1)", "x.getvalue()"),
}


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(_host.current, "notice", (notices := []).append)
    return notices


def started(source):
    side = Side({"__name__": "__main__"}, True)
    exec(PRELUDE + textwrap.dedent(source), side.variables)
    return side


def names_of(side):
    return [name for name in side.variables if not name.startswith("__")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", IN_PLACE)
def test_it_is_changed_in_place_in_both_directions(case, said):
    make, change, look = IN_PLACE[case]
    alone, sender, receiver = (
        started(make),
        started(make),
        Side({"__name__": "__main__", "__builtins__": vars(builtins)}, False),
    )
    names = names_of(sender)
    sender.send(receiver, names)
    objects = sender.variables["x"], receiver.variables["x"]
    for _ in range(3):
        exec(change, alone.variables)
        exec(change, sender.variables)
        sender.send(receiver, names)
        assert eval(look, receiver.variables) == eval(look, alone.variables)
        assert (sender.changed(names), receiver.changed(names)) == ([], [])
        assert any(receiver.variables["x"] is obj for obj in objects)
        sender, receiver = receiver, sender
    assert said == []


ADDING = """
class Number(io.StringIO):
    def __setstate__(self, state):
        if "made" not in vars(self): self.__init__(); self.made = True
        self.write(state[0])
    def __getstate__(self): return (self.getvalue(),)
x = Number(); x.write("a")
"""
HOLDERS = """
@dataclasses.dataclass(slots=True)
class Slots: x: object
held = [((x,),), collections.namedtuple("P", "x")(x), Slots(x), collections.deque([x]), {x}, {(x,): 1}, x.getvalue]
"""


def test_what_comes_out_wrong_is_replaced_everywhere_and_named(said):
    sender, receiver = started(ADDING), started("")
    sender.send(receiver, ["x"])
    exec(HOLDERS, receiver.variables)
    sender.variables["x"].write("b")
    sender.send(receiver, ["x"])
    x, (nested, named, slots, queue, members, keyed, method) = map(receiver.variables.get, ("x", "held"))
    assert x.getvalue() == method() == "ab"
    assert nested[0][0] is named.x is slots.x is queue[0] is x and x in members and (x,) in keyed
    assert len(said) == 1 and said[0].startswith("`x`") and "no longer follow" in said[0]
    assert receiver.changed(["x"]) == []


@pytest.mark.parametrize(("alias", "notices"), [("[x]", 0), ("map(len, [x]), zip(x)", 1)])
def test_an_object_that_is_made_anew_is_named_only_if_an_alias_is_left_behind(said, alias, notices):
    sender, receiver = started("x = enumerate('abc')"), started("")
    sender.send(receiver, ["x"])
    exec(f"held = {alias}", receiver.variables)
    next(sender.variables["x"])
    sender.send(receiver, ["x"])
    assert next(receiver.variables["x"]) == (1, "b")
    assert len(said) == notices


def test_a_model_and_its_optimizer_are_not_checked(monkeypatch):
    sender, receiver = started("net = torch.nn.Transformer(2, 1, 1, 1, 2, batch_first=True)"), started("")
    exec("opt = torch.optim.Adam(net.parameters())", sender.variables)
    sender.send(receiver, ["net", "opt"])
    monkeypatch.setattr("nbddp._objects.patch.checks.form", None)
    exec("net.eval(); opt.note = 1", sender.variables)
    sender.send(receiver, ["net", "opt"])
    assert (receiver.variables["net"].training, receiver.variables["opt"].note) == (False, 1)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        ("x = list(range(3000))", "x.append(0)"),
        ("x = [[n] for n in range(3000)]", "x[5].append(torch.ones(1))"),
        ("x = dict.fromkeys(range(3000))", "x[-1] = 0"),
        ("x = np.zeros(100_000)", "x += 1"),
        ("x = torch.zeros(3)", "x += 1"),
    ],
)
def test_what_a_thread_writes_after_the_scan_is_not_in_what_is_sent(make, change):
    """Or the receiver would take it for a change of its own, and send it back over what the thread has written since."""
    sender, receiver, done = started(make), started(""), threading.Event()
    thread = threading.Thread(target=lambda: done.wait())
    thread.start()
    try:
        while not (scan := sender.scan(["x"])).unsteady:
            time.sleep(0)
    finally:
        done.set()
    exec(change, sender.variables)
    records = scan.changes()
    contents = {digest: source.read() for digest, source in scan.sources_of(records).items()}
    patch = Patch(receiver.table, records, blobs.Reader(contents, {}, {}))
    patch.prepare()
    patch.finish(1)
    assert receiver.changed(["x"]) == []


def test_a_threads_appends_between_cells_are_kept(nb):
    nb.run("""
        %%ddp
        import threading
        out, done = list(range(3000)), threading.Event()
        def work():
            while not done.wait(1e-5): out.append(len(out))
            counted.append(out[-1])
        counted = []; thread = threading.Thread(target=work); thread.start()
    """)
    nb.run("%%ddp\nfloor = len(out); marks = out[::7]; out[0] = rank")
    assert nb.on_ranks("done.set() or thread.join() or (out[0], out[1:] == list(range(1, counted[0] + 1)))") == [
        (0, True),
        (1, True),
    ]


WORKERS = """
class Data(torch.utils.data.Dataset):
    def __len__(self): return 1
    def __getitem__(self, i): return self.epoch[0].item()
def epochs():
    loader, seen = DataLoader(data, num_workers=1, persistent_workers=True), []
    for epoch in range(3):
        data.epoch.fill_(epoch); seen += [batch for batch in loader]
    return seen
data = Data(); data.epoch = torch.zeros(100_000)
"""


def test_shared_memory_is_shared_with_each_sides_workers_and_a_batch_is_not(nb):
    nb.run(WORKERS)
    nb.run("%%ddp\ndata.epoch.sum();")
    nb.run("data.epoch.share_memory_()")
    assert nb.run("%%ddp\nseen = epochs(); data.epoch += rank; made = torch.ones(1).share_memory_()").notices == ""
    assert nb.value("[b.item() for b in seen], seen[0].is_shared(), made.is_shared()") == ([0, 1, 2], False, True)
    assert nb.on_ranks("data.epoch[0].item()") == [2, 3]
    nb.run("%ddp restart")
    assert nb.on_ranks("data.epoch[0].item(), data.epoch.is_shared()") == [(2, True), (3, True)]


def test_a_mapped_file_is_not_copied_to_shared_memory(tmp_path):
    (tmp_path / "data").write_bytes(bytes(8))
    sender, receiver = started(f"x = torch.from_file({str(tmp_path / 'data')!r}, size=2)"), started("")
    sender.send(receiver, ["x"])
    assert not receiver.variables["x"].is_shared()
