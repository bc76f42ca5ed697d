"""Jupyter's debug protocol, spoken as JupyterLab speaks it."""

import itertools
import queue

import pytest
from kernel import text_of, wait_until

pytestmark = pytest.mark.slow


class FrontEnd:
    def __init__(self, nb):
        self.nb, self.numbers, self.text = nb, itertools.count(1), ""
        self.ask("initialize", clientID="test", adapterID="python", pathFormat="path", linesStartAt1=True)
        self.ask("attach")
        self.ask("configurationDone")

    def ask(self, command, **arguments):
        client, request = self.nb.client, {"type": "request", "seq": next(self.numbers), "command": command}
        client.control_channel.send(client.session.msg("debug_request", request | {"arguments": arguments}))
        reply = client.control_channel.get_msg(timeout=60)["content"]
        assert reply["success"], reply
        return reply.get("body")

    def break_at(self, path, *lines, **more):
        self.ask("setBreakpoints", source={"path": path}, breakpoints=[{"line": line, **more} for line in lines])

    def dump(self, code):
        return self.ask("dumpCell", code=code)["sourcePath"]

    def until(self, wanted):
        def listen():
            try:
                message = self.nb.client.get_iopub_msg(timeout=0.05)
            except queue.Empty:
                return False
            self.text += text_of(message["msg_type"], message["content"])
            return wanted(message)

        wait_until(listen, 90)

    def stopped(self):
        self.until(lambda message: message["content"].get("event") == "stopped")
        self.frames = self.ask("stackTrace", threadId=1)["stackFrames"]
        return self.frames[0]["source"]["path"], self.frames[0]["line"]

    def ended(self, request):
        self.until(
            lambda m: m["parent_header"].get("msg_id") == request and m["content"].get("execution_state") == "idle"
        )

    def value(self, expression):
        return self.ask("evaluate", expression=expression, frameId=self.frames[0]["id"], context="repl")["result"]


FUNCTION = "import helper\ndef double(x):\n    twice = 2 * x\n    return helper.more(twice)"
CELL = "%%ddp -n 2\nfor n in range(3):\n    found = double(rank + n)\n    dist.barrier()\nprint('reached', found)"


def test_rank_0_stops_in_the_cell_a_function_and_a_module(open_notebook):
    nb = open_notebook(extension=False)
    (module := nb.cwd / "helper.py").write_text("def more(x):\n    return x + 100\n")
    front = FrontEnd(nb)
    nb.run("%load_ext nbddp")
    nb.run(FUNCTION)
    cell, function = front.dump(CELL), front.dump(FUNCTION)
    front.break_at(cell, 3, condition="n == 1")
    request = nb.client.execute(CELL)
    assert front.stopped() == (cell, 3) and front.value("rank, n, dist.get_world_size()") == "(0, 1, 2)"
    front.ask("stepIn", threadId=1)
    assert front.stopped() == (function, 3) and [frame["name"] for frame in front.frames] == ["double", "<module>"]
    front.ask("next", threadId=1)
    assert front.stopped() == (function, 4)
    scope = front.ask("scopes", frameId=front.frames[0]["id"])["scopes"][0]
    variables = front.ask("variables", variablesReference=scope["variablesReference"])["variables"]
    assert {variable["name"]: variable["value"] for variable in variables} == {"x": "1", "twice": "2"}
    front.break_at(str(module), 2)
    front.ask("continue", threadId=1)
    assert front.stopped() == (str(module), 2)
    front.break_at(str(module))
    front.ask("continue", threadId=1)
    front.ended(request)
    assert "[rank 1] reached 106" in front.text and "nbddp:" not in front.text and "warning" not in front.text

    request = nb.client.execute(CELL, stop_on_error=False)
    assert front.stopped() == (cell, 3)
    nb.manager.interrupt_kernel()
    front.ended(request)

    request, front.text = nb.client.execute(CELL), ""
    assert front.stopped() == (cell, 3)
    front.ask("disconnect", restart=False, terminateDebuggee=False)
    front.ended(request)
    assert "[rank 0] reached 104" in front.text
    nb.run(CELL)
