"""The doctor on a healthy CPU machine, and a backend that the notebook registers."""

import pytest


@pytest.mark.slow
def test_the_doctor_passes_and_leaves_the_notebook_as_it_was(nb):
    nb.run("%%ddp\nmine = rank")
    state = "hash(bytes(torch.get_rng_state().tolist())), hash(str(sorted(os.environ.items())))"
    before = nb.on_ranks("os.getpid(), mine"), nb.value(state), set(nb.processes())
    cell = nb.run("%ddp doctor")
    passed = {line[6:18].strip() for line in cell.said.splitlines() if line.startswith("ok")}
    assert passed >= {"versions", "features", "start", "placement", "all-reduce", "DDP step", "recovery"}, cell.said
    assert "GB/s" in cell.said and "All checks passed" in cell.said
    assert cell.notices == ""
    assert (nb.on_ranks("os.getpid(), mine"), nb.value(state), set(nb.processes())) == before


def test_a_registered_backend_serves_a_cell_and_recovers_from_a_stop(nb):
    nb.run("""
        def stand_in(store, rank, size, timeout):
            return dist.ProcessGroupGloo(store, rank, size, timeout)
        if "smddp" not in dist.Backend.backend_list:
            dist.Backend.register_backend("smddp", stand_in, devices=["cpu"])
        model = nn.Linear(1, 1, bias=False)
    """)
    nb.run("%%ddp --backend smddp\nnet = DDP(model)\nnet(torch.full((1, 1), rank + 1.0)).sum().backward()")
    assert nb.value("model.weight.grad.item()") == 1.5
    before = nb.on_ranks("os.getpid(), dist.get_backend()")
    assert [backend for _, backend in before] == ["smddp"] * 2
    stuck = "%%ddp\nif rank: print('wait' + 'ing'); time.sleep(600)\ndist.barrier()"
    nb.fail(stuck, interrupt_on="waiting")
    assert nb.on_ranks("os.getpid(), dist.get_backend()") == before
