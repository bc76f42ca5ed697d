"""The user's own modules, on a machine that does not share the notebook's files."""

from __future__ import annotations

from collections.abc import Mapping


def install(items: Mapping[str, bytes]) -> None:
    pass
