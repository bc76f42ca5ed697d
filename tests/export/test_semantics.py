"""One long notebook, exported and run once on two real ranks. Each test reads the part that it is about."""

import pytest
from export.scripts import IMPORTS, Run, export, world

CELLS = [
    IMPORTS,
    # Set-up that no two processes would compute alike.
    """
    import time, uuid
    class Config: lr = 0.5
    train, test = random_split(range(40), [30, 10])
    rng = np.random.default_rng()
    noise = rng.normal(size=3)
    records = [{"id": uuid.uuid4().hex, "config": Config()} for _ in range(6000)]
    run_name = uuid.uuid4().hex
    vocabulary = set("the quick brown fox jumps over a lazy dog".split())
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    first_layer = model[0]
    say("shared cell", (nbddp.rank(), nbddp.world_size(), dist.is_initialized(), os.path.exists("cache")))
    if not os.path.exists("cache"):
        open("cache", "w").close()
    print("set-up prints once")
    """,
    # Rank 0 alone draws, and changes an object through a function that the exporter cannot read.
    """
    import operator
    torch.rand(5), random.random(), np.random.rand()
    operator.methodcaller("mul_", 0)(first_layer.bias.data)
    environment = os.environ
    environment["FROM_RANK_0"] = "yes"
    say("rank 0 only", True)
    say("next draws", (torch.initial_seed(), torch.get_rng_state().sum().item()))
    """,
    """
    %%ddp
    say("next draws in the cell", (torch.initial_seed(), torch.get_rng_state().sum().item()))
    say("draws", (torch.rand(1).item(), random.random(), np.random.rand()))
    say("set-up", (test.indices, noise.tolist(), rng.random(), run_name, list(vocabulary), records[-1]["id"]))
    say("bias", model[0].bias.tolist())
    say("environment", os.environ.get("FROM_RANK_0"))
    for value in range(2 + rank):
        nbddp.log(loss=value + rank)
    say("provided", (rank, local_rank, world_size, str(device)))
    dist.init_process_group("gloo")
    model = DDP(model)
    parts = {"model": model}
    opt = torch.optim.SGD(model.parameters(), Config.lr)
    def step():
        opt.zero_grad()
        model(torch.full((1, 2), rank + 1.0)).sum().backward()
        opt.step()
    step()
    loss, count, log, totals = 10.0 + rank, rank, [rank], {"seen": torch.tensor([rank])}
    uneven = torch.zeros(rank + 1)
    hits, stats, norm = torch.tensor(rank), {"n": rank}, nn.BatchNorm1d(1)
    norm.running_mean += rank
    data = torch.arange(6.0)
    mine = data[rank::2]
    dist.destroy_process_group()
    """,
    """
    say("plain", (type(model).__name__, type(parts["model"]).__name__, "rank" in dir(__import__("__main__"))))
    say("history", nbddp.history())
    say("per rank", nbddp.per_rank("loss"))
    model.eval()
    """,
    """
    say("seen by a shared cell", (loss, log, totals["seen"].item(), mine.tolist(), data.tolist(), len(uneven)))
    scale = loss / 10
    count = 0
    log.append("plain")
    uneven += 5
    hits.zero_()
    stats["n"] = 0
    norm.load_state_dict(norm.state_dict())
    model.load_state_dict({name: torch.ones_like(value) for name, value in model.state_dict().items()})
    for group in opt.param_groups:
        group["lr"] = 0.25
    """,
    """
    %%ddp
    say("after plain cells", (scale, count, log, uneven.tolist(), model.module.training))
    say("overwritten", (hits.item(), stats, norm.running_mean.item()))
    say("own", (loss, totals["seen"].item(), mine.tolist(), data.tolist()))
    say("wrapped", (type(model).__name__, parts["model"] is model))
    step()
    say("weights", first_layer.weight.tolist())
    """,
    """
    model[1] = nn.Linear(2, 1)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    """,
    """
    %%ddp
    step()
    say("new head", model.module[1].weight.tolist())
    teacher = student = nn.Linear(1, 1, bias=False)
    torch.manual_seed(rank)
    """,
    """
    %%ddp --on 1
    import math
    say("on", rank)
    class Note:
        def text(self): return f"{greeting} {math.floor(loss)}"
    note, greeting, numbers = Note(), "hello", (n for n in range(3))
    student = nn.Linear(1, 1, bias=False)
    student.weight.data.fill_(7)
    first_layer.bias.data.fill_(3)
    Config.lr = totals["seen"].item() + 1
    """,
    """
    %%ddp
    say("from rank 1", (student.weight.item(), model.module[0].bias.tolist(), Config.lr, isinstance(note, Note)))
    try:
        say("unpicklable", list(numbers))
    except RuntimeError as error:
        say("unpicklable", str(error))
    say("left alone", (teacher.weight.item() != 7, totals["seen"].item(), note.text()))
    """,
    "%%ddp\ntorch.manual_seed(rank)",
    "torch.rand(3);",
    "%%ddp\nsay('seeded apart', (torch.rand(1).item(), np.random.rand()))",
    "torch.manual_seed(0);",
    "%%ddp\nsay('seeded again', torch.rand(1).item())",
    "%ddp restart",
    "%%ddp\nsay('restarted', loss)",
    """
    say("tail", (nbddp.world_size(), nbddp.gather(loss), list(model.state_dict())[0]))
    """,
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("semantics")
    export(folder, *CELLS)
    return Run(folder, world(2)).checked()


def test_a_shared_cell_runs_on_rank_0_first_in_a_world_of_one_and_prints_once(run):
    assert run.said["shared cell"] == {0: (0, 1, False, False), 1: (0, 1, False, True)}
    assert run.output.count("set-up prints once") == 1


def test_other_plain_cells_run_on_rank_0_only(run):
    assert run.said["rank 0 only"] == {0: True}
    assert run.said["tail"] == {0: (1, [10.0], "0.weight")}


def test_unseeded_splits_generators_ids_and_set_orders_agree(run):
    run.agreed("set-up")


def test_ranks_carry_on_from_draws_that_only_rank_0_made(run):
    assert run.agreed("next draws in the cell") == run.said["next draws"][0]
    run.agreed("draws")


def test_a_change_that_the_exporter_could_not_see_reaches_every_rank(run):
    assert run.agreed("bias") == [0, 0] and run.agreed("environment") == "yes"
    assert run.agreed("after plain cells")[-1] is False  # model.eval()


def test_names_are_provided_to_ddp_cells_only(run):
    assert run.said["provided"] == {0: (0, 0, 2, "cpu"), 1: (1, 1, 2, "cpu")}
    assert run.said["plain"][0][2] is False


def test_models_are_plain_in_plain_cells_and_wrapped_again_afterwards(run):
    assert run.said["plain"][0][:2] == ("Sequential", "Sequential")
    assert run.agreed("wrapped") == ("DistributedDataParallel", True)


def test_a_shared_cell_sees_rank_0s_values(run):
    assert run.agreed("seen by a shared cell") == (10.0, [0], 0, [0, 2, 4], [0, 1, 2, 3, 4, 5], 1)


def test_ranks_get_what_a_plain_cell_assigned_or_changed_and_keep_the_rest(run):
    assert run.agreed("after plain cells")[:4] == (1.0, 0, [0, "plain"], [5.0])
    whole = [0, 1, 2, 3, 4, 5]
    assert run.said["own"] == {0: (10.0, 0, [0, 2, 4], whole), 1: (11.0, 1, [1, 3, 5], whole)}


def test_writing_the_value_that_rank_0_had_already_reaches_the_other_ranks(run):
    assert run.agreed("overwritten") == (0, {"n": 0}, 0)


def test_the_optimizer_and_ddp_stay_attached_through_plain_cells(run):
    assert run.agreed("weights") == [[1 - 0.25 * 1.5] * 2] * 2


def test_a_layer_that_a_plain_cell_adds_is_averaged(run):
    run.agreed("new head")


def test_on_gives_its_lowest_ranks_changes_to_the_others_and_nothing_else(run):
    assert run.said["on"] == {1: 1}
    assert run.agreed("from rank 1") == (7, [3, 3], 2, True)
    assert run.said["left alone"] == {0: (True, 0, "hello 10"), 1: (True, 1, "hello 11")}


def test_what_cannot_reach_a_left_out_rank_says_so_when_it_is_used(run):
    assert run.said["unpicklable"][1] == [0, 1, 2] and "exists only on rank 1" in run.said["unpicklable"][0]


def test_ranks_that_were_seeded_apart_stay_so_until_the_notebook_seeds(run):
    (torch_0, numpy_0), (torch_1, numpy_1) = run.said["seeded apart"].values()
    assert torch_0 != torch_1 and numpy_0 == numpy_1
    run.agreed("seeded again")


def test_per_rank_has_every_ranks_value(run):
    assert run.said["per rank"] == {0: [10.0, 11.0]}


def test_history_has_the_means_over_ranks(run):
    assert run.said["history"] == {0: {"loss": [0.5, 1.5, 3.0]}}


def test_a_restart_leaves_each_rank_its_values(run):
    assert run.said["restarted"] == {0: 10.0, 1: 11.0}
