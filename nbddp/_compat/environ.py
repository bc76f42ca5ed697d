"""The environment as Python stores it, which is the quick way to tell that it has not changed. Runs in any process."""

from __future__ import annotations

import os

from nbddp._compat.features import Feature

_RAW = Feature(
    "Reading the environment without decoding it",
    "os",
    "each cell takes a little longer to start",
    probe=lambda: vars(os.environb)["_data"] == dict(os.environb),
)


def entries() -> tuple[tuple[bytes, bytes], ...]:
    """Walking `os.environb` converts every entry, and this is read several times for each cell."""
    return tuple((vars(os.environb)["_data"] if _RAW.holds else os.environb).items())
