"""Runs every benchmark, or those named: `python benchmarks/run.py peers data`. Figures are medians, with quartiles."""

from __future__ import annotations

import compileall
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

ORDER = ("peers", "training", "prepare", "models", "plain", "data", "growth", "nodes", "verdicts")

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ORDER):
        sys.exit(f"There is no benchmark {', '.join(sorted(unknown))}. There are: {', '.join(ORDER)}.")
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}, torch {version('torch')}", flush=True)
    compileall.compile_dir(Path(__file__).parents[1] / "nbddp", quiet=1)  # as pip has done for the peers
    codes = [
        subprocess.call([sys.executable, Path(__file__).with_name(f"bench_{name}.py")])
        for name in sys.argv[1:] or ORDER
    ]
    sys.exit(any(codes))
