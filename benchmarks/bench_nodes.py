"""What several nodes cost: a warm cell, sending data, and the kernel's work for a cell as the pool grows.

    python benchmarks/bench_nodes.py [--rounds R] [--mib M]

The nodes are ipyparallel engines on this machine, with CPU ranks, so the link is loopback. That is the hardest link
for the ratio on data: on a slower one, both sides of the ratio wait for the wire.
"""

from __future__ import annotations

import argparse
import mmap
import multiprocessing
import os
import socket
import time
from multiprocessing.connection import Connection

from harness import IMPORTS, Kernel, judge, kernel, ratio, show

from nbddp._protocol import tls

CELL = "%%ddp\ntotal = float(model(torch.ones(16)).sum())"
ENGINES = """
import ipyparallel
cluster = ipyparallel.Cluster(n=4, log_level=40)
client = cluster.start_and_connect_sync()
"""
#: Times the part of a cell in which its data is on the way to the nodes.
TIME_TRANSFERS = """
_store = __import__("nbddp._kernel.api", fromlist=["current"]).current.variables._side.store
def _timed(*arguments, provide=_store.provide):
    global _transfer
    start = time.perf_counter()
    provide(*arguments)
    _transfer = time.perf_counter() - start
_store.provide = _timed
"""


def receive_streams(pipe: Connection, size: int) -> None:
    """The far end of the plain stream. Like a node, it keeps what it gets in new memory."""
    identity = tls.Identity()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pipe.send((identity.certificate, listener.getsockname()))
        incoming, outgoing = tls.accept(identity.context(pipe.recv(), server=True), listener, 60)
    incoming.settimeout(None)
    while True:
        rest = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        while rest:
            if not (count := incoming.recv_into(rest)):
                return
            rest = rest[count:]
        outgoing.sendall(b".")


def sending(nb: Kernel, mib: int, rounds: int) -> None:
    print(f"Sending {mib} MiB to one node")
    nb.run("%ddp start --ipyparallel client --nodes 1 -n 2 --devices cpu")
    nb.run(TIME_TRANSFERS)
    ours, theirs = multiprocessing.Pipe()
    receiver = multiprocessing.Process(target=receive_streams, args=(theirs, mib << 20), daemon=True)
    receiver.start()
    identity, (certificate, place) = tls.Identity(), ours.recv()
    ours.send(identity.certificate)
    incoming, outgoing = tls.dial(identity.context(certificate, server=False), *place)
    outgoing.settimeout(None)
    data, plain, transfers, cells = os.urandom(mib << 20), [], [], []
    with incoming, outgoing:
        for _ in range(rounds):
            start = time.perf_counter()
            outgoing.sendall(data)
            incoming.recv(1)
            plain.append(mib / (time.perf_counter() - start))
            nb.run(f"data = torch.rand({mib << 18})")
            cells.append(mib / nb.run("%%ddp\nprint(float(data[-1]))"))
            transfers.append(mib / nb.value("_transfer"))
    receiver.join()
    nb.run("del data")
    show("a plain TLS stream", plain, "MiB/s")
    show("nbddp's transfer", transfers, "MiB/s")
    show("the whole cell, with hashing and the local copy", cells, "MiB/s")
    judge("transfer / plain stream", ratio(transfers, plain), at_least=0.7)
    judge("whole cell / plain stream", ratio(cells, plain), at_least=0.7)


def warm_cells(nb: Kernel, rounds: int) -> tuple[list[float], list[float]]:
    """Seconds for each cell, and the kernel's own CPU seconds for a cell, by batches."""
    for _ in range(5):
        nb.run(CELL)
    seconds, work = [], []
    for _ in range(rounds):
        before = nb.value("time.process_time()")
        seconds += [nb.run(CELL) for _ in range(10)]
        work.append((nb.value("time.process_time()") - before) / 10)
    return seconds, work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--mib", type=int, default=512)
    options = parser.parse_args()

    with kernel("%load_ext nbddp", IMPORTS, "model = nn.Linear(16, 16)", ENGINES) as nb:
        try:
            nb.run("%ddp start -n 2 --devices cpu")
            alone, _ = warm_cells(nb, options.rounds)
            pools = {}
            for nodes, sizes in ((2, (1, 4, 16)), (4, (2,))):
                nb.run(f"%ddp start --ipyparallel client --nodes {nodes} -n 1 --devices cpu")
                for size in sizes:
                    nb.run(f"%ddp start -n {size}")
                    pools[nodes, nodes * size] = warm_cells(nb, options.rounds)
            print("A warm cell on 2 ranks")
            show("one machine", alone)
            show("two nodes", pools[2, 2][0])
            judge("two nodes / one machine", ratio(pools[2, 2][0], alone), at_most=2)
            print("The kernel's CPU time for a warm cell")
            for (nodes, ranks), (_, work) in pools.items():
                show(f"{ranks} ranks on {nodes} nodes", work)
            for name, larger, smaller in (
                ("32 ranks / 2 ranks", (2, 32), (2, 2)),
                ("4 nodes / 2 nodes", (4, 8), (2, 8)),
            ):
                print(f"  {name:52} {ratio(pools[larger][1], pools[smaller][1]):.3g}")
            sending(nb, options.mib, options.rounds)
        finally:
            nb.run("%ddp stop\ncluster.stop_cluster_sync()", may_fail=True)


if __name__ == "__main__":
    main()
