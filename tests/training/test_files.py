"""`save` and `barrier` on real ranks, and the guard against several ranks writing one file."""

import io
import os
import pickle
import time

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import nbddp
from nbddp._training.guards import same_file


def test_every_rank_finds_rank_0s_file_as_soon_as_save_returns(three, tmp_path):
    path = tmp_path / "new/a.pt"

    def work():
        found = []
        for turn in range(10):
            nbddp.save({"turn": turn, "rank": nbddp.rank()}, path)
            found.append(torch.load(path))
        return found

    assert three.quietly(work) == [[{"turn": turn, "rank": 0} for turn in range(10)]] * 3
    assert os.listdir(path.parent) == ["a.pt"]


def test_no_rank_passes_a_barrier_before_all_have_come(three, tmp_path):
    def work():
        time.sleep(0.1 * nbddp.rank())
        (tmp_path / str(nbddp.rank())).touch()
        nbddp.barrier()
        return sorted(os.listdir(tmp_path))

    assert three.quietly(work) == [["0", "1", "2"]] * 3


def test_models_are_saved_without_their_wrappers(two, tmp_path):
    def work():
        model = nn.Sequential(nn.Linear(2, 1))
        nested = nn.Sequential(torch.compile(model, backend="eager"))
        wrapped = [nbddp.prepare(model), DDP(model), torch.compile(DDP(model), backend="eager")]
        nbddp.save({"wrapped": wrapped, "nested": nested}, tmp_path / "a.pt")
        return model(torch.ones(2)).item()

    expected, _ = two.quietly(work)
    saved = torch.load(tmp_path / "a.pt", weights_only=False)
    model = saved["nested"][0]
    assert type(model) is nn.Sequential and all(other is model for other in saved["wrapped"])
    assert model(torch.ones(2)).item() == expected and b"nbddp" not in (tmp_path / "a.pt").read_bytes()


def test_a_sharded_model_is_saved_whole(two, tmp_path):
    def work():
        from torch.distributed.fsdp import fully_shard

        from nbddp._objects import dispatch

        dispatch.load_extensions()
        model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
        expected = model(torch.ones(4)).item()
        fully_shard(model, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
        nbddp.save(model.state_dict(), tmp_path / "state.pt")
        nbddp.save(model, tmp_path / "model.pt")
        return expected

    expected, _ = two.quietly(work)
    model = torch.load(tmp_path / "model.pt", weights_only=False)
    assert type(model) is nn.Sequential and model(torch.ones(4)).item() == expected
    torch.testing.assert_close(torch.load(tmp_path / "state.pt"), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda folder: nbddp.save([torch.ones(9), (n for n in ())], folder / "a.pt"), "TypeError: nbddp.save"),
        (lambda folder: nbddp.save(folder / "a.pt", {}), "an object and then a path"),
        (lambda folder: nbddp.save(1, folder), "is a folder"),
        (lambda folder: nbddp.save(1, folder / "a.pt/b/c.pt"), "NotADirectoryError"),
        (lambda folder: nbddp.barrier() if nbddp.rank() else nbddp.save(1, folder / "a.pt"), "different helpers"),
    ],
)
def test_a_save_that_fails_does_so_on_every_rank_and_keeps_the_old_file(two, tmp_path, call, error):
    (tmp_path / "a.pt").write_text("old")
    assert error in two.error(call, tmp_path)
    assert os.listdir(tmp_path) == ["a.pt"] and (tmp_path / "a.pt").read_text() == "old"


def test_save_in_one_process_writes_through_a_link_and_keeps_permissions(tmp_path, capsys):
    (tmp_path / "a.pt").touch(0o600)
    (tmp_path / "link").symlink_to("a.pt")
    nbddp.barrier()
    nbddp.save([1], tmp_path / "link")
    assert torch.load(tmp_path / "a.pt") == [1] and (tmp_path / "a.pt").stat().st_mode & 0o777 == 0o600
    assert not capsys.readouterr().err
    nbddp.save([1], tmp_path / "a.csv")
    assert "in torch's format" in capsys.readouterr().err


def told(ranks, folder, write, **options):
    def work():
        from nbddp import _host

        os.chdir(folder)
        write(folder)
        same_file.end_cell()
        return {key: value for key, (value, *_) in _host.current.offers.items()}

    evidence = {}
    for rank, offers in enumerate(ranks.run(work, **options)):
        for key, value in offers.items():
            evidence.setdefault(key, {})[rank] = value
    return same_file.notice(evidence)


def in_turn(folder):
    with nbddp.first():
        (folder / "a.txt").write_text("same")


def through_a_library(folder):
    scope = {}
    exec(compile("def run(cache_dir): open(cache_dir + '/a', 'w').close()", "/site-packages/lib.py", "exec"), scope)
    scope["run"](str(folder))


CLASHES = {
    "open": lambda folder: open("a.txt", mode="w").close(),
    "pathlib": lambda folder: (folder / "a.txt").write_text("x"),
    "savetxt": lambda folder: np.savetxt("a.csv", np.ones(2)),
    "a suffix that the library adds": lambda folder: np.save("a", np.ones(2)),
    "pandas": lambda folder: pd.DataFrame({"x": [1]}).to_csv(folder / "a.csv"),
    "torch.save": lambda folder: torch.save(1, f="a.pt"),
    "two names for it": lambda folder: open("a.txt" if nbddp.rank() else folder / "./a.txt", "w").close(),
}
HEALTHY = {
    "one rank": lambda folder: nbddp.rank() or np.savetxt("a.csv", np.ones(2)),
    "a file each": lambda folder: torch.save(1, f"{nbddp.rank()}.pt"),
    "appending": lambda folder: open("a.txt", "a").close(),
    "nowhere": lambda folder: open(os.devnull, "w").close(),
    "a buffer": lambda folder: torch.save(1, io.BytesIO()),
    "save": lambda folder: nbddp.save(1, "a.pt"),
    "first": in_turn,
    "a library's cache": through_a_library,
}


@pytest.mark.parametrize("name", CLASHES)
def test_a_file_that_several_ranks_write_is_named(two, tmp_path, name):
    assert "ranks 0, 1 each wrote" in told(two, tmp_path, CLASHES[name])
    assert not told(two, tmp_path, CLASHES[name], active=())


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_writes_give_no_notice(two, tmp_path, name):
    assert not told(two, tmp_path, HEALTHY[name])


def test_two_ranks_of_three_are_enough(three, tmp_path):
    assert "ranks 1, 2 each wrote 'a.pt'," in told(three, tmp_path, lambda _: nbddp.rank() and torch.save(1, "a.pt"))


def test_watched_functions_are_pickled_as_before(two):
    for pickled in two.run(lambda: pickle.dumps((open, torch.save))):
        assert pickle.loads(pickled) == (open, torch.save)


def test_in_a_notebook(nb, tmp_path):
    nb.run("import io; opener = io.open")
    cell = nb.run("%%ddp\nnp.savetxt('submission.csv', nbddp.shard(np.arange(10)))\nkept = [opener, open]")
    assert cell.notices.count("nbddp:") == 1 and "'submission.csv'" in cell.notices and "gather" in cell.notices
    assert nb.value("kept == [io.open] * 2")
    nb.run("class Net(nn.Linear): pass\nmodel = Net(1, 1)")
    assert not nb.run("%%ddp\nnbddp.save(nbddp.prepare(model), 'a.pt')").notices
    assert nb.value("torch.equal(torch.load('a.pt', weights_only=False).weight, model.weight)")
    assert "nbddp.save" in nb.fail("%%ddp\nif rank == 0:\n    nbddp.save(model, 'b.pt')").text


def test_the_notebooks_log_file_says_which_rank_wrote_each_line(nb, tmp_path):
    nb.run("""
        import logging
        log = logging.getLogger("a_training"); log.addHandler(logging.FileHandler("train.log", "w"))
        log.warning("before")
    """)
    nb.run("%%ddp\nlog.warning('one\\ntwo')")
    nb.run("log.warning('after'); log.handlers.pop().close()")
    first, *middle, last = (tmp_path / "train.log").read_text().splitlines()
    assert (first, last) == ("before", "after")
    assert sorted(middle) == ["[rank 0] one", "[rank 0] two", "[rank 1] one", "[rank 1] two"]
