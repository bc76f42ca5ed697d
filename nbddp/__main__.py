"""The command line: `python -m nbddp export` and `python -m nbddp doctor`. Each imports only what it needs."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from nbddp import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m nbddp", description="Multi-GPU PyTorch training in Jupyter.")
    parser.add_argument("--version", action="version", version=f"nbddp {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "write a notebook as a script for torchrun or SageMaker"
    export = commands.add_parser("export", help=summary, description=summary)
    export.add_argument("notebook", type=Path, help="an .ipynb file")
    export.add_argument(
        "-o", "--output", type=Path, help="the script, or - for standard output. Default: the notebook's name with .py"
    )
    export.add_argument("-f", "--force", action="store_true", help="replace the output file if it exists")
    summary = "check this machine, and try a real pool of ranks on it"
    commands.add_parser("doctor", help=summary, description=summary)
    options = parser.parse_args(arguments)

    if options.command == "export":
        from nbddp._export.translate import command

        return command.run(options.notebook, options.output, options.force)

    from nbddp._kernel.doctor import report

    return 0 if report.run() else 1


if __name__ == "__main__":
    sys.exit(main())
