"""DDP and `torch.compile` wrappers. Runs wherever they are scanned or patched.

The notebook sees what they wrap. Ranks keep them, and a new rank makes them again as they were, or says that it cannot.
"""

from __future__ import annotations

import logging
import pickle
import types
import weakref
from collections.abc import Iterable
from typing import Any

import cloudpickle
import torch

from nbddp import _host
from nbddp._compat.pytorch import compiled, modules, wrappers
from nbddp._objects.kinds.base import Handler, Parts, Patching, Scanning, as_dict, items_of
from nbddp._protocol.records import Kind, Record, Trait

_log = logging.getLogger(__name__)

_UNFINISHED = "_nbddp_unfinished"
#: Each is pickled once: it changes as it compiles, which is no change to the model. None if it cannot be.
_compilers: weakref.WeakKeyDictionary[Any, bytes | None] = weakref.WeakKeyDictionary()


class _Wrappers(Handler):
    """A shell is what is wrapped, how to wrap it, and the options for that.

    The way is a DDP class; None, for `torch.compile`; or a framework's function of what is wrapped and the patch.
    """

    def describe(self, obj: Any, scan: Scanning) -> Parts:
        if found := compiled.compiled_from(obj):
            return Parts(Kind.WRAPPER, (found.original, None, _pickled(found.compiler)), traits=Trait.TRAINABLE)
        if not isinstance(obj, torch.nn.parallel.DistributedDataParallel):
            compiled.UNWRAPPING.require()  # it is a compiled module that could not be unwrapped
        options = wrappers.options_of(obj)
        if options is None:
            raise TypeError("it was wrapped in DDP outside the pool; pass its .module, and wrap that in the cell")
        shell = (obj.module, type(obj), items_of(options), wrappers.comm_hooks_of(obj))
        hooks = {name: value for name, value in vars(obj).items() if name in modules.hook_tables() and value}
        return Parts(Kind.WRAPPER, shell, (items_of(wrappers.extras_of(obj) | hooks), obj.training), Trait.TRAINABLE)

    def create(self, shell: Any, record: Record, patch: Patching) -> Any:
        inner, cls, options, *comm_hooks = shell
        if cls is None:
            return _compile(inner, options, patch)
        if type(cls) is types.FunctionType:
            return cls(inner, patch)
        wrapper = cls.__new__(cls)
        torch.nn.Module.__init__(wrapper)  # enough of a module to be compiled before it is made in full
        wrapper.module = inner
        vars(wrapper)[_UNFINISHED] = (inner, as_dict(options), comm_hooks[0])
        return wrapper

    def fill(self, obj: Any, state: Any, record: Record, patch: Patching, old: Any) -> None:
        if not state:
            return
        extras, training = as_dict(state[0]), state[1]
        if unfinished := vars(obj).pop(_UNFINISHED, None):
            module, options, comm_hooks = unfinished
            # Last, once the weights are in place.
            patch.at_end(lambda: wrappers.wrap(obj, module, options, comm_hooks, extras, training), last=True)
        else:
            vars(obj).update(extras, training=training)

    def children(self, obj: Any) -> Iterable[tuple[str, Any]]:
        found = compiled.compiled_from(obj)
        return [(f".{compiled.ORIGINAL_MODULE}", found.original)] if found else [(".module", obj.module)]


def _pickled(compiler: Any) -> bytes | None:
    """A failure is not told here: it costs nothing unless the other side has to compile."""
    if compiler not in _compilers:
        try:
            _compilers[compiler] = cloudpickle.dumps(compiler)
        except Exception:  # the user's backend may hold anything
            _log.debug("the options of torch.compile cannot be pickled", exc_info=True)
            _compilers[compiler] = None
    return _compilers[compiler]


def _compile(original: Any, compiler: bytes | None, patch: Patching) -> Any:
    """As it was compiled on the other side; or else with torch's defaults, and a notice."""
    why = "they cannot be pickled"
    if compiler is not None:
        try:
            return pickle.loads(compiler)(original)
        except Exception as error:  # unpickling it runs the user's code
            _log.debug("the options of torch.compile cannot be unpickled", exc_info=True)
            why = f"{type(error).__name__}: {error}"
    wrapper = torch.compile(original)

    def tell() -> None:
        name = patch.name_of(patch.table.keys.get(id(wrapper), 0))
        _host.current.notice(
            f"the backend and options that `{name}` was compiled with could not be brought to the ranks ({why}), so "
            "it has torch.compile's defaults there. To keep yours, call torch.compile inside the %%ddp cell."
        )

    patch.at_end(tell, last=True)
    return wrapper


WRAPPER = _Wrappers()
