"""The stand-in, on either side, for a value that exists only in another process. Any use of it says why."""

from __future__ import annotations

from typing import Any, NoReturn

from nbddp._errors import NbddpError


class Remote:
    __slots__ = ("__weakref__", "_why")
    _why: str

    def __init__(self, why: str) -> None:
        object.__setattr__(self, "_why", why)

    def __repr__(self) -> str:
        return f"<{self._why}>"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # displays and debuggers probe for these
            raise AttributeError(f"{name}: {self._why}")
        raise NbddpError(self._why)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Remote):
            return self is other
        raise NbddpError(self._why)

    def __hash__(self) -> int:
        return id(self)


def _refuse(self: Remote, *args: Any, **kwargs: Any) -> NoReturn:
    raise NbddpError(self._why)


_OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift"
_PROTOCOLS = (
    "call iter next len getitem setitem delitem contains enter exit aiter anext await bool int float index neg abs "
    "lt le gt ge array fspath setattr reduce_ex"
)
for _name in (*_OPERATORS.split(), *(f"r{name}" for name in _OPERATORS.split()), *_PROTOCOLS.split()):
    setattr(Remote, f"__{_name}__", _refuse)
