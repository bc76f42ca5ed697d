"""What the benchmarks share: a real kernel, timed from outside as a front end would see it, and the report's form."""

from __future__ import annotations

import ast
import contextlib
import statistics
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
from jupyter_client import KernelManager

IMPORTS = "import os, time, numpy as np, torch, torch.distributed as dist, xxhash\nfrom torch import nn"


class Kernel:
    def __init__(self, manager: KernelManager, folder: str) -> None:
        self.manager, self.folder, self.client = manager, folder, manager.client()
        self.process = psutil.Process(manager.provisioner.pid)
        #: When each message of the last cell arrived, and its type.
        self.messages: list[tuple[float, str]] = []

    def run(self, code: str, may_fail: bool = False) -> float:
        """Seconds from the request to the kernel's going idle."""
        self.messages, start = [], time.perf_counter()
        request = self.client.execute(textwrap.dedent(code).strip(), stop_on_error=False)
        while True:
            message = self.client.get_iopub_msg(timeout=900)
            if message["parent_header"].get("msg_id") != request:
                continue
            self.messages.append((time.time(), message["msg_type"]))
            if message["msg_type"] == "error" and not may_fail:
                sys.exit("\n".join(message["content"]["traceback"]))
            if message["content"].get("execution_state") == "idle":
                seconds = time.perf_counter() - start
                self._reply_to(request)
                return seconds

    def value(self, expression: str) -> Any:
        request = self.client.execute("", silent=True, user_expressions={"value": expression})
        result = self._reply_to(request)["user_expressions"]["value"]
        if result["status"] != "ok":
            sys.exit("\n".join(result["traceback"]))
        return ast.literal_eval(result["data"]["text/plain"])

    def _reply_to(self, request: str) -> Any:
        while (reply := self.client.get_shell_msg(timeout=900))["parent_header"]["msg_id"] != request:
            pass
        return reply["content"]

    def descendants(self) -> list[psutil.Process]:
        return self.process.children(recursive=True)


@contextlib.contextmanager
def kernel(*cells: str) -> Iterator[Kernel]:
    manager = KernelManager()
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", "--log-level=40"]
    with tempfile.TemporaryDirectory() as folder:
        manager.start_kernel(cwd=folder)
        started = Kernel(manager, folder)
        started.client.start_channels()
        try:
            started.client.wait_for_ready(120)
            for cell in cells:
                started.run(cell)
            yield started
        finally:
            started.client.stop_channels()
            manager.shutdown_kernel()


def spread(samples: Sequence[float], unit: str = "ms") -> str:
    """The median, with the quartiles."""
    scale = {"ms": 1000}.get(unit, 1)
    low, middle, high = (scale * q for q in statistics.quantiles([*samples] * 2, method="inclusive"))
    form = ",.0f" if middle >= 1000 else ".3g"
    return f"{middle:{form}} {unit} ({low:{form}} to {high:{form}})".replace("  ", " ")


def show(name: str, samples: Sequence[float], unit: str = "ms") -> None:
    print(f"  {name:52} {spread(samples, unit)}", flush=True)


def judge(name: str, figure: float, *, at_most: float | None = None, at_least: float | None = None) -> None:
    met = figure <= at_most if at_most is not None else figure >= (at_least or 0)
    target = f"at most {at_most:g}" if at_most is not None else f"at least {at_least:g}"
    print(f"  {name:52} {figure:.3g}   target {target}: {'met' if met else 'MISSED'}", flush=True)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)
