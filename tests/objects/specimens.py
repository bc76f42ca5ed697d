"""Instances that no library keeps among its globals, for the sweep. Expressions, by package."""

import importlib

_MADE = {
    "stdlib": """
        argparse.ArgumentParser("a").parse_args([]); array.array("i", [1]); bytearray(b"a"); memoryview(b"a")
        collections.ChainMap({1: 2}); collections.Counter("aab"); collections.deque([1], 3); collections.UserList([1])
        collections.OrderedDict(a=1).items(); collections.OrderedDict(a=1).keys(); {1: 2}.values()
        collections.defaultdict(lambda: 1, a=2); configparser.ConfigParser(); ctypes.c_int(1); decimal.Context()
        datetime.datetime.now(datetime.timezone.utc); email.message_from_string("a: b"); ipaddress.ip_network("::/64")
        functools.partial(max, 1, key=lambda x: x); functools.partialmethod(max, 1); operator.methodcaller("a", b=1)
        operator.attrgetter("a.b"); inspect.signature(json.dumps); io.BytesIO(b"a"); io.StringIO("a")
        iter([1, 2]); iter("ab"); iter({1: 2}); reversed([1]); enumerate("a"); zip("a", "b"); map(str, [1])
        logging.LoggerAdapter(logging.getLogger("a"), {}); logging.makeLogRecord({}); logging.Formatter()
        OSError(2, "no", "file"); KeyError("a"); json.JSONDecodeError("a", "b", 0); os.stat("."); time.gmtime(0)
        random.Random(1); string.Template("$a"); urllib.parse.urlparse("a/b"); ast.parse("a + 1"); slice([1], None)
        types.SimpleNamespace(a=[1]); types.MappingProxyType({1: [2]}); [1].append; "a".join; dict.fromkeys
        weakref.WeakSet([int]); compile("1", "a", "eval"); types.CellType(1); re.I | re.M; http.HTTPStatus.OK
        type("Text", (str,), {})("a"); type("Number", (int,), {})(1); type("Frozen", (frozenset,), {})("ab")
        type("Items", (set,), {"__slots__": ()})("ab"); type("Map", (dict,), {})(a=1); type("Row", (tuple,), {})("ab")
        type("Error", (Exception,), {})("a"); type("Slots", (), {"__slots__": ("a", "__weakref__")})()
        type("Meta", (type,), {})("Made", (), {})(); enum.Enum("Kind", "A B").A; dataclasses.make_dataclass("A", "b")(1)
        typing.Callable[[int], str]; collections.abc.Callable[[int], str]; typing.Tuple[()]; typing.Literal[[1]]
        typing.Annotated[int, {"a": []}]; dataclasses.InitVar[int]; typing.ForwardRef("A", module="os")
        open(os.__file__)
    """,
    "IPython": "IPython.core.interactiveshell.ExecutionResult(None)",
    "numpy": """
        numpy.random.default_rng(0); numpy.random.RandomState(0); numpy.ma.array([1, 2], mask=[0, 1])
        numpy.zeros(2, [("a", "i4"), ("b", "O")]); numpy.zeros(2, [("a", "i4")])[0]; numpy.rec.array([(1, 2.0)])
        numpy.array([[1], None], object); numpy.array(["a"]); numpy.array(["2020"], "M8[D]"); numpy.matrix([1])
        numpy.poly1d([1, 2]); numpy.vectorize(lambda x: x); numpy.finfo("f4"); numpy.add.reduce; numpy.dtype(">i2")
    """,
    "pandas": """
        pandas.DataFrame({"a": [1], "b": ["c"]}); pandas.Series([1, None], dtype="Int64"); pandas.Categorical(["a"])
        pandas.date_range("2020", periods=2, tz="UTC"); pandas.MultiIndex.from_product(["ab".split(), [1]])
        pandas.Interval(0, 1); pandas.Period("2020"); pandas.DateOffset(days=1); pandas.CategoricalDtype(["a"])
        pandas.DataFrame({"a": [1]}).groupby("a"); pandas.Series([1.0]).rolling(1); pandas.interval_range(0, 2)
    """,
    "torch": """
        torch.nn.TransformerEncoderLayer(2, 1, 2); torch.nn.LSTM(1, 1); torch.nn.LazyLinear(1); torch.Size([1])
        torch.nn.ParameterDict({"a": torch.ones(1)}); torch.nn.Linear(1, 1).state_dict(); torch.ones(2).max(0)
        torch.optim.lr_scheduler.LambdaLR(torch.optim.Adam([torch.ones(1)]), lambda n: n); torch.ones(1).add
        torch.distributions.Normal(0, 1); torch.distributions.ExpTransform().inv; torch.eye(2).to_sparse()
        torch.utils.data.DataLoader([1], shuffle=True); torch.autocast("cpu"); torch.no_grad()(lambda: 1)
        torch.fx.symbolic_trace(torch.nn.ReLU()); torch.nn.utils.rnn.pack_sequence([torch.ones(1)])
        torch.ones(1, device="meta"); torch.ones(1, dtype=torch.cfloat).conj(); torch.Generator()
    """,
    "sklearn": """
        sklearn.ensemble.RandomForestClassifier(2).fit([[0], [1]], [0, 1]); sklearn.metrics.get_scorer("f1")
        sklearn.pipeline.make_pipeline(sklearn.preprocessing.FunctionTransformer(lambda x: x)); sklearn.utils.Bunch(a=1)
        sklearn.neighbors.KNeighborsClassifier(1, algorithm="kd_tree").fit([[0], [1]], [0, 1])
    """,
    "transformers": """
        transformers.LlamaConfig(); transformers.GenerationConfig(); transformers.BatchEncoding({"a": [1]})
        transformers.modeling_outputs.CausalLMOutput(logits=1); transformers.TrainerState()
    """,
    "datasets": 'datasets.Dataset.from_dict({"a": [1]}); datasets.Features(a=datasets.ClassLabel(names=["b"]))',
    "peft": 'peft.LoraConfig(target_modules=["a"], task_type="CAUSAL_LM")',
    "accelerate": "accelerate.utils.ProjectConfiguration(); accelerate.DistributedDataParallelKwargs()",
    "lightning": 'lightning.pytorch.callbacks.EarlyStopping("a"); lightning.LightningModule()',
    "omegaconf": 'omegaconf.OmegaConf.create({"a": [1, {"b": "???"}], "c": "${a}"})',
    "trl": 'trl.SFTConfig("out", bf16=False, report_to="none")',
}


class _Imports(dict):
    def __missing__(self, name):
        try:
            return importlib.import_module(name)
        except ImportError:
            raise KeyError(name) from None  # a built-in name


def made_with(packages):
    for package in sorted({name.partition(".")[0] for name in packages}):
        for line in _MADE.get(package, "").strip().splitlines():
            for source in line.strip().split("; "):
                yield source, eval(source, {"__name__": "__main__"}, _Imports())
