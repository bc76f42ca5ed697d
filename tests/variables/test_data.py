"""Large data is held once, goes by reference where it can, and is freed."""

import psutil
import pytest
from kernel import wait_until

SIZE = 128 << 20


def private_memory(pids):
    return sum(psutil.Process(pid).memory_full_info().uss for pid in pids)


def segments(nb):
    """The distinct shared files that the kernel and its processes hold, and their sizes."""
    found = {}
    for process in (psutil.Process(nb.pid), *nb.processes()):
        for line in open(f"/proc/{process.pid}/maps"):  # noqa: SIM115
            if "memfd:nbddp" in line:
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                found[line.split()[4]] = end - start
    return found


@pytest.mark.parametrize(
    ("make", "read"),
    [
        ("TensorDataset(torch.rand(1 << 25))", "data.tensors[0].sum()"),
        ("__import__('pandas').DataFrame(np.random.rand(1 << 22, 4))", "data.iloc[::64].sum()"),
        ("[np.random.rand(1 << 16) for _ in range(256)]", "sum(map(np.sum, data))"),
        ("nbddp.share([{'text': str(n) * 200} for n in range(100_000)])", "sum(len(r['text']) for r in data)"),
    ],
)
def test_ranks_that_read_data_do_not_copy_it(nb, make, read):
    pids = nb.on_ranks("__import__('pandas').DataFrame([1]).sum() is None or os.getpid()")
    nb.run(f"data = {make}")
    before = private_memory(pids)
    nb.run(f"%%ddp\n{read};")
    assert private_memory(pids) - before < SIZE / 2


def test_shared_data_is_the_very_file_that_the_ranks_map_and_stays_writable(nb):
    nb.run("data = nbddp.share(torch.arange(1 << 22))")
    held = segments(nb)
    assert nb.on_ranks("data[-1].item()") == [(1 << 22) - 1] * 2
    assert segments(nb) == held and len(held) == 1
    nb.run("data[0] = 5")
    nb.run("%%ddp\ndata[1] = rank + 7")
    assert nb.on_ranks("data[:2].tolist()") == [[5, 7], [5, 8]]


def test_shared_records_of_a_notebook_class_reach_loader_workers(nb):
    nb.run(
        "class Row:\n    def __init__(self, n): self.t = torch.arange(9)[n]\nrows = nbddp.share([Row(n) for n in range(4)])"
    )
    assert nb.value("len(rows), isinstance(rows[-1], Row), len(rows[1:])") == (4, True, 3)
    assert (
        nb.on_ranks("[int(t) for t in DataLoader(rows, num_workers=1, collate_fn=lambda b: b[0].t)]")
        == [[0, 1, 2, 3]] * 2
    )
    assert "not a dict" in nb.fail("nbddp.share({})").text


def test_memory_mapped_arrays_go_by_reference(nb):
    nb.run("np.save('a.npy', np.arange(1 << 20)); data = np.load('a.npy', mmap_mode='r'); part = data[5:]")
    assert nb.on_ranks("os.path.basename(data.filename), int(part[0])") == [("a.npy", 5)] * 2
    assert segments(nb) == {}


def test_deleting_or_replacing_data_frees_it_everywhere(nb):
    def descriptors():
        return sum(process.num_fds() for process in (psutil.Process(nb.pid), *nb.processes()))

    nb.run("%%ddp\npass")
    before = descriptors()
    for _ in range(10):
        nb.run("data = torch.rand(1 << 20)")
        nb.run("%%ddp\nresult = data + rank")
    nb.run("del data, result")
    wait_until(lambda: segments(nb) == {} and descriptors() <= before)


def test_a_del_in_the_cell_frees_at_once(nb):
    nb.run("import weakref; data = [torch.ones(3)]")
    nb.run("%%ddp\nseen = weakref.ref(data[0])\ndel data\nfreed = seen() is None")
    assert nb.value("freed")


def test_data_that_cannot_fit_is_refused_by_name_and_size(nb):
    nb.run(
        "import psutil; sets = {'train': [np.empty(psutil.virtual_memory().total // 3, np.uint8) for _ in range(4)]}"
    )
    text = nb.fail("%%ddp\nlen(sets)").text
    assert "`sets['train'][" in text and "GiB" in text and "does not fit" in text
    assert nb.on_ranks("rank") == [0, 1]


def test_nesting_too_deep_for_pickle_gets_a_clear_message(nb):
    nb.run("deep = ()\nfor _ in range(100_000): deep = (deep,)")
    text = nb.fail("%%ddp\nlen(deep)").text
    assert "`deep`" in text and "nested too deeply" in text


def test_a_change_in_any_chunk_of_a_very_large_buffer_is_seen(nb):
    nb.run("big = torch.zeros(40_000_000)")
    for index in (0, 20_000_000, -1):
        nb.run(f"big.numpy()[{index}] = 1")
        nb.run(f"%%ddp\nbig[{index}] += 1")
        assert nb.value(f"big[{index}].item()") == 2
