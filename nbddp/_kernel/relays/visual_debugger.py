"""Jupyter's debugger, for a run's first rank. Requests arrive on the kernel's control thread, while the cell runs.

The kernel's own debugpy stays attached, and has every breakpoint too. While the rank is stopped, the rest goes there.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

import nbddp
from nbddp._compat import debug_protocol
from nbddp._compat.debug_protocol import Json
from nbddp._kernel.run import events, places
from nbddp._kernel.run.run import Run
from nbddp._protocol import messages as m

_SETTING = ("setBreakpoints", "setExceptionBreakpoints")


class VisualDebugger:
    def __init__(self, shell: Any, tell: Callable[[list[int], m.Message], None]) -> None:
        self._debugger: Any = getattr(getattr(shell, "kernel", None), "debugger", None)
        self._tell, self._numbers = tell, itertools.count(1)
        #: The latest request for each source, since the debugger keeps only the lines, and not their conditions.
        self._settings: dict[str | None, Json] = {}
        #: While a run is debugged: its rank and its number; and the rank's thread, if that is stopped.
        self._target: tuple[int, int] | None = None
        self._thread: int | None = None
        self._is_background = False
        self._waiting: dict[int, Future[Json]] = {}

    def install(self) -> Callable[[], object]:
        """Returns what undoes it."""
        return debug_protocol.intercept(self._debugger, self._forward) if self._debugger else lambda: None

    def follow(self, run: Run) -> None:
        """Before it starts."""
        debugger, order = self._debugger, run.plan.order
        order.debug = ""
        if not (
            debugger and debugger.is_started and order.mode in ("cell", "call") and debug_protocol.FORWARDING.holds
        ):
            return
        earlier = {
            path: {"command": "setBreakpoints", "arguments": {"source": {"path": path}, "breakpoints": lines}}
            for path, lines in debugger.breakpoint_list.items()
        }
        own_code = {"path": os.path.join(os.path.dirname(nbddp.__file__), "**"), "include": False}
        attach = {"justMyCode": bool(debugger.just_my_code), "rules": [own_code]}
        setting = [(r["command"], _for_rank(r)["arguments"]) for r in (earlier | self._settings).values()]
        order.debug = json.dumps([attach, *setting])
        self._target, self._is_background = (min(run.plan.ranks), run.machine.cell), order.background
        run.listeners.append(self._hear)

    async def _forward(self, to_kernel: Callable[[Json], Awaitable[Json]], request: Json) -> Json:
        command = request["command"]
        if command in _SETTING:
            self._settings[request["arguments"].get("source", {}).get("path")] = request
            self._send(_for_rank(request) | {"seq": 0})
        elif command == "disconnect":
            self._settings.clear()
            self._send(None)
            self._resumed()
        elif self._thread is not None or (command == "pause" and self._target and not self._is_background):
            return await self._ask(request)
        return await to_kernel(request)

    async def _ask(self, request: Json) -> Json:
        answer = self._waiting[number := next(self._numbers)] = Future()
        arguments = dict(request.get("arguments") or {})
        if "threadId" in arguments and self._thread is not None:  # a front end may know only the kernel's
            arguments["threadId"] = self._thread
        if not self._send(request | {"seq": number, "arguments": arguments}):
            self._refuse_all()
        reply = await asyncio.wrap_future(answer)
        frames = reply.get("body", {}).get("stackFrames", [])
        if frames and frames[-1].get("source", {}).get("path") == "<string>":  # the rank's command line
            frames.pop()
        for frame in frames:
            source = frame.get("source", {})
            source.update(path=places.as_typed.get(source.get("path"), source.get("path")), sourceReference=0)
        return reply | {"request_seq": request["seq"], "command": request["command"]}

    def _send(self, request: Json | None) -> bool:
        if target := self._target:
            self._tell([target[0]], m.DebugProtocol(target[1], json.dumps(request) if request else ""))
        return target is not None

    def _hear(self, event: events.Event) -> None:
        match event:
            case events.Relayed(_, m.DebugProtocol(body=body)):
                message = json.loads(body)
                if message.get("event") == "stopped":
                    self._thread = message["body"]["threadId"]
                    self._debugger.stopped_threads.add(self._thread)
                    self._debugger.event_callback(message)
                elif message.get("event") == "continued":
                    self._resumed()
                elif answer := self._waiting.pop(message["request_seq"], None):
                    answer.set_result(message)
            case events.Stopping() if self._thread is not None:
                self._send(None)
                self._resumed()
            case events.Ended():
                self._target = None
                self._resumed()
                self._refuse_all()

    def _resumed(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            self._debugger.stopped_threads.discard(thread)
            body = {"threadId": thread, "allThreadsContinued": True}
            self._debugger.event_callback({"type": "event", "seq": 0, "event": "continued", "body": body})

    def _refuse_all(self) -> None:
        for number in list(self._waiting):
            if answer := self._waiting.pop(number, None):
                body: Json = {"stackFrames": [], "variables": []}  # which ipykernel reads without a look at `success`
                answer.set_result(
                    {"type": "response", "seq": 0, "success": False, "message": "It has ended.", "body": body}
                )


def _for_rank(request: Json) -> Json:
    """The front end knows a cell by another file name than the ranks do."""
    if "source" not in (arguments := request["arguments"]):
        return request
    path = arguments["source"]["path"]
    own = next((own for own, typed in places.as_typed.items() if typed == path), path)
    return request | {"arguments": {"source": {"path": own}, "breakpoints": arguments["breakpoints"]}}
