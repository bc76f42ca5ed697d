"""Real gloo ranks that stay up between tests, and run functions the way a pool runs cells, guards included."""

import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import cloudpickle
import torch
import torch.distributed as dist

from nbddp import _host
from nbddp._training import cell_boundary, guards

DEADLINE = 120


class RecordingHost(_host.Host):
    def __init__(self, active):
        super().__init__()
        self.device = "cpu"
        self.guards, self.notices, self.offers = frozenset(active), [], {}

    def notice(self, text):
        self.notices.append(text)

    def compare(self, key, value, *, if_same="", if_different="", topic=""):
        self.offers.setdefault(key, (value, if_same, if_different, topic or key))


class Ranks:
    """`run(function)` gives its result on each rank. `notices` are those of the last run, each once."""

    def __init__(self, size):
        self.size, self.notices, self._workers = size, [], []

    def run(self, function, *args, active=guards.NAMES):
        if not self._workers:
            self._start()
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        request = cloudpickle.dumps((function, args, active))
        for _, pipe in self._workers:
            pipe.send_bytes(request)
        try:
            results, notices, offers = zip(*self._replies(), strict=True)
        except BaseException:
            self.close()  # the other ranks may be in a collective
            raise
        said = [text for mine in notices for text in mine]
        by_topic = {}
        for key, (_, if_same, if_different, topic) in offers[0].items():
            if all(key in mine for mine in offers) and not by_topic.get(topic):
                by_topic[topic] = if_same if len({mine[key][0] for mine in offers}) == 1 else if_different
        self.notices = [text for text in dict.fromkeys([*said, *by_topic.values()]) if text]
        return list(results)

    def quietly(self, function, *args):
        results = self.run(function, *args)
        assert not self.notices, self.notices
        return results

    def error(self, function, *args):
        """The error that the function raises, which must be the same on every rank and leave them usable."""

        def attempt():
            try:
                function(*args)
            except Exception as error:
                dist.barrier()
                return f"{type(error).__name__}: {error}"

        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        errors = self.run(attempt)
        assert errors[0] and errors == errors[:1] * self.size, errors
        return errors[0]

    def close(self):
        for process, pipe in self._workers:
            pipe.close()
            process.kill()
            process.join()
        if self._workers:
            self._folder.cleanup()
        self._workers = []

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch._dynamo", "pandas", "nbddp._training.prepare"])
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(rank, self.size, self._folder.name, theirs))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def _replies(self):
        waiting, replies = {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}, {}
        while waiting:
            ready = wait(list(waiting), DEADLINE)
            assert ready, f"ranks {sorted(waiting.values())} hang"
            for pipe in ready:
                rank = waiting.pop(pipe)
                failure, replies[rank] = cloudpickle.loads(pipe.recv_bytes())
                assert not failure, f"rank {rank} of {self.size}:\n{failure}"
        return [replies[rank] for rank in range(self.size)]


def _serve(rank, size, folder, pipe):
    os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size))
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    multiprocessing.set_start_method("fork", force=True)  # for DataLoader workers, as on a pool
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=size)
    guards.install()
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            reply = cloudpickle.dumps((None, _cell(*cloudpickle.loads(request))))
        except BaseException:
            reply = cloudpickle.dumps((traceback.format_exc(), None))
        pipe.send_bytes(reply)


def _cell(function, args, active):
    host = _host.current = RecordingHost(active)
    torch.manual_seed(0)
    cell_boundary.begin_cell()
    try:
        result = function(*args)
    finally:
        cell_boundary.end_cell()
    return result, host.notices, host.offers
