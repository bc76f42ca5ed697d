"""Notebooks that must end the same with or without `%%ddp`. Cells are separated by `---`; the last is the result."""

STORIES = {
    "views, through torch and NumPy": """
        base = torch.arange(12.0); grid = base.view(3, 4); column = grid[:, 1]; array = base.numpy()
        raw = np.arange(6.0); borrowed = torch.from_numpy(raw); odd = raw[1::2]; flipped = raw[::-1]
        ---
        %%ddp
        column += 100; seen = array[1]; borrowed[1] = -1; also = odd[0]
        row = grid[2]; part = raw.reshape(2, 3).T
        ---
        row.zero_(); part[0, 1] = 50
        ---
        %%ddp
        total = float(base.sum() + flipped.sum() + borrowed.sum())
        ---
        [seen, also, total, odd.base is raw, *base.tolist(), *raw.tolist()]
    """,
    "a tensor is sent before the array that it borrows from": """
        raw = np.zeros(4); borrowed = torch.from_numpy(raw)
        ---
        %%ddp
        borrowed += 1
        ---
        %%ddp
        raw += 1; seen = borrowed.sum().item()
        ---
        [seen, *raw.tolist(), *borrowed.tolist()]
    """,
    "large buffers, patched both ways": """
        big = torch.zeros(300_000); tail = big[-2:]; wide = np.zeros((600, 600)).T.copy(order="F")
        ---
        %%ddp
        big[-1] = 1; wide[1, 2] = 3; made = torch.ones(300_000); head = made[:2]
        ---
        big.numpy()[0] = 2; wide[2, 1] = 4; head += 1
        ---
        %%ddp
        sums = [big.sum().item(), wide.sum(), made.sum().item(), tail.sum().item()]
        ---
        [*sums, *tail.tolist(), wide[1, 2], wide.flags.f_contiguous]
    """,
    "tied weights, a scheduler and gradients": """
        a, b = nn.Linear(3, 3), nn.Linear(3, 3); b.weight = a.weight; model = nn.Sequential(a, b)
        opt = torch.optim.AdamW(model.parameters(), 0.1); sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
        def step():
            opt.zero_grad(); model(torch.ones(3)).square().sum().backward(); opt.step(); sched.step()
        ---
        %%ddp
        step()
        ---
        step()
        ---
        %%ddp
        step()
        ---
        [b.weight is a.weight, sched.optimizer is opt, opt.param_groups[0]["lr"], opt.state[a.weight]["step"].item(),
         *a.weight.flatten().tolist(), *b.bias.grad.tolist()]
    """,
    "hooks made on either side": """
        model, calls = nn.Linear(1, 1), []
        first = model.register_forward_hook(lambda *_: calls.append(1))
        w = torch.ones(1, requires_grad=True); w.register_hook(lambda g: g * 3)
        ---
        %%ddp
        second = model.register_forward_hook(lambda *_: calls.append(2))
        model(torch.ones(1)); w.sum().backward()
        ---
        third = model.register_forward_hook(lambda *_: calls.append(3)); first.remove(); model(torch.ones(1))
        ---
        %%ddp
        model(torch.ones(1)); second.remove(); third.remove()
        ---
        model(torch.ones(1))
        ---
        [*calls, w.grad.item()]
    """,
    "model surgery, dtypes and parametrizations": """
        model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)); weight = model[0].weight
        rnn = nn.LSTM(2, 2); lazy = nn.LazyLinear(2); x = torch.randn(4, 2); first = model[0]
        ---
        %%ddp
        model(x); model[2] = nn.Linear(2, 3); model.double(); lazy(x); rnn.weight_hh_l0.data.zero_()
        nn.utils.parametrizations.spectral_norm(model[0]); model.eval()
        ---
        model[1].requires_grad_(False); out = model(x.double())
        ---
        %%ddp
        again = model(x.double()); frozen = model[1].weight.requires_grad
        ---
        [weight.dtype == torch.float64, first is model[0], model.training, frozen, *(out - again).flatten().tolist(),
         *model[1].running_mean.tolist(), *lazy(x)[0].tolist(), *rnn(x)[0][-1].tolist()]
    """,
    "closures, defaults and decorated functions": """
        import functools
        def counter():
            count = 0
            def bump():
                nonlocal count
                count += 1
                return count
            return bump, lambda: count
        bump, peek = counter()
        def remember(value, into=[]):
            into.append(value); return len(into)
        @functools.lru_cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        @torch.no_grad()
        def quiet(): return torch.is_grad_enabled()
        @functools.singledispatch
        def kind(v): return 0
        kind.register(int, lambda v: 1)
        def set_total():
            global total
            total = 7
        add = functools.partial(remember, 5)
        ---
        %%ddp
        bump(); bump(); add(); out = [fib(20), quiet(), kind(3), kind("a")]; set_total()
        ---
        [peek(), bump(), remember(1), total, *out]
    """,
    "enums, dataclasses, slots, generics and abstract classes": """
        import abc, collections, dataclasses, enum, functools, typing
        class Mode(enum.Enum):
            A = 1; B = 2
            def other(self): return Mode.B if self is Mode.A else Mode.A
        class Level(enum.IntEnum):
            LOW = 1; HIGH = 5
        class Word(str, enum.Enum):
            YES = "yes"
        class Bits(enum.Flag):
            R = 1; W = 2
        @dataclasses.dataclass(frozen=True, slots=True)
        class Point:
            x: int; y: int = 2
        @dataclasses.dataclass
        class Config:
            mode: Mode = Mode.A
            tags: list[str] = dataclasses.field(default_factory=list)
            limit: typing.Optional[int] = None
            @functools.cached_property
            def size(self): return len(self.tags)
        T = typing.TypeVar("T")
        class Box(typing.Generic[T], abc.ABC):
            made = []
            def __init_subclass__(cls): Box.made.append(cls.__name__)
            @abc.abstractmethod
            def get(self) -> T: ...
            @classmethod
            def make(cls): return cls()
            @property
            def twice(self): return self.get() * 2
        class IntBox(Box[int]):
            def get(self): return 21
        Pair = collections.namedtuple("Pair", "a b")
        class Named(typing.NamedTuple):
            v: int = 3
        config = Config()
        ---
        %%ddp
        config.mode = config.mode.other(); config.tags.append("x"); copy = dataclasses.replace(config, limit=1)
        p, pair, level, box, bits = Point(1), Pair(1, [2]), Level(5), IntBox.make(), Bits.R | Bits.W
        facts = [Word("yes") == "yes", box.twice, len(Box.made), config.size, Named().v, {Mode.A: 4}[Mode["A"]]]
        class Late(Config):
            def __init__(self): super().__init__(limit=9)
        late = Late(); facts.append(len(dataclasses.asdict(late)))
        ---
        [config.mode is Mode.B, copy.tags is config.tags, p == Point(1, 2), type(pair) is Pair, level is Level.HIGH,
         isinstance(box, Box), isinstance(late, Config), Late().limit, Bits.W in bits, len(Box.made), *facts]
    """,
    "a redefined class leaves old instances alone": """
        class A:
            n = 0
            def f(self): return 1
        old = A()
        def g(): return 1
        ---
        %%ddp
        first = old.f() + g(); A.n += 1
        ---
        class A:
            def f(self): return 10
        def g(): return 10
        type(old).f = lambda self: 2
        ---
        %%ddp
        second = [old.f(), A().f(), g(), isinstance(old, A), old.n]
        ---
        [first, *second]
    """,
    "__getstate__, __reduce__ and the standard containers": """
        import array, collections, itertools, random, threading
        class Guarded:
            def __init__(self): self.lock, self.items = threading.Lock(), [1]
            def __getstate__(self): return {"items": self.items}
            def __setstate__(self, state): self.lock, self.items = threading.Lock(), list(state["items"])
        class Reduced:
            def __init__(self, n): self.n = n
            def __reduce__(self): return Reduced, (self.n,)
        class Dots(dict):
            def __init__(self): self.__dict__ = self
        g, r, counts, queue = Guarded(), Reduced(1), collections.Counter("aab"), collections.deque([1], 2)
        groups, ordered, raw, nums = collections.defaultdict(list), collections.OrderedDict(a=1, b=2), bytearray(2), array.array("i")
        ticks, it, members, dots = itertools.count(), iter([1, 2, 3]), {"a"}, Dots()
        rngs = [random.Random(1), np.random.default_rng(1), np.random.RandomState(1), torch.Generator().manual_seed(1)]
        kept = [g, r, counts, queue, groups, ordered, raw, nums, members, *rngs]
        draw = lambda: [rngs[0].random(), rngs[1].random(), rngs[2].rand(), torch.rand(1, generator=rngs[3]).item()]
        def change():
            g.items.append(2); r.n += 1; counts["c"] += 1; queue.append(5); groups[1].append(2); raw[0] += 1
            ordered.move_to_end(next(iter(ordered))); nums.append(4); members.add(len(members)); next(it)
            dots.n = next(ticks)
            return draw()
        ---
        %%ddp
        one = change()
        ---
        two = change()
        ---
        %%ddp
        three = change()
        ---
        [all(a is b for a, b in zip(kept, [g, r, counts, queue, groups, ordered, raw, nums, members, *rngs])),
         *g.items, r.n, counts["c"], *queue, *groups[1], *ordered.values(), *raw, *nums, len(members), next(ticks),
         next(it, -1), dots["n"], *one, *two, *three, *draw()]
    """,
    "an object is changed and then dropped while the notebook has an alias": """
        items, t = [[1]], torch.zeros(2); inner, alias = items[0], t
        ---
        %%ddp
        items.pop().append(2); t += 1
        del t
        ---
        [*inner, *alias.tolist(), len(items)]
    """,
    "cycles and depth": """
        ring = []; ring.append(ring)
        class Node:
            def __init__(self, after): self.after = after
        chain = None
        for _ in range(5000): chain = Node(chain)
        ---
        %%ddp
        same = ring[0] is ring; end = chain
        while end.after: end = end.after
        end.mark = 1; ring.append(2)
        ---
        last = chain
        while last.after: last = last.after
        ---
        [same, last is end, last.mark, ring[0] is ring, ring[1]]
    """,
    "huge containers keep the identity of members that are held elsewhere": """
        import dataclasses
        @dataclasses.dataclass
        class Row:
            n: int
            tags: list
        records = [{"n": n, "tags": [n]} for n in range(5000)]; first, tags = records[0], records[9]["tags"]
        rows = [Row(n, []) for n in range(3000)]; third = rows[2]
        index, members, growing = {str(n): (n, torch.ones(1)) if n < 3 else (n, n) for n in range(3000)}, set(range(3000)), []
        ---
        %%ddp
        records[0]["n"] = -1; records[9]["tags"].append(1); records.reverse(); last = records[0]
        rows[2].tags.append(5); index["1"][1].add_(1); members.discard(4); growing.extend(range(3000))
        ---
        last["n"] = -2; rows[7].n = 70; del growing[5:]
        ---
        %%ddp
        seen = [records[0]["n"], rows[7].n, len(growing), isinstance(rows[100], Row)]
        ---
        [first["n"], *tags, records[-1] is first, *third.tags, index["1"][1].item(), len(members), *seen]
    """,
    "DataFrames": """
        import pandas as pd
        frame = pd.DataFrame({"a": np.arange(100_000.0), "b": ["x", "y"] * 50_000, "t": pd.Timestamp("2020-01-01")})
        alias, before, limit = frame, frame["a"].copy(), 10
        ---
        %%ddp
        frame.loc[0, "a"] = -5; frame["c"] = frame.a * 2; few = frame.query("a < @limit"); means = frame.groupby("b").a.mean()
        ---
        frame.drop(columns="t", inplace=True)
        ---
        %%ddp
        width = frame.shape[1]
        ---
        [alias.a[0], alias.c[1], before[0], len(few), means["y"], width]
    """,
    "unusual tensors and arrays": """
        sparse = torch.eye(3).to_sparse(); half = torch.ones(3, dtype=torch.bfloat16); empty = torch.empty(0, 3)
        z = torch.tensor([1 + 2j]).conj(); spread = torch.ones(1).expand(4); grown = torch.zeros(2); held = grown
        things = np.array([[1], "a", None], dtype=object); days = np.array(["2020-01-01"], "M8[D]"); scalar = np.array(2.0)
        fields = np.zeros(2, [("a", "i4"), ("b", "f8")]); masked = np.ma.array([1, 2], mask=[0, 1])
        ---
        %%ddp
        sparse.mul_(2); half += 1; grown.resize_(5).fill_(2); things[0].append(2); things[1] = 7; days += 1; scalar += 1
        fields["b"] = 3; masked[0] = 9; imag = z.imag.item(); stride = spread.stride()[0]; shape = empty.shape
        with torch.inference_mode(): inferred = torch.ones(2)
        ---
        [sparse.to_dense().sum().item(), half.sum().item(), held.sum().item(), *things[0], things[1], int(days.astype(int)[0]),
         float(scalar), fields["b"].sum(), int(masked.sum()), imag, stride, shape[1], inferred.sum().item()]
    """,
    "computed names and star imports": """
        alpha, beta, omega = 1, 2, 3
        def lookup(name): return globals()[name]
        ---
        %%ddp
        from math import *
        a = eval("alpha + 1"); globals()["made"] = globals()["beta"]
        ---
        %%ddp
        c = lookup("ome" + "ga"); exec("d = c + 1")
        ---
        [a, made, c, d, floor(pi)]
    """,
    "submodules, settings and the environment": """
        import xml.dom.minidom
        torch.set_default_dtype(torch.float64); os.environ["STORY"] = "1"
        ---
        %%ddp
        wide = torch.ones(1).dtype == torch.float64; n = int(os.environ["STORY"]); os.environ["STORY"] = "2"
        tag = len(xml.dom.minidom.parseString("<abc/>").firstChild.tagName); torch.set_default_dtype(torch.float32)
        import email.mime.text
        ---
        [wide, n, int(os.environ["STORY"]), tag, torch.ones(1).element_size(), hasattr(email.mime.text, "MIMEText")]
    """,
    "a scaler, a parser and a loader with persistent workers": """
        import argparse
        model, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu"); opt = torch.optim.SGD(model.parameters(), 0.1)
        parser = argparse.ArgumentParser(); parser.add_argument("--lr", default=3)
        loader = DataLoader([1, 2], num_workers=1, persistent_workers=True); next(iter(loader))
        def step():
            opt.zero_grad(); scaler.scale(model(torch.ones(1)).sum()).backward(); scaler.step(opt); scaler.update()
        ---
        %%ddp
        step(); args = parser.parse_args([]); total = int(sum(loader))
        ---
        step()
        ---
        %%ddp
        step()
        ---
        [scaler.state_dict()["_growth_tracker"], model.weight.item(), *vars(args).values(), total, int(sum(loader))]
    """,
    "library settings and a patched library": """
        import logging, matplotlib, pandas as pd
        np.set_printoptions(precision=2); pd.set_option("display.max_rows", 4); matplotlib.rcParams["lines.linewidth"] = 7
        stock = nn.Softsign.forward
        nn.Softsign.forward = lambda self, x: stock(self, x) + 10
        logger = logging.getLogger("story.train"); logger.setLevel(15)
        ---
        %%ddp
        seen = [len(str(np.array([1 / 3]))), pd.get_option("display.max_rows"), matplotlib.rcParams["lines.linewidth"]]
        seen += [nn.Softsign()(torch.ones(1)).item(), logger.level]
        ---
        nn.Softsign.forward = stock; np.set_printoptions(precision=8); pd.reset_option("display.max_rows")
        ---
        %%ddp
        seen.append(nn.Softsign()(torch.ones(1)).item())
        ---
        seen
    """,
    "a cell that fails half-way": """
        done = []
        ---
        %%ddp
        done.append(1); bound = 2
        raise ValueError
        ---
        [*done, bound]
    """,
}
