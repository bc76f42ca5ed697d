"""Saves a training run at the boundaries between batches, and takes it up again there. Runs on every rank together.

A resumed epoch runs its first lines again before its loop goes on. So the objects are put back twice: at once, and
again as that loop begins, which undoes what those lines did to them.
"""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from nbddp import _host
from nbddp._training import pytrees, world
from nbddp._training.checkpoints import contents, folder
from nbddp._training.checkpoints.folder import CALLER
from nbddp._training.collectives.exchange import agreed, by_rank, exchange
from nbddp._training.data import loader_seeds, prepared_loader
from nbddp._training.data.prepared_loader import PreparedLoader, Resume

#: The ranks agree about this often, and at least every so many steps, on whether it is time or a stop has come.
_LOOK_EVERY, _MOST_UNLOOKED = 0.5, 50
#: A stop waits this long for the next boundary, or for three steps if that is longer.
_PATIENCE = 10.0


def checkpoint(
    path: str | os.PathLike[str],
    objects: Mapping[str, Any],
    steps: int | None = None,
    seconds: float | None = 600,
    keep: int = 2,
) -> Resumable:
    """Save `objects` in the folder `path` as training goes on. If it has a checkpoint, restore them in place first.

    They are saved every `steps` batches or `seconds`, at the end of each epoch, and on a stop. The last `keep` files
    are kept. Loop over the result's `epochs(n)`, and inside that over a prepared loader that is among the objects.
    """
    world.ensure_group()

    def check() -> object:
        _check_arguments(objects, steps, seconds, keep)
        return os.fspath(path), list(objects), steps, seconds

    if len(set(map(repr, given := agreed(CALLER, check)))) > 1:
        raise ValueError(f"{CALLER}: its arguments differ between ranks ({by_rank(given)}). Pass the same on all.")
    run = Resumable(Path(path).expanduser().absolute(), dict(objects), steps, seconds, keep)
    agreed(CALLER, run._check_objects)
    if file := folder.latest(run.path):
        run._resume(file)
    run._attach()
    return run


def _check_arguments(objects: Any, steps: Any, seconds: Any, keep: Any) -> None:
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise TypeError('it takes a path and then a dict by name, such as {"model": net, "batches": batches}.')
    for name, value in (("steps", 1 if steps is None else steps), ("keep", keep)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} must be a whole number from 1, not {value!r}.")
    if seconds is not None and not (isinstance(seconds, int | float) and seconds >= 0):
        raise ValueError(f"seconds must be a number from 0, or None, not {seconds!r}.")
    for name, obj in objects.items():
        if isinstance(obj, DataLoader) and not contents.has_state(obj):
            raise TypeError(f"{name!r} is a plain DataLoader. Pass what nbddp.prepare makes of it.")
        if not (isinstance(obj, PreparedLoader) or contents.can_be_restored(obj)):
            raise TypeError(f"{name!r} is a {type(obj).__name__}, which cannot be restored in place. Put it in a dict.")
    if steps and not any(isinstance(obj, PreparedLoader) for obj in objects.values()):
        raise ValueError("steps counts the batches of a prepared loader. Put that among the objects.")


class Resumable:
    """What `checkpoint` returns."""

    def __init__(self, path: Path, objects: dict[str, Any], steps: int | None, seconds: float | None, keep: int):
        self.path, self._steps, self._seconds, self._keep = path, steps, seconds, keep
        self._loaders = {name: obj for name, obj in objects.items() if isinstance(obj, PreparedLoader)}
        self._objects = {name: obj for name, obj in objects.items() if name not in self._loaders}
        #: The batches and the epochs that are finished, in this run and in those that it goes on from.
        self.step = self.epoch = 0
        #: The checkpoint from the middle of an epoch, until its loop goes on.
        self._unfinished: Path | None = None

    def __repr__(self) -> str:
        return f"<nbddp.checkpoint in {str(self.path)!r}, at step {self.step} of epoch {self.epoch}>"

    def epochs(self, count: int) -> Iterator[int]:
        """The epochs below `count` that are not finished."""
        follower = self._attach()
        try:
            while self.epoch < count:
                yield self.epoch
                self.epoch, self._unfinished = self.epoch + 1, None
                follower.end_epoch()
        finally:
            folder.wait()

    def _attach(self) -> _Follower:
        follower = _Follower(self)
        prepared_loader.followers.update(dict.fromkeys(self._loaders.values(), follower))
        return follower

    def _check_objects(self) -> None:
        for name, obj in self._objects.items():
            if isinstance(obj, dict | list):  # the others may need every rank, and are checked when they are saved
                contents.state_of(obj, f"objects[{name!r}]", copying=False)

    def _outlines(self) -> dict[str, list[str]]:
        return {name: contents.outline(obj) for name, obj in self._objects.items()} | {
            name: loader.outline() for name, loader in self._loaders.items()
        }

    def _resume(self, file: Path) -> None:
        saved, outlines = folder.read(file), self._outlines()
        for name in {**saved["outlines"], **outlines}:
            pairs = itertools.zip_longest(saved["outlines"].get(name, ()), outlines.get(name, ()), fillvalue="nothing")
            if differing := next((pair for pair in pairs if pair[0] != pair[1]), None):
                raise ValueError(
                    f"{CALLER}: {file} is of another run. For {name!r} it has {differing[0]}, where there is now "
                    f"{differing[1]}. Nothing was changed. Give this run another path."
                )
        self._put_back(saved)
        for name, loader in self._loaders.items():
            loader.go_to(saved["loaders"][name]["at_epoch"])
        if saved["streams"]:
            loader_seeds.restore(_own(saved["streams"], saved["ranks"]))
        self.step, self.epoch = saved["step"], saved["epoch"]
        self._unfinished = file if saved["counter"] else None
        _host.current.tell(f"resuming from {file}, at step {self.step} (epoch {self.epoch}).")

    def _put_back(self, saved: dict[str, Any]) -> None:
        own = saved["per_rank"][world.rank()] if saved["ranks"] == world.world_size() else {}
        for name, obj in self._objects.items():
            contents.restore(obj, own.get(name, saved["objects"][name]))
        contents.restore_gradients(self._objects, saved["gradients"])


def _own(streams: list[Any], ranks: int) -> loader_seeds.States:
    """On another number of ranks, all take rank 0's CPU streams."""
    states = loader_seeds.thawed(streams[world.rank() if ranks == world.world_size() else 0])
    has_gpu = ranks == world.world_size() and world.device().type == "cuda"
    return {name: state for name, state in states.items() if name != "cuda" or has_gpu}


class _Follower:
    """Hears from a run's loaders. It lasts for one cell, and stays in its process."""

    def __init__(self, run: Resumable) -> None:
        self._run, self._names = run, {loader: name for name, loader in run._loaders.items()}
        self._saved = self._looked = time.monotonic()
        self._looked_at, self._look_at = run.step, run.step + 1
        self._begin_epoch()

    def _begin_epoch(self) -> None:
        self._at_epoch = {name: loader.position() for name, loader in self._run._loaders.items()}
        self._streams = loader_seeds.frozen(loader_seeds.capture_all())
        #: By loader, its latest pass in this epoch: which it is, what it began from, and the batches done.
        self._passes: dict[str, dict[str, Any]] = {}
        #: The loaders whose loops are running, from the outermost. The first one's batches are the steps.
        self._running: list[str] = []
        self._resumes: dict[str, Any] = {}

    def end_epoch(self) -> None:
        self._begin_epoch()
        self._save(None)

    def starting(self, loader: PreparedLoader) -> Resume | None:
        run, name = self._run, self._names[loader]
        number = self._passes.get(name, {}).get("number", 0) + 1
        if run._unfinished and not self._resumes:
            self._resumes = folder.read(run._unfinished)
        saved = self._resumes
        then = saved["loaders"][name]["pass"] if saved else None
        resume = None
        if then and number <= then["number"]:
            resume = self._resume(loader, name, then, is_over=number < then["number"] or not then["running"])
        with loader_seeds.shared():
            streams = loader_seeds.frozen(loader_seeds.capture_all())
        done = resume.skip if resume and resume.skip is not None else 0
        self._passes[name] = {"number": number, "position": loader.position(), "streams": streams, "done": done}
        return resume

    def _resume(self, loader: PreparedLoader, name: str, then: dict[str, Any], is_over: bool) -> Resume:
        saved, run = self._resumes, self._run
        loader.go_to(then["position"])
        with loader_seeds.shared():
            loader_seeds.restore(_own(saved["loaders"][name]["streams"], saved["ranks"]))
        if is_over:
            return Resume(None, lambda: None)
        skip = then["done"] * saved["ranks"] // world.world_size() if loader.per_rank else then["done"]
        streams = _own(saved["in_loop"], saved["ranks"]) if saved["ranks"] == world.world_size() else {}
        if name == saved["counter"]:
            run._put_back(saved)
            run._unfinished = None
        return Resume(skip, lambda: loader_seeds.take_up(streams))

    def began(self, loader: PreparedLoader) -> None:
        self._running.append(self._names[loader])
        if len(self._running) == 1:
            _host.current.defer_stops(_PATIENCE)

    def stepped(self, loader: PreparedLoader) -> None:
        """Its loop has finished with a batch, and asks for the next."""
        run, name = self._run, self._names[loader]
        self._passes[name]["done"] += 1
        if name != self._running[0] or run._unfinished:
            return
        run.step += 1
        is_time, stop = self._look() if run.step >= self._look_at else (False, False)
        if stop or is_time or (run._steps and run.step % run._steps == 0):
            self._save(name, stop)

    def ended(self, loader: PreparedLoader, finished: bool) -> None:
        name = self._names[loader]
        try:
            if finished and self._running[:1] == [name] and not self._run._unfinished and self._look()[1]:
                self._save(name, stop=True)
        finally:
            if name in self._running:
                self._running.remove(name)
                if not self._running:
                    _host.current.defer_stops(0)

    def _look(self) -> tuple[bool, bool]:
        """Whether it is time by rank 0's clock, and whether any rank has been told to stop."""
        run, now = self._run, time.monotonic()
        per_step = (now - self._looked) / max(run.step - self._looked_at, 1)
        is_time = run._seconds is not None and now - self._saved >= run._seconds
        views = exchange(CALLER, (is_time, _host.current.stop_is_due, per_step))
        is_time, _, per_step = views[0]
        interval = min(_LOOK_EVERY, run._seconds if run._seconds is not None else _LOOK_EVERY)
        self._looked, self._looked_at = now, run.step
        self._look_at = run.step + min(max(int(interval / max(per_step, 1e-9)), 1), _MOST_UNLOOKED)
        _host.current.defer_stops(max(_PATIENCE, 3 * per_step))
        return is_time, any(stop for _, stop, _ in views)

    def _save(self, counter: str | None, stop: bool = False) -> None:
        """`counter` is the loader in the middle of whose loop this is."""
        run, is_first = self._run, world.rank() == 0
        if stop:
            _host.current.defer_stops(float("inf"))
        folder.wait()
        objects, differing = {}, {}
        for name, obj in run._objects.items():
            may_differ = not contents.has_state(obj)
            objects[name] = contents.state_of(obj, f"objects[{name!r}]", copying=is_first or may_differ)
            if may_differ and len(set(exchange(CALLER, pytrees.fingerprint(objects[name])))) > 1:
                differing[name] = objects[name]
        gradients = contents.gradients_of(run._objects, copying=is_first)
        of_passes = {name: found["streams"] for name, found in self._passes.items()}
        own = differing, self._streams, loader_seeds.frozen(loader_seeds.capture_all()), of_passes
        per_rank, streams, in_loop, passes = zip(*exchange(CALLER, own), strict=True)
        if is_first:
            saved = {
                "step": run.step,
                "epoch": run.epoch,
                "ranks": world.world_size(),
                "counter": counter,
                "objects": objects,
                "gradients": gradients,
                "per_rank": list(per_rank),
                "outlines": run._outlines(),
                "streams": list(streams),
                "in_loop": list(in_loop),
                "loaders": self._of_loaders(passes),
            }
            folder.write(run.path, saved, run._keep)
        self._saved = time.monotonic()
        if stop:
            folder.wait()
            exchange(CALLER, None)
            _host.current.stop_now()

    def _of_loaders(self, streams: tuple[dict[str, Any], ...]) -> dict[str, Any]:
        found: dict[str, Any] = {
            name: {"at_epoch": position, "pass": None} for name, position in self._at_epoch.items()
        }
        for name, of_pass in self._passes.items():
            found[name]["pass"] = {key: value for key, value in of_pass.items() if key != "streams"}
            found[name]["pass"]["running"] = name in self._running
            if name in self._running[1:]:  # its current batch is finished too, but its loop has yet to ask again
                found[name]["pass"]["done"] += 1
            found[name]["streams"] = [of_rank[name] for of_rank in streams]
        return found
