"""What a piece of code visibly does beyond binding names: to objects, to its process and to files.

Pure; used by the exporting process. It goes by the names of calls, so it is a guess. A missed change to an object is
caught by a scan when the script runs. A call that may change the process in unknown ways is listed, to tell the user.
"""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields

from nbddp._export.translate.magic_lines import RUNTIME

_MUTATES_RECEIVER = re.compile(
    r"append(left)?|extend|insert|pop(left|item)?|remove|clear|update|add|discard|setdefault|sort|reverse|send"
    r"|load_state_dict|add_module|add_param_group|register_\w+|\w*[^_]_"
)
_MUTATES_ARGUMENT = re.compile(r"setattr|delattr|next|shuffle|heappush|heappop|\w*[^_]_")
_SETS_PROCESS = re.compile(
    r"chdir|putenv|unsetenv|umask|reload|use_\w+|(_?set|init|config|enable|disable|register|patch|install)\w*"
    r"|seed_\w+|\w+_seeds?|load_dotenv|filterwarnings|simplefilter|basicConfig|login|addsitedir|run_path|import_module"
)
_DOWNLOADS = re.compile(r"urlretrieve|\w*download\w*|load_dataset|extract(all)?|unpack_archive|system|shell")
_WRITES = re.compile(
    r"save\w*|dump|write_(text|bytes)|to_(csv|json|parquet|pickle|feather|hdf)|tofile|copy(file|tree|2)|makedirs|touch"
)
_NOT_TWICE = re.compile(r"mkdir|makedirs|rmdir|rmtree|unlink|rename|copytree|symlink")
_NOT_TWICE_EXACTLY = {
    "os.remove",
    "os.replace",
    "shutil.move",
    "wandb.init",
    "mlflow.start_run",
    "nbddp.launch",
    "nbddp.map",
}
#: The random state follows rank 0's in any case.
_SEEDS = {"manual_seed", "manual_seed_all", "seed", "set_rng_state", "set_state", "setstate"}
#: Their settings change what is shown, never what is computed.
PRESENTATION = frozenset({"matplotlib", "seaborn", "plotly", "IPython", "ipywidgets", "tqdm", "rich", "PIL"})
#: Libraries whose settings have names that `_SETS_PROCESS` knows.
FAMILIAR = PRESENTATION | {
    *sys.stdlib_module_names,
    *("torch", "torchvision", "torchinfo", "numpy", "pandas", "scipy", "sklearn", "nbddp", "joblib", "safetensors"),
    *("transformers", "datasets", "huggingface_hub", "lightning", "accelerate", "wandb", "mlflow", RUNTIME),
}


@dataclass
class Effects:
    #: Variables that are changed in place.
    mutated: set[str] = field(default_factory=set)
    #: The rest are statements as text, to quote to the user. These change a module or the process.
    settings: set[str] = field(default_factory=set)
    #: Calls into unfamiliar modules that are made for their effect alone.
    unknown: set[str] = field(default_factory=set)
    downloads: set[str] = field(default_factory=set)
    #: Writes to files that no condition guards, so that two ranks would make them at once.
    overwrites: set[str] = field(default_factory=set)
    #: What fails or adds up when it is done again.
    once_only: set[str] = field(default_factory=set)
    #: The variables, and the words in strings, that name the files that it makes.
    paths: set[str] = field(default_factory=set)

    def add(self, other: Effects) -> None:
        for part in fields(self):
            getattr(self, part.name).update(getattr(other, part.name))


def root(node: ast.AST) -> str:
    """The variable that `a.b[0].c()` starts from, or ""."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call | ast.Starred):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def executed(node: ast.AST, guarded: bool = False) -> Iterator[tuple[ast.AST, bool]]:
    """The nodes that run with `node`, leaving out the bodies of functions, and whether a condition guards each."""
    yield node, guarded
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and child in node.body):
            yield from executed(child, guarded or isinstance(node, ast.If | ast.ExceptHandler))


def of(body: list[ast.stmt], imports: Mapping[str, str]) -> Effects:
    """`imports` gives the dotted origin of each imported name."""
    effects = Effects()
    for node, guarded in executed(ast.Module(body, [])):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            _mutation(effects, node, node, imports)
        elif isinstance(node, ast.AugAssign):
            _mutation(effects, node.target, node, imports)
        elif isinstance(node, ast.Call):
            _call(effects, node, guarded, imports)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            _bare_call(effects, node.value, imports)
        for decorator in getattr(node, "decorator_list", ()):
            if "register" in ast.unparse(decorator):
                _mutation(effects, decorator, decorator, imports)
    return effects


def _quote(node: ast.AST) -> str:
    text = ast.unparse(node).replace(f"{RUNTIME}.", "")
    return text if len(text) <= 60 else f"{text[:57]}..."


def _origin(node: ast.expr, imports: Mapping[str, str]) -> str:
    """`np.random.seed` as "numpy.random.seed", or "" if it does not start from an import."""
    name = root(node)
    return imports[name] + ast.unparse(node).removeprefix(name) if name in imports else ""


def _package(origin: str) -> str:
    return re.split(r"\W", origin)[0]


def _mutation(effects: Effects, changed: ast.expr, statement: ast.AST, imports: Mapping[str, str]) -> None:
    if origin := _origin(changed, imports):
        if _package(origin) not in PRESENTATION:
            effects.settings.add(_quote(statement))
    elif name := root(changed):
        effects.mutated.add(name)


def _name(call: ast.Call, imports: Mapping[str, str]) -> str:
    if isinstance(call.func, ast.Name):
        return imports.get(call.func.id, call.func.id).rpartition(".")[2]
    return call.func.attr if isinstance(call.func, ast.Attribute) else ""


def _bare_call(effects: Effects, call: ast.Call, imports: Mapping[str, str]) -> None:
    origin, name = _origin(call.func, imports), _name(call, imports)
    if not origin or name in _SEEDS or _package(origin) in PRESENTATION or origin in _NOT_TWICE_EXACTLY:
        return
    # `sys.path.append(x)` changes a module's list, where `os.remove(x)` and `init.zeros_(x)` are its functions.
    on_attribute = origin.count(".") > 1 and _MUTATES_RECEIVER.fullmatch(name) and not name.endswith("_")
    if on_attribute or _SETS_PROCESS.fullmatch(name) or origin == f"{RUNTIME}.run":
        effects.settings.add(_quote(call))
    elif _package(origin) not in FAMILIAR and not _DOWNLOADS.fullmatch(name):
        effects.unknown.add(_quote(call))


def _call(effects: Effects, call: ast.Call, guarded: bool, imports: Mapping[str, str]) -> None:
    origin, name = _origin(call.func, imports), _name(call, imports)
    flags = {word.arg for word in call.keywords if isinstance(word.value, ast.Constant) and word.value.value is True}
    if isinstance(call.func, ast.Attribute) and not origin:
        if _MUTATES_RECEIVER.fullmatch(name) or "inplace" in flags:
            _mutation(effects, call.func.value, call, imports)
    elif call.args and _MUTATES_ARGUMENT.fullmatch(name) and not isinstance(call.args[0], ast.Call):
        _mutation(effects, call.args[0], call, imports)

    if "download" in flags or _DOWNLOADS.fullmatch(name) or origin.startswith("subprocess."):
        effects.downloads.add(_quote(call))
    mode = _open_mode(call) if name == "open" else ""
    once = (_NOT_TWICE.fullmatch(name) and (origin or name != "rename")) or origin in _NOT_TWICE_EXACTLY
    tolerant = flags & {"exist_ok", "dirs_exist_ok", "missing_ok", "ignore_errors"}
    if not guarded and ((once and not tolerant) or "a" in mode or "x" in mode):
        effects.once_only.add(_quote(call))
    if mode or name == "mkdir" or _WRITES.fullmatch(name):
        if "a" not in mode:  # a log
            effects.paths |= _path_of(call, name, origin) - set(imports)
        if not guarded and name not in ("mkdir", "makedirs"):
            effects.overwrites.add(_quote(call))


def _path_of(call: ast.Call, name: str, origin: str) -> set[str]:
    is_of_a_path = not origin and name in ("write_text", "write_bytes", "mkdir", "touch", "open")
    if is_of_a_path and isinstance(call.func, ast.Attribute):
        places: list[ast.expr] = [call.func.value]
    else:
        comes_second = origin in ("torch.save", "joblib.dump") or name.startswith("copy") or name == "save_file"
        places = call.args[comes_second:][:1] or [word.value for word in call.keywords]
    return {word for place in places for word in words(place) | loaded(place)}


def loaded(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}


def _open_mode(call: ast.Call) -> str:
    """The mode of an `open` that writes, or ""."""
    for node in (*call.args, *(word.value for word in call.keywords if word.arg == "mode")):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.fullmatch(r"[wax][bt+]*", node.value):
            return node.value
    return ""


def words(node: ast.AST) -> set[str]:
    """The parts of the strings in `node` that could be names of files, folders or modules."""
    texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str))
    found = {word for text in texts for word in text[:500].split("/") if len(word) > 2}
    return found | {word.removesuffix(".py") for word in found}
