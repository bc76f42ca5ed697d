"""Five nodes on loopback, which are ipyparallel engines on this machine."""

import pytest

pytestmark = pytest.mark.slow

COUNTING = """
import ipyparallel
from nbddp._protocol.network import NetworkChannel
client = ipyparallel.Cluster(n=5, log_level=40).start_and_connect_sync()
def counting(channel, frame, write=NetworkChannel._write, sent=[]):
    sent.append(len(frame)); write(channel, frame)
NetworkChannel._write = counting
"""


def test_the_kernel_sends_data_twice_and_the_nodes_pass_it_on(open_notebook):
    pytest.importorskip("ipyparallel")
    nb = open_notebook(env={"IPYTHONDIR": "ipython"})
    nb.run(COUNTING)
    try:
        nb.run("%ddp start --ipyparallel client -n 1 --devices cpu", timeout=250)
        nb.run("data = [torch.randint(9, (size << 20,), dtype=torch.uint8) for size in (40, 20, 1)]")
        look = "[part.sum().item() for part in data]"
        assert nb.on_ranks(look) == [nb.value(look)] * 5
        assert 2 * 61 < nb.value("sum(counting.__defaults__[1])") / 2**20 < 2 * 61 + 1
    finally:
        nb.run("%ddp stop\nclient.cluster.stop_cluster_sync()")
