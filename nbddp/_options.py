"""Reads the `%%ddp` and `%ddp` lines as people type them. Pure; runs in the kernel and in `export`."""

from __future__ import annotations

import argparse
import difflib
import math
import re
import shlex
from dataclasses import dataclass
from typing import NoReturn

from nbddp._errors import NbddpError

#: The most ranks on one node. Beyond this, `-n` is a typo that would exhaust the machine.
MOST_RANKS = 64
_HIGHEST_RANK = 65535


@dataclass
class PoolOptions:
    nprocs: int | None = None
    devices: str | None = None
    backend: str | None = None


@dataclass
class CellOptions(PoolOptions):
    show: list[int] | None = None
    show_given: bool = False
    on: list[int] | None = None
    timeout: float | None = None
    pdb: bool = False
    strict: bool = False
    no_return: bool = False
    compare: bool = False
    quiet: bool = False
    background: bool = False
    profile: bool = False
    detect_nan: bool = False


def checked_nprocs(value: object) -> int:
    try:
        count = int(str(value))
    except ValueError:
        raise NbddpError(f"-n takes a whole number of ranks, not {value!r}.") from None
    if not 1 <= count <= MOST_RANKS:
        raise NbddpError(f"-n must be at least 1, and the limit is {MOST_RANKS} ranks per node; got {count}.")
    return count


def checked_timeout(value: object) -> float:
    try:
        seconds = float(str(value))
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise NbddpError(f"--timeout takes a positive number of seconds, not {value!r}.")
    return seconds


def parse_ranks(text: str) -> list[int] | None:
    """`0,2-3` as a list, and `all` as None."""
    if text.lower() == "all":
        return None
    ranks: set[int] = set()
    for part in text.strip("[]()").rstrip(",").split(","):
        match = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) <= _HIGHEST_RANK:
            raise NbddpError(f"{text!r} is not a list of ranks. Write 0, or 0,2-3, or all.")
        ranks.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(ranks)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str) -> None:
        super().__init__(prog, add_help=False, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise NbddpError(f"{self.prog}: {message}. See `{self.prog.split()[0]}?`.")

    def read(self, words: list[str]) -> argparse.Namespace:
        parsed, unknown = self.parse_known_args(words)
        if unknown:
            options = re.findall(r"(?<!\S)--?\w[\w-]*", self.format_help())
            close = difflib.get_close_matches(unknown[0].split("=")[0], options, 1)
            what = "unknown option" if unknown[0].startswith("-") else "unexpected argument"
            self.error(f"{what} {unknown[0]}" + (f" (did you mean {close[0]}?)" if close else ""))
        return parsed

    def add_pool_options(self) -> None:
        self.add_argument(
            "-n",
            "--nprocs",
            "--nproc-per-node",
            "--nproc_per_node",
            type=checked_nprocs,
            metavar="N",
            help="ranks per node. Default: the running pool's, else one per GPU, else 2 CPU ranks",
        )
        self.add_argument("--devices", metavar="LIST", help="2,3: these GPUs; cpu: CPU ranks; 0,0: ranks share a GPU")
        self.add_argument("--backend", metavar="NAME", help="default: nccl on GPUs, gloo without")


def cell_parser() -> Parser:
    parser = Parser("%%ddp")
    parser.add_pool_options()
    parser.add_argument("--show", type=parse_ranks, metavar="RANKS", help="whose output to print: 0, or 0,2-3, or all")
    parser.add_argument("--on", type=parse_ranks, metavar="RANKS", help="run on these ranks only")
    parser.add_argument("--timeout", type=checked_timeout, metavar="SECONDS", help="stop the cell after this long")
    for flag, meaning in {
        "--background": "leave the notebook free; see %%ddp wait, %%ddp cancel and nbddp.peek",
        "--pdb": "open the post-mortem debugger on failure",
        "--profile": "show where a step's time goes, with a verdict and a trace",
        "--detect-nan": "fail at the first NaN, forward or backward (slower)",
        "--strict": "check every collective's kind and shapes across ranks (slower)",
        "--no-return": "leave the results on the ranks until something asks for them",
        "--compare": "run on one rank and on the pool from the same start; report; keep neither",
        "--quiet": "no widget",
    }.items():
        parser.add_argument(flag, action="store_true", help=meaning)
    return parser


_CELL_PARSER = cell_parser()


def split_line(line: str) -> list[str]:
    try:
        # A list may have spaces after its commas, as `{ranks}` expands to.
        return shlex.split(re.sub(r",\s+(?=\d)", ",", line), comments=True)
    except ValueError as error:
        raise NbddpError(f"Cannot read the line {line.strip()!r}: {str(error).lower()}.") from None


def parse_cell_line(line: str) -> CellOptions:
    if not line.strip():
        return CellOptions()
    options = CellOptions(**vars(_CELL_PARSER.read(split_line(line))))
    options.show_given = "--show" in line
    if options.compare and (options.on is not None or options.no_return):
        raise NbddpError("--compare runs on all ranks and keeps nothing, so it takes neither --on nor --no-return.")
    if options.profile and (options.compare or options.detect_nan):
        raise NbddpError("--profile takes neither --compare nor --detect-nan, which change what it would measure.")
    if options.background and (options.compare or options.pdb):
        raise NbddpError("--background takes neither --compare nor --pdb. After a failure, use `%ddp debug`.")
    return options


def hoist_magic(lines: list[str]) -> list[str]:
    """Move a `%%ddp` line above the comments and blank lines that precede it. Other lines keep their numbers."""
    for index, line in enumerate(lines):
        if re.match(r"\s*%%ddp(?![\w?])", line):
            return [line.strip().replace("#", " #", 1).replace("\t", " ") + "\n", *lines[:index], *lines[index + 1 :]]
        if line.strip() and not line.lstrip().startswith("#"):
            break
    return lines
