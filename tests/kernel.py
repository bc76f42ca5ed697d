"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import os
import queue
import re
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass, field

import psutil
from jupyter_client import KernelManager

COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
#: IPython only mentions an error in an extension's hook, and the cell goes on.
HOOK_FAILED = re.compile("AST transformer .* threw an error|Error in callback")
DISPLAYS = ("display_data", "update_display_data", "execute_result")


def text_of(kind, content):
    if kind == "stream":
        return COLOUR.sub("", content["text"])
    if kind == "error":
        return COLOUR.sub("", "\n".join(content["traceback"])) + "\n"
    return content["data"].get("text/plain", "") + "\n" if kind in DISPLAYS else ""


@dataclass
class Cell:
    status: str = ""
    ename: str = ""
    #: The id of the message that ran it.
    request: str = ""
    #: Streams, displays, prompts and the traceback, in order.
    text: str = ""
    seconds: float = 0.0
    #: Seconds since the start, the message's type, and its content.
    messages: list = field(default_factory=list)

    @property
    def said(self):
        """Streams and the traceback alone."""
        return "".join(text_of(kind, content) for _, kind, content in self.messages if kind not in DISPLAYS)

    @property
    def notices(self):
        return "\n".join(line for line in self.said.splitlines() if line.startswith("nbddp:"))

    def displays(self, mime):
        first = (content["data"] for _, kind, content in self.messages if kind in ("display_data", "execute_result"))
        return [data[mime] for data in first if mime in data]


class Notebook:
    def __init__(self, cwd, env=None, prefix=()):
        """`env` adds to the environment; GPUs are hidden unless it says otherwise, and None removes a variable."""
        self.mark = uuid.uuid4().hex
        variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTEST_CURRENT_TEST": None, **(env or {})}
        variables = {name: value for name, value in variables.items() if value is not None}
        self.manager = KernelManager()
        self.manager.kernel_spec.argv = [*prefix, sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        self.manager.start_kernel(cwd=str(cwd), env={**variables, "NBDDP_TEST_MARK": self.mark})
        self.cwd, self.pid = cwd, self.manager.provisioner.pid
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(120)

    def attempt(self, code, *, answers=None, interrupt_on=None, when=None, timeout=120):
        """Run a cell. `answers` feed its prompts. `when` maps texts to what to do once the cell has shown them."""
        replies = list(answers or [])
        triggers = dict(when or {})
        if interrupt_on:
            triggers[interrupt_on] = self.manager.interrupt_kernel
        cell, began = Cell(), time.monotonic()
        request = cell.request = self.client.execute(
            textwrap.dedent(code).strip("\n"), allow_stdin=answers is not None, stop_on_error=False
        )
        while True:
            assert time.monotonic() - began < timeout, f"the cell has not ended after {timeout} s:\n{cell.text[-3000:]}"
            for text in [text for text in triggers if text in cell.text]:
                triggers.pop(text)()
            try:
                message = self.client.get_iopub_msg(timeout=0.02)
            except queue.Empty:
                if answers is not None and self.client.stdin_channel.msg_ready():
                    cell.text += self.client.get_stdin_msg()["content"]["prompt"]
                    if replies:
                        reply = replies.pop(0)
                        self.client.input(reply() if callable(reply) else reply)
                continue
            if message["parent_header"].get("msg_id") == request:
                kind, content = message["msg_type"], message["content"]
                cell.messages.append((time.monotonic() - began, kind, content))
                cell.text += text_of(kind, content)
                if kind == "status" and content["execution_state"] == "idle":
                    break
        cell.seconds = time.monotonic() - began
        assert not HOOK_FAILED.search(cell.text), cell.text[-4000:]
        while (reply := self.client.get_shell_msg(timeout=30))["parent_header"]["msg_id"] != request:
            pass
        cell.status, cell.ename = reply["content"]["status"], reply["content"].get("ename", "")
        return cell

    def run(self, code, **options):
        cell = self.attempt(code, **options)
        assert cell.status == "ok", cell.text[-4000:]
        return cell

    def fail(self, code, **options):
        cell = self.attempt(code, **options)
        assert cell.status == "error", cell.text[-4000:]
        return cell

    def value(self, expression):
        """What an expression gives in a plain cell. Its repr must be a literal."""
        return ast.literal_eval(re.findall("«(.*)»", self.run(f"print('«%r»' % (({expression}),))").said)[-1])

    def on_ranks(self, expression):
        """What an expression gives on each rank."""
        said = self.run(f"%%ddp --show all\nprint('«%r»' % (({expression}),))").said
        found = {int(rank): ast.literal_eval(text) for rank, text in re.findall(r"\[rank (\d+)\] «(.*)»", said)}
        return [found[rank] for rank in sorted(found)]

    def processes(self):
        """Every live process that this kernel has started, whoever its parent is by now."""
        found = []
        for process in psutil.process_iter():
            try:
                if process.pid != self.pid and process.environ().get("NBDDP_TEST_MARK") == self.mark:
                    found.append(process)
            except psutil.Error:
                continue
        return found

    def survivors(self, after=5):
        wait_until(lambda: not self.processes(), after, fail=False)
        return self.processes()

    def close(self):
        """Kills the kernel, and returns the processes that outlived it."""
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
        left = self.survivors()
        for process in left:
            process.kill()
        return left


def wait_until(condition, seconds=30, fail=True):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            assert not fail, f"still not so after {seconds} s"
            return
        time.sleep(0.02)
