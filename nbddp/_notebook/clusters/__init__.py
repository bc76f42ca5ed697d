"""Launchers for several machines, and the options of `%ddp start` that choose one."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from nbddp._notebook.launchers import Launcher

if TYPE_CHECKING:
    from nbddp._notebook.session import Session


def add_options(parser: argparse.ArgumentParser) -> None:
    pass


def launcher_from(given: argparse.Namespace, session: Session) -> Launcher | None:
    return None
