"""Runs scripts on ranks that fork from one process, which has imported torch once.

As a program, it reads a line for each job, and answers with a line that has the ranks' exit codes.
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import time

PRELOADED = ("torch", "torch._dynamo", "pandas", "matplotlib", "nbddp._export.runtime.cells")
SECONDS_FOR_A_JOB = 100
#: What torch 2.8 prints for each new group.
GREETING = re.compile(r"\[Gloo\] Rank \d+ is connected to .*\n")


@contextlib.contextmanager
def server():
    """Gives `run(script, environments)`, which returns the exit codes and each rank's output."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
    env |= {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__], env=env, **pipes) as process:

        def run(script, environments):
            print(json.dumps([str(script), environments]), file=process.stdin, flush=True)
            codes = json.loads(process.stdout.readline())
            return codes, [GREETING.sub("", script.with_suffix(f".{rank}").read_text()) for rank in range(len(codes))]

        yield run


def rank(script, index, environment):
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.chdir(folder := os.path.dirname(script))
    sys.path[0] = folder
    with open(f"{os.path.splitext(script)[0]}.{index}", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    runpy.run_path(script, run_name="__main__")


def serve():
    for module in PRELOADED:
        importlib.import_module(module)
    fork = multiprocessing.get_context("fork")
    for line in sys.stdin:
        script, environments = json.loads(line)
        ranks = [fork.Process(target=rank, args=(script, *each)) for each in enumerate(environments)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS_FOR_A_JOB
        for process in ranks:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
            process.join()
        print(json.dumps([process.exitcode for process in ranks]), flush=True)


if __name__ == "__main__":
    serve()
