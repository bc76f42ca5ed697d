"""A folder of checkpoints. Only rank 0 writes there, on a thread, and one file at a time.

A file has its name only once it is whole and on the disk, and older ones are deleted only after that.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from nbddp import _host
from nbddp._training import world
from nbddp._training.collectives.exchange import agreed, exchange

CALLER = "nbddp.checkpoint"
VERSION = 1
_WHOLE, _PARTIAL = (
    re.compile(r"checkpoint-(\d{8,})\.nbddp\.pt"),
    re.compile(r"\.checkpoint-[0-9a-f]{16}\.nbddp\.partial"),
)

_writer = ThreadPoolExecutor(1, "nbddp-checkpoint")
_writing: list[Future[None]] = []


def _files(folder: Path) -> dict[int, Path]:
    """By serial number, from the oldest."""
    matches = (_WHOLE.fullmatch(file.name) for file in folder.iterdir())
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def latest(folder: Path) -> Path | None:
    """Rank 0's. It makes the folder, so that a bad path shows before any training."""

    def find() -> Path | None:
        if world.rank() != 0:
            return None
        wait()
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} cannot be written to. Copy it to a folder that can.")
        return next(reversed(_files(folder).values()), None)

    return agreed(CALLER, find)[0]


def read(file: Path) -> dict[str, Any]:
    """Rank 0's file, on every rank. It is sent to those on machines that do not see it."""
    stat = file.stat() if file.is_file() else None
    marks = exchange(CALLER, stat and (stat.st_size, int(stat.st_mtime)))
    sent = exchange(CALLER, file.read_bytes() if world.rank() == 0 else None)[0] if len(set(marks)) > 1 else None
    loaded: list[dict[str, Any]] = []

    def load() -> None:
        try:
            found = torch.load(io.BytesIO(sent) if sent else file, "cpu", weights_only=True, mmap=not sent)
            version = found["nbddp"]
        except Exception as error:  # a damaged file may raise anything
            raise ValueError(f"{file} is damaged ({error!s:.200}). Remove it, to go on from the one before.") from None
        if version > VERSION:
            raise ValueError(f"{file} has format {version}, from a later nbddp. Upgrade nbddp to go on from it.")
        loaded.append(found)

    agreed(CALLER, load)
    return loaded[0]


def write(folder: Path, contents: dict[str, Any], keep: int) -> None:
    """Returns at once. Call `wait` first."""
    _writing.append(_writer.submit(_write, folder, {"nbddp": VERSION, **contents}, keep))


def wait() -> None:
    """A checkpoint that cannot be written does not end the training."""
    while _writing:
        error = _writing[0].exception()
        del _writing[0]
        if error:
            _host.current.notice(f"a checkpoint could not be written ({error}). Any earlier one is as it was.")


def _write(folder: Path, contents: dict[str, Any], keep: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for left in folder.iterdir():  # by a run that was killed
        if _PARTIAL.fullmatch(left.name):
            left.unlink(missing_ok=True)
    partial, earlier = folder / f".checkpoint-{secrets.token_hex(8)}.nbddp.partial", _files(folder)
    try:
        with open(partial, "xb") as file:
            try:
                torch.save(contents, file)
            except RuntimeError as error:  # torch's words for a full disk do not name it
                raise error.__context__ or error from None
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / f"checkpoint-{max(earlier, default=0) + 1:08}.nbddp.pt")
    finally:
        partial.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    for old in list(earlier.values())[::-1][keep - 1 :]:
        old.unlink(missing_ok=True)
