"""`--profile`: times the phases of a few dozen optimizer steps, and has torch.profiler trace a few of them.

Nothing is watched before the first step ends, or after the last that is measured. The traced steps come first, and are
measured only if there are no others, since tracing slows them.
"""

from __future__ import annotations

import contextlib
import functools
import gzip
import itertools
import json
import linecache
import os
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.nn.modules import module as global_hooks
from torch.optim import optimizer as step_hooks

from nbddp._compat.interpreter import silenced
from nbddp._compat.pytorch import autograd, cuda, dataloader
from nbddp._compat.pytorch.distributed import c10d
from nbddp._objects.origins import is_library_file
from nbddp._protocol import messages as m
from nbddp._rank.frontend.console import Console, flush_streams

_TRACED, _MEASURED = range(2, 5), range(6, 36)
_MOST_SECONDS, _MOST_MARKS, _SAMPLE_EVERY = 120, 100_000, 0.004
Line = tuple[str, int]


class _Mark(NamedTuple):
    """From here on, the time goes to this phase of this step."""

    step: int
    phase: str
    microseconds: float
    event: Any


@contextlib.contextmanager
def profiling(console: Console) -> Iterator[None]:
    timer = _Timer(console)
    with contextlib.ExitStack() as stack:
        stack.enter_context(step_hooks.register_optimizer_step_pre_hook(lambda *_: timer.push("optimizer")))
        stack.enter_context(step_hooks.register_optimizer_step_post_hook(timer.after_step))
        stack.enter_context(dataloader.around_batches(functools.partial(timer.timed, "data")))
        stack.enter_context(c10d.around_waits(functools.partial(timer.timed, "together")))
        stack.enter_context(autograd.BACKWARD_CALLS.patched({"torch.autograd:backward": timer.backward}))
        stack.callback(timer.finish)
        yield


class _Timer:
    def __init__(self, console: Console) -> None:
        self._console, self._pid, self._thread = console, os.getpid(), threading.get_ident()
        self._watching = contextlib.ExitStack()
        self._is_on = self._is_over = False
        self._step, self._counted = 0, 0
        self._phases = ["rest"]
        self._marks: list[_Mark] = []
        self._ends: list[float] = []
        #: By step, and then by line.
        self._lines: dict[int, Counter[Line]] = defaultdict(Counter)
        self._stalls: dict[int, Counter[Line]] = defaultdict(Counter)
        self._profiler: Any = None

    def _is_watching(self) -> bool:
        if torch.compiler.is_compiling():
            return False
        return self._is_on and threading.get_ident() == self._thread and os.getpid() == self._pid

    def _mark(self) -> None:
        last = self._marks[-1] if self._marks else None
        if not last or (last.step, last.phase) != (self._step, self._phases[-1]):
            event = cuda.timing_event() if len(self._marks) < _MOST_MARKS else None
            self._marks.append(_Mark(self._step, self._phases[-1], time.time_ns() / 1000, event))

    def push(self, phase: str) -> None:
        if self._is_watching():
            # A model that runs again inside `backward`, or one that a loader runs, is part of that.
            self._phases.append(
                self._phases[-1] if phase == "forward" and self._phases[-1] in ("backward", "data") else phase
            )
            self._mark()

    def pop(self) -> None:
        if self._is_watching() and len(self._phases) > 1:
            self._phases.pop()
            self._mark()

    def timed(self, phase: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.push(phase)
        try:
            return original(*args, **kwargs)
        finally:
            self.pop()

    def backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        """What follows the last gradient is DDP's waiting for its buckets."""

        def computed() -> None:
            self._phases[-1] = "together"
            self._mark()

        root = tensors if isinstance(tensors, torch.Tensor) else next(iter(tensors), None)
        with contextlib.ExitStack() as hooks:
            if self._is_watching() and "backward" not in self._phases and (node := getattr(root, "grad_fn", None)):
                hooks.enter_context(node.register_prehook(lambda _: autograd.after_gradients(computed)))
            return self.timed("backward", original, tensors, *args, **kwargs)

    def _read(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The host waits for the GPU."""
        if not self._is_watching() or (args and not getattr(args[0], "is_cuda", True)):
            return original(*args, **kwargs)
        began = time.perf_counter()
        try:
            return self.timed("stalled", original, *args, **kwargs)
        finally:
            self._stalls[self._step][_line(sys._getframe())] += time.perf_counter() - began  # type: ignore[assignment]

    def after_step(self, optimizer: Any, *_: Any) -> None:
        if torch.compiler.is_compiling() or self._is_over:
            return
        self.pop()
        self._counted = self._counted or id(optimizer)
        if id(optimizer) != self._counted:
            return
        self._ends.append(time.time_ns() / 1000)
        self._step += 1
        if self._step == 1:
            self._begin()
        self._mark()
        is_long = self._ends[-1] - self._ends[0] > _MOST_SECONDS * 1e6 or len(self._marks) > _MOST_MARKS
        if self._step == _MEASURED.stop or is_long:
            self.finish()
        elif self._step == _TRACED.start and not autograd.is_profiling():
            self._profiler = torch.profiler.profile()
            self.timed("profiler", self._quietly, self._profiler.start)
        elif self._step == _TRACED.stop and self._profiler:
            self.timed("profiler", self._quietly, self._profiler.stop)

    @staticmethod
    def _quietly(call: Callable[[], None]) -> None:
        flush_streams()
        with silenced():
            call()

    def _begin(self) -> None:
        watching, self._is_on = self._watching, True
        watching.enter_context(global_hooks.register_module_forward_pre_hook(lambda *_: self.push("forward")))
        watching.enter_context(global_hooks.register_module_forward_hook(lambda *_: self.pop(), always_call=True))
        if cuda.on_gpu():
            torch.cuda.reset_peak_memory_stats()
            watching.enter_context(autograd.HOST_READS.patched(dict.fromkeys(autograd.HOST_READS.needs, self._read)))
        sampler = threading.Thread(target=self._sample, name="nbddp-profile", daemon=True)
        watching.callback(sampler.join)
        sampler.start()

    def _sample(self) -> None:
        before = time.perf_counter()
        while self._is_on:
            time.sleep(_SAMPLE_EVERY)
            now = time.perf_counter()
            if self._phases[-1] not in ("together", "stalled", "profiler"):
                self._lines[self._step][_line(sys._current_frames()[self._thread])] += now - before  # type: ignore[assignment]
            before = now

    def finish(self) -> None:
        if self._is_over or os.getpid() != self._pid:
            return
        self._is_on, self._is_over = False, True
        self._watching.close()
        report = m.Profiled(self._console.cell, ends=self._ends)
        with contextlib.suppress(RuntimeError):  # the cell may have left CUDA unusable
            if self._profiler and self._step < _TRACED.stop:
                self._quietly(self._profiler.stop)
            self._fill(report)
        self._console.send(report)

    def _fill(self, report: m.Profiled) -> None:
        steps = [step for step in _MEASURED if step < self._step]
        steps = steps if len(steps) >= 3 else list(range(1, self._step))
        on_gpu, on_host = ({step: defaultdict[str, float](float) for step in steps} for _ in range(2))
        events = self._traced()
        if cuda.on_gpu():
            cuda.synchronize()
            report.peak_memory = torch.cuda.max_memory_allocated()
        for mark, after in itertools.pairwise(self._marks):
            took = after.microseconds - mark.microseconds
            events.append({"ph": "X", "name": mark.phase, "pid": -1, "tid": 0, "ts": mark.microseconds, "dur": took})
            if mark.step in on_host and mark.phase != "profiler":
                on_host[mark.step][mark.phase] += took / 1e6
                seconds = mark.event.elapsed_time(after.event) / 1e3 if mark.event and after.event else took / 1e6
                on_gpu[mark.step]["rest" if mark.phase == "stalled" else mark.phase] += seconds
        report.steps, report.on_host = ([dict(step) for step in clock.values()] for clock in (on_gpu, on_host))
        report.lines, report.stalls = _per_step(self._lines, steps), _per_step(self._stalls, steps)
        report.trace = gzip.compress(json.dumps(events).encode(), 1)

    def _traced(self) -> list[dict[str, Any]]:
        if not self._profiler:
            return []
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(path := os.path.join(folder, "trace.json"))
            with open(path, encoding="utf-8", errors="replace") as file:
                trace = json.load(file, strict=False)
        base = trace.get("baseTimeNanoseconds", 0) / 1000
        return [event | {"ts": float(event.get("ts", 0)) + base} for event in trace["traceEvents"]]


def _line(frame: FrameType) -> Line:
    lines = ((caller.f_code.co_filename, line) for caller, line in traceback.walk_stack(frame))
    return next((line for line in lines if not is_library_file(line[0])), ("", 0))


def _per_step(by_step: dict[int, Counter[Line]], steps: list[int]) -> list[tuple[str, int, str, float]]:
    total = sum((by_step[step] for step in steps), Counter[Line]())
    return [(*line, linecache.getline(*line).strip(), seconds / len(steps)) for line, seconds in total.most_common(50)]
