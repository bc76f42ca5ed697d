"""Code as a notebook would define it, each piece with what must hold wherever it arrives."""

import sys

PRELUDE = """
import abc, collections, dataclasses, enum, functools, inspect, types, typing, typing_extensions as te
from typing import *

def raises(error, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except error:
        return True
    return False
"""

#: By name: the definitions, and assertions about them.
CASES = {
    "hints": (
        """
import numpy as np, numpy.typing as npt
def f(a: Any, b: Optional[dict[str, Any]], c: Literal["x", 1], d: Callable[..., Any], e: npt.NDArray[np.float32],
      g: npt.ArrayLike, h: int | None, i: Annotated[int, "unit"], j: te.Self, k: SupportsInt) -> NoReturn: ...
""",
        """
assert list(f.__annotations__.values()) == [
    Any, Optional[dict[str, Any]], Literal["x", 1], Callable[..., Any], npt.NDArray[np.float32],
    npt.ArrayLike, int | None, Annotated[int, "unit"], te.Self, SupportsInt, NoReturn]
""",
    ),
    "type_variables": (
        """
class Base: ...
Co, Contra = TypeVar("Co", covariant=True, bound=Base), TypeVar("Contra", contravariant=True)
Either, Later = TypeVar("Either", int, str), TypeVar("Later", bound="Base")
Default, Inferred = te.TypeVar("Default", default=int), te.TypeVar("Inferred", infer_variance=True)
def f(x: Co, y: AnyStr) -> list[Co]: ...
""",
        """
assert Co.__covariant__ and Co.__bound__ is Base and Contra.__contravariant__ and not Contra.__covariant__
assert Either.__constraints__ == (int, str) and Later.__bound__ == ForwardRef("Base") and Co.__module__ == "__main__"
assert Default.__default__ is int and Default.has_default() and Inferred.__infer_variance__
assert Inferred.__default__ is te.NoDefault and not Inferred.has_default()
assert f.__annotations__ == {"x": Co, "y": AnyStr, "return": list[Co]}
""",
    ),
    "param_spec": (
        """
P, R, Ts = ParamSpec("P"), TypeVar("R"), te.TypeVarTuple("Ts")
Q = te.ParamSpec("Q", default=[int])
def decorate(f: Callable[P, R]) -> Callable[Concatenate[int, P], R]:
    def inner(*args: P.args, **kwargs: P.kwargs) -> R: return f(*args, **kwargs)
    return inner
wrapped = decorate(abs)
def shape(*sizes: te.Unpack[Ts]) -> Tuple[te.Unpack[Ts]]: ...
class Task(Generic[P, R]): ...
""",
        """
assert wrapped(-1) == 1 and wrapped.__annotations__["args"].__origin__ is P and list(Q.__default__) == [int]
assert decorate.__annotations__ == {"f": Callable[P, R], "return": Callable[Concatenate[int, P], R]}
assert shape.__annotations__["sizes"] == te.Unpack[Ts] and Task.__parameters__ == (P, R) and Task[[int], str]
""",
    ),
    "new_type": (
        "Id = NewType('Id', int)\nAdmin = te.NewType('Admin', Id)\ndef f(x: Optional[Id]): ...",
        """
assert Id(3) == 3 and Admin.__supertype__ is Id and repr(Id) == "__main__.Id"
assert f.__annotations__["x"] == Optional[Id]
""",
    ),
    "typed_dict": (
        """
class Row(TypedDict):
    x: int
class More(Row, total=False):
    y: Any
class Extended(te.TypedDict):
    a: te.NotRequired[int]
    b: te.ReadOnly[str]
def f(**options: te.Unpack[Extended]): ...
""",
        """
assert Row(x=1) == {"x": 1} and type(More(x=1)) is dict and is_typeddict(More) and te.is_typeddict(Extended)
assert (More.__required_keys__, More.__optional_keys__, More.__total__) == ({"x"}, {"y"}, False)
assert Extended.__readonly_keys__ == {"b"} and f.__annotations__["options"] == te.Unpack[Extended]
class Child(More):
    z: int
assert Child.__required_keys__ == {"x", "z"}
""",
    ),
    "protocol": (
        """
T = TypeVar("T", covariant=True)
@runtime_checkable
class Sized_(Protocol[T]):
    def __len__(self) -> int: ...
@te.runtime_checkable
class Named(te.Protocol):
    name: str
class Static(Protocol):
    def run(self): ...
class Explicit(Sized_[int]):
    def __init__(self, n): self.n = n
    def __len__(self): return self.n
class Inherits(Static): ...
made = Inherits()
""",
        """
assert isinstance([], Sized_) and not isinstance(1, Sized_) and issubclass(str, Sized_) and len(Explicit(2)) == 2
assert isinstance(types.SimpleNamespace(name=""), Named) and not isinstance(1, Named)
assert raises(TypeError, isinstance, 1, Static) and raises(TypeError, Static) and type(made) is type(Inherits())
""",
    ),
    "named_tuple": (
        """
class Point(NamedTuple):
    x: int
    y: Any = 2
    def total(self): return self.x + self.y
Old = collections.namedtuple("Old", "a b")
points = [Point(1), Old(1, 2)]
""",
        """
assert points == [(1, 2), (1, 2)] and type(points[0]) is Point and points[0]._replace(y=5).total() == 6
assert Point(3).y == 2 and Point.__annotations__ == {"x": int, "y": Any} and points[1]._asdict() == {"a": 1, "b": 2}
""",
    ),
    "generic": (
        """
T = TypeVar("T")
class Box(Generic[T]):
    def __init__(self, item: T): self.item = item
class Ints(Box[int]): ...
class Stack(list[T]): ...
class Any_(te.Any): ...
Box.__annotations__ = {"next": Optional[Box[T]]}
box = Box[str]("a")
""",
        """
assert Box.__parameters__ == (T,) and Ints.__orig_bases__ == (Box[int],) and Ints.__parameters__ == ()
assert box.__orig_class__ == Box[str] and box.item == "a" and Stack([1]) == [1] and Any_()
assert Box.__annotations__["next"] == Optional[Box[T]]
""",
    ),
    "evaluated_forward_reference": (
        "Json = Union[int, List['Json']]\ndef f(x: Json): ...\nget_type_hints(f)",
        "assert f.__annotations__['x'] == Json and get_args(get_type_hints(f)['x'])[0] is int",
    ),
    "enum": (
        """
class Color(enum.Enum):
    RED = 1
    CRIMSON = 1
    BLUE = (2, 3)
    def is_red(self: "Color") -> bool: return self is Color.RED
class Mode(str, enum.Enum):
    FAST = "fast"
class Bits(enum.IntFlag):
    A = 1
    B = 2
class Planet(enum.Enum):
    EARTH = (5.9, 6.3)
    def __init__(self, mass, radius): self.mass = mass
def f(x: Literal[Color.RED] = Color.RED): return x
table, both = {Color.BLUE: Mode.FAST}, Bits.A | Bits.B
""",
        """
assert f() is Color(1) is Color.CRIMSON and f().is_red() and list(Color) == [Color.RED, Color.BLUE]
assert table[Color((2, 3))] is Mode("fast") == "fast" and both is Bits(3) and Planet.EARTH.mass == 5.9
assert f.__annotations__["x"] == Literal[Color.RED]
""",
    ),
    "dataclass": (
        """
@dataclasses.dataclass(frozen=True, slots=True)
class Inner:
    size: Literal[1, 2] = 1
@dataclasses.dataclass
class Config:
    count: ClassVar[int] = 0
    seed: dataclasses.InitVar[Any] = None
    _: dataclasses.KW_ONLY
    options: dict[str, Any] = dataclasses.field(default_factory=dict, metadata={"help": "more"})
    inner: Optional[Inner] = Inner()
config = Config(options={"a": 1})
""",
        """
assert Config().options == {} and dataclasses.asdict(config) == {"options": {"a": 1}, "inner": {"size": 1}}
assert dataclasses.replace(config, inner=Inner(2)).inner == Inner(2) and Config.count == 0
assert dataclasses.fields(Config)[0].type == dict[str, Any] and dataclasses.fields(Config)[0].metadata["help"]
""",
    ),
    "abstract": (
        """
class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self) -> Any: ...
    @abc.abstractproperty
    def name(self): ...
    @abc.abstractclassmethod
    def make(cls): ...
class Square: ...
Shape.register(Square), Shape.register(range)
""",
        """
assert raises(TypeError, Shape) and Shape.__abstractmethods__ == {"area", "name", "make"}
assert isinstance(Square(), Shape) and issubclass(range, Shape) and not issubclass(int, Shape)
""",
    ),
    "dispatch": (
        """
@functools.singledispatch
def show(x: Any): return "any"
@show.register
def _(x: int): return "int"
@overload
def f(x: int) -> int: ...
def f(x): return x
""",
        "assert (show(1), show('a'), f(2)) == ('int', 'any', 2)",
    ),
    "sentinels": (
        """
UNSET, Named = object(), te.Sentinel("Named")
def f(a=UNSET, b=Named, c=dataclasses.MISSING, d=inspect.Parameter.empty, e=..., g=te.NoDefault): ...
of_a_library = [functools._NOT_FOUND]
""",
        """
expected = (UNSET, Named, dataclasses.MISSING, inspect.Parameter.empty, ..., te.NoDefault)
assert all(a is b for a, b in zip(f.__defaults__, expected, strict=True)) and "Named" in repr(Named)
assert of_a_library[0] is functools._NOT_FOUND
""",
    ),
    "backported_alias": (
        "T = TypeVar('T')\nPair = te.TypeAliasType('Pair', Tuple[T, T], type_params=(T,))\ndef f(x: Pair[int]): ...",
        """
assert Pair.__value__ == Tuple[T, T] and Pair.__type_params__ == (T,) and Pair.__module__ == "__main__"
assert f.__annotations__["x"] == Pair[int]
""",
    ),
    "module_made_by_hand": (
        """
helpers = types.ModuleType("helpers")
exec("RATE = 2\\ndef scale(x): return RATE * x\\ndef home(): return globals()['__name__']", vars(helpers))
""",
        "assert helpers.scale(2) == 4 and helpers.RATE == 2 and helpers.__name__ == helpers.home() == 'helpers'",
    ),
    "functions_with_the_same_globals": (
        """
scope = {}
exec("def choose(value):\\n    global chosen; chosen = value\\ndef choice(): return chosen", scope)
choose, choice = scope["choose"], scope["choice"]
del scope
choose(0)
""",
        "before = choice(); choose(before + 1); assert choice() == before + 1",
    ),
    "pydantic": (
        """
import pydantic
T = TypeVar("T")
class Mode(enum.Enum):
    FAST = "fast"
class Node(pydantic.BaseModel):
    size: Annotated[int, pydantic.Field(gt=0)] = 1
    mode: Literal[Mode.FAST] | None = None
    extra: dict[str, Any] = pydantic.Field(default_factory=dict)
    children: list["Node"] = []
    _cache: int = pydantic.PrivateAttr(7)
    @pydantic.field_validator("size")
    @classmethod
    def even_out(cls, size): return size + size % 2
class Reply(pydantic.BaseModel, Generic[T]):
    data: T
node, reply = Node(size=3, children=[Node()]), Reply[int](data="1")
""",
        """
assert node == Node(size=4, children=[{}]) and node._cache == 7 and node.model_dump()["children"][0]["size"] == 1
assert raises(pydantic.ValidationError, Node, size=0) and Node.model_validate_json(node.model_dump_json()).size == 4
assert reply.data == 1 and isinstance(reply, Reply) and Reply[str](data="a").data == "a" and Node.model_json_schema()
class Child(Node):
    name: str
assert Child(name="a", size=1).size == 2
""",
    ),
    "omegaconf": (
        """
from omegaconf import OmegaConf, ValidationError
@dataclasses.dataclass
class Schema:
    lr: float = 0.1
    layers: List[int] = dataclasses.field(default_factory=lambda: [1, 2])
loose, strict = OmegaConf.create({"a": {"b": [1, {"c": 2}]}, "d": "${a.b[1].c}"}), OmegaConf.structured(Schema)
""",
        """
assert loose.d == 2 and loose.a.b[1].c == 2 and OmegaConf.to_object(strict) == Schema()
assert raises(ValidationError, setattr, strict, "lr", "fast")
""",
    ),
}
#: The cases that need a package of the `test-all` extra.
NEEDS = {"pydantic": "pydantic", "omegaconf": "omegaconf"}

if sys.version_info >= (3, 12):
    CASES["type_statement"] = (
        """
type Pair[T] = tuple[T, T]
type Json = int | list[Json]
type Tree[T: int, *Ts, **P] = T | list[Tree[T, *Ts, P]]
type Unknown = NeverDefined
def f(x: Pair[int], y: Json, z: Unknown): ...
""",
        """
assert Pair.__value__ == tuple[Pair.__type_params__ * 2] and Json.__value__ == int | list[Json]
assert get_args(get_args(Tree.__value__)[1])[0].__origin__ is Tree and Tree.__type_params__[0].__bound__ is int
assert f.__annotations__ == {"x": Pair[int], "y": Json, "z": Unknown} and Json.__module__ == "__main__"
assert raises(NameError, getattr, Unknown, "__value__") and raises(TypeError, lambda: Json[int])
""",
    )
    CASES["type_parameters"] = (
        """
def f[T: (int, str), U: NeverDefined, *Ts, **P](x: T, *rest: *Ts) -> T: return T
class Node[T: Node]:
    def get[U](self, other: U) -> T: return T
""",
        """
T, U, Ts, P = f.__type_params__
assert f(1) is T is f.__annotations__["x"] and T.__constraints__ == (int, str) and T.__infer_variance__
assert raises(NameError, getattr, U, "__bound__") and (type(Ts), type(P)) == (TypeVarTuple, ParamSpec)
assert Node.__type_params__ == Node.__parameters__ == (Node[Node]().get(1),) and Node().get(1).__bound__ is Node
""",
    )
if sys.version_info >= (3, 13):
    CASES["type_parameter_defaults"] = (
        "class Box[T = Box, **P = [str], *Ts = *tuple[int]]: ...\nclass Bare[T]: ...",
        """
assert [p.__default__ for p in Box.__type_params__] == [Box, [str], *tuple[int]]
assert not Bare.__type_params__[0].has_default()
""",
    )
