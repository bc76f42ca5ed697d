"""Executes a notebook in a real kernel and prints its output as it comes: `python notebooks/run.py NOTEBOOK`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient


class PrintingClient(NotebookClient):
    def process_message(self, msg: dict[str, Any], cell: Any, cell_index: int) -> Any:
        content = msg["content"]
        if msg["msg_type"] == "stream":
            print(content["text"], end="", flush=True)
        elif msg["msg_type"] == "execute_result":
            print(content["data"].get("text/plain", ""), flush=True)
        return super().process_message(msg, cell, cell_index)


def main(path: Path) -> None:
    client = PrintingClient(nbformat.read(path, 4), timeout=1200, resources={"metadata": {"path": str(path.parent)}})
    client.km = client.create_kernel_manager()
    # This interpreter, whatever other "python3" kernel the user has installed.
    client.km.kernel_spec.argv = [
        sys.executable,
        "-m",
        "ipykernel_launcher",
        "-f",
        "{connection_file}",
        "--log-level=ERROR",
    ]
    client.execute()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
