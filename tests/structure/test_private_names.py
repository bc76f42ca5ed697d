"""Other libraries' private names stand in `_compat` alone, or in the file of the framework that they belong to."""

import ast
import functools
import re
from pathlib import Path

import pytest

import nbddp

ROOT = Path(nbddp.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
#: Documented by Python, whatever their spelling; and IPython's documented hook.
PUBLIC = {"_exit", "_fields", "_make", "_replace", "_asdict", "_name_", "_getframe", "_current_frames"}
PUBLIC |= {"_render_traceback_", "_exit_code"}


@functools.cache
def of_torch():
    import torch
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader

    module = torch.nn.Linear(1, 1)
    owners = (torch, module, module.weight, DistributedDataParallel, DataLoader([]), torch.distributed.distributed_c10d)
    return {name for owner in owners for name in dir(owner) if PRIVATE.fullmatch(name)} | {"_orig_mod", "_local_tensor"}


def foreign_names(source):
    """The private names that a module uses and does not define, as attributes, in strings or in imports."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                # A method may override one of torch's.
                is_method = node.col_offset and node.args.args and node.args.args[0].arg == "self"
                (used if is_method and name in of_torch() and "DistributedDataParallel)" in source else defined).add(
                    name
                )
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.JoinedStr(parts):  # a piece after a field continues a name, and begins none
                for piece in parts[1:]:
                    if isinstance(piece, ast.Constant):
                        piece.value = "x" + piece.value
            case ast.Constant(str(text)) if re.fullmatch(r"[\w.:]+", text) and not text.startswith("nbddp"):
                used.update(re.split(r"[.:]", text))
            case ast.ImportFrom(module, aliases) if not module.startswith("nbddp"):
                used.update(module.split("."), (alias.name for alias in aliases))
            case ast.Import(aliases):
                used.update(part for alias in aliases if "nbddp" not in alias.name for part in alias.name.split("."))
    ours = {path.stem for path in ROOT.iterdir()}
    return {n for n in used - defined - ours - PUBLIC if PRIVATE.fullmatch(n) and not n.startswith("_nbddp")}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("torch._C.something()", "_C"),
        ("from torch._dynamo import reset", "_dynamo"),
        ("import torch.utils._pytree", "_pytree"),
        ("vars(module).get('_parameters')", "_parameters"),
        ("sys.modules.get('torch._tensor_str')", "_tensor_str"),
        ("class Net(DistributedDataParallel):\n    def _pre_forward(self): pass", "_pre_forward"),
    ],
)
def test_each_way_of_naming_one_is_seen(source, name):
    assert foreign_names(source) == {name}


def test_none_is_used_outside_compat():
    found = {}
    for path in sorted(ROOT.rglob("*.py")):
        inner = path.relative_to(ROOT)
        names = set() if inner.parts[0] == "_compat" else foreign_names(path.read_text())
        if inner.parts[0] == "_integrations" and inner.parts[1] != "fsdp":  # FSDP is torch's
            names &= of_torch()
        if names:
            found[str(inner)] = sorted(names)
    assert not found, "\n".join(f"{path}: {' '.join(names)}" for path, names in found.items())
