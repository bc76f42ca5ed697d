"""The form in which variables travel: a graph of records, one per name and per mutable object.

A record holds one object's shallow state and refers to other objects by key, so a change sends one record and is
patched into the object that the other side already has. Bulk bytes are not in records: those name them by digest.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping

import msgspec

#: A variable's name, or an object's number. Names that start with "@" are nbddp's own, not the notebook's.
Key = int | str
#: The names of a map's function, and of what a call of it has returned.
FUNCTION, RESULT = "@fn", "@result"


class Kind(enum.IntEnum):
    ABSENT = 0  # a name that is not bound
    NAME = 1
    OPAQUE = 2  # could not be pickled; `data` says why
    LIST = 3
    DICT = 4
    SET = 5
    BULK = 6  # a huge container, as one blob
    OBJECT = 7
    FUNCTION = 8
    CELL = 9
    CLASS = 10
    ARRAY = 11  # an ndarray that owns its memory
    VIEW = 12  # an ndarray over another object's memory
    STORAGE = 13
    TENSOR = 14
    SHARD = 15  # one rank's part of a DTensor
    WRAPPER = 16  # DDP or torch.compile around `refs[0]`, which is all that the notebook sees


class Trait:
    """The bits of `Record.traits`."""

    GPU = 1  # lives on a GPU, on the ranks
    TRAINABLE = 2  # a model, an optimizer or a scheduler: expected to differ a little by rank
    SIZED = 4  # made for one number of ranks, such as a DistributedSampler
    LIBRARY = 8  # a library's object, which is of no use if a part of it is missing
    SHARDED = 16  # a module under FSDP
    COPIES = 32  # a bulk container whose members lost their identity
    FIXED = 64  # cannot be patched, only made anew
    OF_RANKS = 128  # an opaque object that the ranks made
    PARAMETER = 256
    INCIDENTAL = 512  # its state holds addresses, so it always seems to differ by rank
    SCHEDULER = 1024
    SHARED_MEMORY = 2048  # a storage after `share_memory_()`
    TALLY = 4096  # what it holds is each rank's own count, even if it is a parameter


class Blob(msgspec.Struct, array_like=True, frozen=True, gc=False):
    digest: bytes
    size: int


class Record(msgspec.Struct, array_like=True, gc=False):
    kind: Kind
    #: Two pickles, the shell and the state, whose persistent ids index `refs`. If large, it is the last of `blobs`.
    data: bytes = b""
    refs: tuple[Key, ...] = ()
    blobs: tuple[Blob, ...] = ()
    #: Of the data and the blobs, but not of `refs`, which may be renamed.
    digest: bytes = b""
    traits: int = 0
    #: The shell is what the object is made from and cannot be patched: its digest, its length, its share of `refs`.
    shell: tuple[int, int, int] = (0, 0, 0)
    #: The notebook cell that holds this function's or class's source.
    source: str = ""

    @property
    def storage(self) -> Key:
        """Of a tensor: the key of its memory, which is the first reference after its shell's."""
        return self.refs[self.shell[2]]

    def same(self, other: Record | None) -> bool:
        return other is not None and self.digest == other.digest and self.refs == other.refs

    def same_shell(self, other: Record) -> bool:
        count = self.shell[2]
        return self.kind == other.kind and self.shell == other.shell and self.refs[:count] == other.refs[:count]

    def renamed(self, keys: Mapping[Key, Key]) -> Record:
        return msgspec.structs.replace(self, refs=tuple(keys.get(ref, ref) for ref in self.refs))


ABSENT = Record(Kind.ABSENT, digest=b"absent")


class Place(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Where a blob lies in a segment: a file that is written once and then only mapped."""

    segment: int
    offset: int
    size: int


class Changes(msgspec.Struct, omit_defaults=True):
    """Records that the other side lacks, with their blobs or the way to them."""

    records: list[tuple[Key, Record]] = []
    inline: dict[bytes, bytes] = {}
    places: dict[bytes, Place] = {}
    #: Submodules that code reaches as attributes of a package, and that importing the package does not load.
    submodules: list[str] = []
    sources: dict[str, str] = {}
    #: The folders of the user's top-level modules that lie outside `sys.path`.
    locations: dict[str, str] = {}
    #: To a rank: the names that the cell is sure to read. What cannot be rebuilt of any other becomes a stand-in.
    needed: list[str] = []
    #: From a rank: the tensors and optimizers that DDP keeps equal on all ranks.
    replicas: list[int] = []
    #: From a rank: the storages and shards that an aborted collective has left with garbage.
    spoilt: list[int] = []
    #: From a rank: what it has let go of, or could not rebuild. To a rank: names whose value there is out of date.
    released: list[Key] = []


encode_changes = msgspec.msgpack.Encoder().encode
decode_changes = msgspec.msgpack.Decoder(Changes).decode
