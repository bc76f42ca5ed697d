"""A run that goes on while the notebook runs other cells. Runs in the kernel.

Its thread only drives it and shows it. The notebook's variables change in `collect`, between cells, and until then
plain cells leave the ledger alone. All else that needs the pool waits for the run.
"""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from nbddp._errors import NbddpError, RankError
from nbddp._kernel.advice import failures
from nbddp._kernel.run import places
from nbddp._kernel.session import Session
from nbddp._kernel.stop_button import ONE_PRESS
from nbddp._kernel.views.screen import Screen
from nbddp._objects.names import Names
from nbddp._objects.table import UNBOUND
from nbddp._options import CellOptions
from nbddp._protocol import messages as m


class Background:
    def __init__(self, session: Session, order: m.Run, names: Names, options: CellOptions) -> None:
        """Inside `session.working`. The ranks are running when this returns."""
        self._session, self._binds, order.background = session, names.binds, True
        self.name = f"the background run of {places.name_of(order.file)}"
        self._screen = screen = Screen(session.shell, options.quiet or session.settings.quiet)
        try:
            with session.shown_on(screen):
                plan = session.prepare(order, names, options, screen)
                session.variables.begin_background()
                self.run = session.begin(plan, screen)
        except BaseException as error:
            session.variables.end_background()
            screen.close(error)
            raise
        #: The notebook's variables as the run began, until a plain cell binds them anew.
        self._values = {name: session.namespace.get(name) for name in session.namespace.user_names()}
        self._rebound: set[str] = set()
        self._prompts: queue.SimpleQueue[tuple[Callable[[], None], Future[None]]] = queue.SimpleQueue()
        self._is_attended = False
        self._pressed = float("-inf")
        self._crash: BaseException | None = None
        self._over = threading.Event()
        screen.detach(self.stop)
        session.background = self
        threading.Thread(target=self._drive, name="nbddp-background", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        return self._over.is_set()

    def stop(self) -> None:
        """As a press of the stop button, to which a double-click is one."""
        if time.monotonic() - self._pressed >= ONE_PRESS:
            self._pressed = time.monotonic()
            self.run.stop()

    def note_plain_cell(self, binds: Iterable[str]) -> None:
        """After each. A value that it has replaced is not kept alive for the hours that the run may take."""
        namespace = self._session.namespace
        self._rebound.update(binds, set(namespace.user_names()) - self._values.keys())
        self._rebound.update(name for name, value in self._values.items() if namespace.get(name) is not value)
        self._values = {name: value for name, value in self._values.items() if name not in self._rebound}

    def wait(self, attend: bool = True) -> None:
        """Until the run ends. The stop button ends only the waiting. With `attend`, its prompts open here."""
        self._is_attended = attend and self._session.can_ask()
        try:
            while not self._over.wait(0.05):
                if not self._prompts.empty():
                    self._open(*self._prompts.get())
        except KeyboardInterrupt:
            why = f"the waiting was stopped, and {self.name} goes on. `%ddp cancel` stops it"
            raise failures.stopped([], why) from None
        finally:
            self._is_attended = False

    def make_way(self) -> None:
        if not self.has_ended:
            self._session.say(f"this cell waits for {self.name} to end. `%ddp cancel` stops that run.")
            self.wait()
        self.collect()

    def collect(self, is_awaited: bool = False) -> None:
        """Once it has ended. Whatever it would have raised is kept for `%ddp wait`."""
        session, run = self._session, self.run
        with session.working(beside=True):
            if session.background is not self:
                return
            self.note_plain_cell(())
            error = self._crash
            try:
                run.plan.rebound = self._rebound
                session.finish(run)
                session.variables.notices.note_bound(self._binds, set())
            except (NbddpError, RankError, KeyboardInterrupt) as raised:
                error = error or raised.with_traceback(None)
            finally:
                session.background = None
                session.variables.end_background()
                session.variables.unbind("@result")
        session.unraised = error
        if error and not is_awaited and not isinstance(error, KeyboardInterrupt):
            session.say(f"{self.name} has failed: {error!s:.300}. Its cell, and `%ddp last`, have the whole error.")

    # On the run's own thread.

    def _drive(self) -> None:
        session, screen = self._session, self._screen
        session.turn.acquire()
        try:
            with session.speaking_through(screen.outlet):
                try:
                    self.run.drive(self._between_steps, attendant=self)
                    error = failures.error_of(self.run.result, self.run.plan.timeout, lambda name: [])
                except Exception as crash:  # of nbddp's own; the ranks have been ended
                    error = self._crash = crash
                for label, display in screen.output.distinct_results():
                    screen.output.labelled(display, label)
                screen.close(error)
                if error:
                    screen.outlet.show_error(error)
                screen.outlet.flush("stdout", "stderr")
        finally:
            session.turn.release()
            self._over.set()

    def _between_steps(self) -> int:
        self._session.turn.let_others_in()
        return 0

    def is_there(self) -> bool:
        return self._is_attended

    def attend(self, prompt: Callable[[], None]) -> bool:
        """Only the main thread has the input box. Returns whether the prompt was answered."""
        done: Future[None] = Future()
        self._prompts.put((prompt, done))
        while not done.done():
            if not self._is_attended and done.cancel():
                return False
            time.sleep(0.02)
        return done.exception() is None

    def _open(self, prompt: Callable[[], None], done: Future[None]) -> None:
        if done.set_running_or_notify_cancel():
            try:
                with self._screen.outlet.here():
                    prompt()
            except BaseException as error:
                self._is_attended = False
                done.set_exception(error)
                raise
            done.set_result(None)


def peek(session: Session, name: str, rank: int) -> Any:
    with session.working(beside=True):
        run = session.background.run if session.background else None
        if run is not None and rank in run.plan.ranks:
            value = session.variables.peek_at_rank(name, rank, run.machine.cell)
            if value is not UNBOUND:
                return value
        return session.variables.copy_of(name, rank)
