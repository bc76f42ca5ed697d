"""The form in which the user's own modules travel, among a cell's ambient items, to ranks on other machines."""

from __future__ import annotations

import msgspec

#: The environment variable by which a supervisor tells its ranks where to keep them.
MODULES_FOLDER = "NBDDP_MODULES"
#: Starts the name of an item that holds one top-level module or package.
MODULE = "module:"
#: The item with the notebook's working directory, and the one with its own entries of `sys.path`; both are JSON.
FOLDER, SEARCH_PATH = "notebook's folder", "notebook's path"

#: By path from the top of the module's folder: when the file was modified, in nanoseconds, and its contents.
Files = dict[str, tuple[int, bytes]]

encode_files = msgspec.msgpack.Encoder().encode
decode_files = msgspec.msgpack.Decoder(Files).decode
