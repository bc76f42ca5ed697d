"""Writes notebooks, exports them, and runs the scripts on real ranks."""

import ast
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import textwrap

from nbddp._export.translate import command

IMPORTS = """
    %load_ext nbddp
    import os, random, numpy as np, torch, torch.distributed as dist, nbddp
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.utils.data import DataLoader, TensorDataset, random_split

    def say(label, value):
        with open(f"said-{os.environ.get('RANK', '0')}", "a") as file:
            print(repr((label, value)), file=file)
"""


def write_notebook(path, *sources):
    blank = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
    cells = [blank | {"source": textwrap.dedent(source).strip("\n")} for source in sources]
    path.write_text(json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}))
    return path


def export(folder, *sources):
    assert command.run(write_notebook(folder / "train.ipynb", *sources), None, force=True) == 0
    return (folder / "train.py").read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def world(size, per_node=None):
    """What torchrun would tell each rank."""
    per_node = per_node or size
    shared = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": per_node, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return [{"RANK": rank, "LOCAL_RANK": rank % per_node, **shared} for rank in range(size)]


class Run:
    """Runs a command once for each environment, to the end. What cells passed to `say` is in `said`."""

    def __init__(self, folder, environments, launcher=()):
        base = {name: value for name, value in os.environ.items() if name != "PYTHONHASHSEED"}
        base |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        base |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        logs = [folder / f"output-{index}" for index in range(len(environments))]
        with contextlib.ExitStack() as stack:
            processes = []
            for env, log in zip(environments, logs, strict=True):
                process = subprocess.Popen(
                    [sys.executable, *launcher, "train.py"],
                    cwd=folder,
                    env=base | {name: str(value) for name, value in env.items()},
                    stdin=subprocess.DEVNULL,
                    stdout=stack.enter_context(log.open("w")),
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
                stack.callback(_end, process)
                processes.append(process)
            self.codes = [process.wait(150) for process in processes]
        self.output = "".join(log.read_text() for log in logs)
        #: For each label, each rank's value.
        self.said = {}
        for path in sorted(folder.glob("said-*")):
            for label, value in map(ast.literal_eval, path.read_text().splitlines()):
                self.said.setdefault(label, {})[int(re.sub(r"\D", "", path.name))] = value
            path.unlink()

    def checked(self):
        assert not any(self.codes), self.output[-6000:]
        return self

    def agreed(self, label):
        """The one value that every rank said."""
        values = self.said[label]
        assert len(values) > 1 and all(value == values[0] for value in values.values()), values
        return values[0]


def _end(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
