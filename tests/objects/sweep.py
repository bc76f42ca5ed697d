"""Sends real objects through cloudpickle and through nbddp, and prints, as JSON, where nbddp does worse.

    cd tests && python -m objects.sweep [--each N] PACKAGE ...

It is a script because copying whatever a library holds leaves marks on the process, such as classes in registries.
"""

import argparse
import collections
import contextlib
import importlib
import io
import json
import os
import pickle
import sys
import types
import warnings

import cloudpickle
from objects.specimens import made_with

from nbddp._objects.buffers import blobs
from nbddp._objects.origins import is_importable
from nbddp._objects.patch import Patch
from nbddp._objects.scan import Scan
from nbddp._objects.table import Namespace, Table

#: Importing these opens a browser, prints, starts a program, or needs a screen.
NOT_IMPORTED = {"antigravity", "this", "idlelib", "turtle", "turtledemo", "tkinter", "__main__", "test", "lib2to3"}
NOT_IMPORTED |= {"distutils"}  # setuptools stands in for it
#: A larger pickle is a library's whole registry, whose members are swept one by one anyway.
LARGEST = 50_000


class Refused(Exception):
    pass


class Side:
    def __init__(self, variables, in_notebook):
        self.variables, self.epoch = variables, 0
        self.table = Table(Namespace(variables), in_notebook=in_notebook)

    def scan(self, names):
        self.epoch += 1
        scan = Scan(self.table, self.epoch)
        scan.visit(names)
        return scan

    def send(self, other, names):
        scan = self.scan(names)
        for key, reason in scan.failures.items():
            raise Refused(f"{reason} [at {scan.path(key)}]")
        records = scan.changes()
        inline = {digest: source.read() for digest, source in scan.sources_of(records).items()}
        scan.commit(records)
        patch = Patch(other.table, records, blobs.Reader(inline, {}, {}))
        patch.prepare()
        patch.finish(self.epoch + 1000)

    def changed(self, names):
        scan = self.scan(names)
        return [scan.path(key) for key in scan.changes()]


class Limited(io.BytesIO):
    def write(self, data):
        if self.tell() + memoryview(data).nbytes > LARGEST:
            raise OverflowError
        return super().write(data)


def through_cloudpickle(obj):
    cloudpickle.dump(obj, file := Limited())
    # Another process would not know the classes that went by value.
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS.clear()
    return pickle.loads(file.getvalue())


def equal(one, other):
    try:
        same = one == other
        return same is True or bool(same.all())
    except Exception:
        return False


def type_name(obj):
    return f"{type(obj).__module__}.{type(obj).__qualname__}"


def fault(obj, model):
    """How nbddp's copy of `obj` falls short of cloudpickle's `model`, on a rank or back in a notebook."""
    copy = obj
    for from_notebook in (True, False):
        sender, receiver = Side({"value": copy}, from_notebook), Side({}, not from_notebook)
        try:
            sender.send(receiver, ["value"])
        except Refused as error:
            return f"refused: {error}"
        except Exception as error:
            return f"does not arrive: {error.__cause__ or error!r}"
        copy = receiver.variables["value"]
        if model is obj and copy is not obj and not is_plain_value(obj):
            return "loses its identity"
        if type(model) is type(obj) and type(copy) is not type(obj):
            return f"arrives as a {type_name(copy)}"
        if type(copy).__name__ not in (type(model).__name__, type(obj).__name__):
            return f"arrives as a {type_name(copy)}"
        if changed := sender.changed(["value"]) or receiver.changed(["value"]):
            return f"seems to have changed: {changed[0]}"
        if copy is obj:
            break
    # Last, because comparing may fill caches.
    return "is not equal" if equal(model, obj) and not equal(copy, obj) else None


def is_plain_value(obj):
    """Python shares some of these by chance."""
    return type(obj) in (int, str, bytes, tuple, frozenset)


def modules_of(packages):
    """Imports the packages, and gives their modules. "stdlib" stands for the whole standard library."""
    names = [name for package in packages for name in (stdlib() if package == "stdlib" else [package])]
    for name in names:
        try:
            importlib.import_module(name)
        except ImportError:
            if name in packages:  # otherwise a standard module of another platform
                raise
    roots = {name.partition(".")[0] for name in names}
    return [(name, module) for name, module in sorted(sys.modules.items()) if name.partition(".")[0] in roots]


def stdlib():
    names = sorted(name for name in sys.stdlib_module_names - NOT_IMPORTED if not name.startswith("_"))
    return [*names, "urllib.parse"]


def found_in(modules):
    """Each module and its globals, its classes' attributes, and its functions' hints and defaults."""
    seen = {}
    pending = collections.deque(modules)
    swept = {id(module) for _, module in modules}
    while pending:
        path, obj = pending.popleft()
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        yield path, obj
        if id(obj) in swept or issubclass(type(obj), type):
            parts = {name: part for name, part in vars(obj).items() if name not in ("__builtins__", "__dict__")}
            hints = parts.get("__annotations__")
            parts.update({f"<hint {name}>": hint for name, hint in hints.items()} if type(hints) is dict else {})
        elif type(obj) is types.FunctionType:
            parts = {f"<hint {name}>": hint for name, hint in obj.__annotations__.items()}
            parts.update((f"<default {index}>", value) for index, value in enumerate(obj.__defaults__ or ()))
            parts.update((f"<default {name}>", value) for name, value in (obj.__kwdefaults__ or {}).items())
        else:
            continue
        pending += ((f"{path}.{name}", part) for name, part in parts.items())


def sort_of(obj):
    """Objects of one sort take the same way through a pickler."""
    if type(obj) is types.FunctionType:
        return obj.__code__ if not is_importable(obj) else "by name"
    if issubclass(type(obj), type):
        return (type(obj), "by name" if is_importable(obj) else obj.__bases__)
    return type(obj)


def sweep(packages, each):
    counts, faults, tried = collections.Counter(), {}, collections.Counter()
    modules = modules_of(packages)
    chosen = list(made_with(packages))
    for name, module in modules:
        if name in ("typing", "typing_extensions", "numpy.typing"):
            chosen += ((f"{name}.{public}", getattr(module, public)) for public in module.__all__)
    for path, obj in list(found_in(modules)):
        counts["found"] += 1
        tried[sort := sort_of(obj)] += 1
        if tried[sort] <= each:
            chosen.append((path, obj))
    for path, obj in chosen:
        try:
            model = through_cloudpickle(obj)
        except Exception:
            continue
        counts["compared"] += 1
        if why := fault(obj, model):
            faults[path] = f"{type_name(obj)}: {why}"
    return {**counts, "faults": faults}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--each", type=int, default=sys.maxsize, help="how many objects of one sort to try")
    parser.add_argument("packages", nargs="+")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr):
        result = sweep(options.packages, options.each)
    print(json.dumps(result, indent=1), flush=True)
    os._exit(0)  # copies of a library's objects are not to be finalised
