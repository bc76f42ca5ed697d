"""What the kernel and a rank say to each other inside a `Run` whose mode is "map"."""

from __future__ import annotations

from nbddp._protocol.messages.parts import Failure, Message

# Kernel to rank


class MapInputs(Message):
    """Just after the `Run`: the function, and all that every call starts from."""

    cell: int
    changes: bytes
    #: As in `Run`.
    provided: dict[str, str]


class Call(Message):
    """To a rank that is free: call the function on one item. `Returned` answers it, unless the rank is stopped."""

    cell: int
    #: The variable that holds the item, and the records that only this item leads to.
    name: str
    changes: bytes
    #: By random stream.
    seeds: dict[str, int]
    #: As in `Fetch`, for the result's blobs.
    first_segment: int


class NoMoreCalls(Message):
    """In place of a `Call`. The rank's `Report` follows."""

    cell: int


# Rank to kernel


class Returned(Message):
    """A call has ended. All that it printed or logged has come before this, or comes with it."""

    cell: int
    #: The result's records. The files of its segments come with them, and stay with the supervisor.
    changes: bytes = b""
    segments: list[int] = []
    failure: Failure | None = None
    metrics: dict[str, list[float]] = {}
    #: The call has left CUDA unusable, and the process ends next.
    fatal: bool = False
