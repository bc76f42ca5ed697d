"""Every message between the kernel, a node's supervisor, its fork server and its ranks.

Messages about a cell carry its number, so that a late one cannot land in the next cell. None is a pickle. Each
stands under a heading that says who sends it to whom, and its docstring says when.
"""

from __future__ import annotations

from typing import Union

import msgspec

from nbddp._protocol.messages.of_insight import *  # noqa: F403
from nbddp._protocol.messages.of_maps import *  # noqa: F403
from nbddp._protocol.messages.parts import *  # noqa: F403
from nbddp._protocol.messages.parts import Message as Message
from nbddp._protocol.messages.with_nodes import *  # noqa: F403
from nbddp._protocol.messages.with_ranks import *  # noqa: F403

_ANY = Union[tuple(Message.__subclasses__())]  # type: ignore[valid-type]  # noqa: UP007
encode = msgspec.msgpack.Encoder().encode
_decoder = msgspec.msgpack.Decoder(_ANY)


def decode(data: bytes | bytearray | memoryview) -> Message:
    message: Message = _decoder.decode(data)
    return message


def printable(text: str) -> str:
    """Text that can be encoded: lone surrogates, which Python allows in a string, are spelt out."""
    return text.encode(errors="backslashreplace").decode()
