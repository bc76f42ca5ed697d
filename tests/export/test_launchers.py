"""Exported scripts under each launcher. SageMaker is stood in for by its variables and a registered backend."""

import json
import sys

import pytest
from export.scripts import IMPORTS, Run, export, free_port, world

from nbddp._errors import NbddpError
from nbddp._export.runtime.launch_environment import world_in
from nbddp._integrations import sagemaker

TRAINING = [
    IMPORTS,
    "model = nn.Linear(1, 1, bias=False)",
    """
    %%ddp
    net = nbddp.prepare(model)
    net(torch.full((1, 1), rank + 1.0)).sum().backward()
    say("backend", str(dist.get_backend()))
    """,
    "say('gradient', model.weight.grad.item())",
]
SMDDP = """
import torch.distributed as dist

def create(store, rank, size, timeout):
    return dist.ProcessGroupGloo(store, rank, size, timeout)

dist.Backend.register_backend("smddp", create, devices=["cpu"])
"""


def install_smddp(folder, source=SMDDP):
    package = folder / "smdistributed" / "dataparallel" / "torch"
    package.mkdir(parents=True)
    (package / "torch_smddp.py").write_text(source)


@pytest.mark.slow
def test_a_sagemaker_job_under_mpi_uses_smddp(tmp_path):
    export(tmp_path, *TRAINING)
    install_smddp(tmp_path)
    job = {"SM_HOSTS": '["127.0.0.1"]', "SM_MASTER_PORT": free_port(), "OMPI_COMM_WORLD_SIZE": 2}
    run = Run(tmp_path, [job | {"OMPI_COMM_WORLD_RANK": rank} for rank in range(2)]).checked()
    assert run.agreed("backend") == "smddp" and run.said["gradient"] == {0: 1.5}


@pytest.mark.slow
def test_plain_python_is_a_world_of_one_and_a_missing_backend_is_said(tmp_path):
    export(tmp_path, *TRAINING, "%%ddp --backend smddp\nDDP(model)\n!echo from the shell $rank")
    run = Run(tmp_path, [{}]).checked()
    assert run.said == {"backend": {0: "gloo"}, "gradient": {0: 1.0}}
    assert "smddp, is not installed" in run.output and "from the shell 0" in run.output


@pytest.mark.slow
def test_two_nodes_under_torchrun_each_fetch_once_and_train_without_a_broken_smddp(tmp_path):
    install_smddp(tmp_path, "raise RuntimeError('wrong instance type')")
    fetch = "!echo $GROUP_RANK >> fetched"
    export(tmp_path, TRAINING[0], fetch, *TRAINING[1:])
    launcher = ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    run = Run(tmp_path, [{"PET_NODE_RANK": node} for node in range(2)], [*launcher, f"--master-port={free_port()}"])
    assert run.checked().said["gradient"] == {0: 2.5}
    assert (tmp_path / "fetched").read_text().split() == ["0", "1"]
    assert run.agreed("backend") == "gloo" and run.output.count("wrong instance type") == 1


@pytest.mark.slow
def test_a_failure_on_rank_0_ends_every_rank(tmp_path):
    export(tmp_path, "1 / 0", "%%ddp\npass")
    run = Run(tmp_path, world(2))
    assert all(run.codes) and "ZeroDivisionError" in run.output


@pytest.mark.slow
def test_a_sharded_model_is_whole_in_plain_cells_and_trains_on(tmp_path):
    step = "opt.zero_grad(); model(torch.full((1, 3), rank + 1.0)).sum().backward(); opt.step()"
    export(
        tmp_path,
        IMPORTS,
        "model = nn.Sequential(nn.Linear(3, 3, bias=False))\nnn.init.zeros_(model[0].weight)",
        f"""
        %%ddp
        from torch.distributed.fsdp import fully_shard
        fully_shard(model[0]); fully_shard(model)
        opt = torch.optim.SGD(model.parameters(), 1.0)
        {step}
        """,
        "say('whole', (type(model).__name__, model(torch.ones(3)).tolist()))",
        "model[0].weight.data.fill_(10)",
        f"%%ddp\n{step}",
        "say('trained on', model.state_dict()['0.weight'].tolist())",
    )
    said = Run(tmp_path, world(2)).checked().said
    assert said == {"whole": {0: ("Sequential", [-4.5] * 3)}, "trained on": {0: [[8.5] * 3] * 3}}


def test_sagemaker_without_a_distribution_has_one_rank_on_each_host():
    found = world_in({"SM_HOSTS": json.dumps(["algo-1", "algo-2"]), "SM_CURRENT_HOST": "algo-2"})
    assert [found[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")] == ["1", "2", "0", "algo-1"]


def test_torchruns_variables_win_over_sagemakers():
    torchrun = {name: str(value) for name, value in world(4, per_node=2)[3].items()}
    assert world_in(torchrun | {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"}) == torchrun


@pytest.mark.parametrize(
    "env, said",
    [
        ({"RANK": "2", "WORLD_SIZE": "2"}, "does not describe a rank"),
        ({"RANK": "", "WORLD_SIZE": "2"}, "does not describe a rank"),
        ({"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}, "MASTER_ADDR"),
        ({"SM_HOSTS": "algo-1"}, "JSON"),
    ],
)
def test_a_senseless_environment_is_refused(env, said):
    with pytest.raises(NbddpError, match=said):
        world_in(env)


def test_a_missing_backend_is_passed_over_and_a_broken_one_is_not(tmp_path, monkeypatch):
    sagemaker.load("smddp")
    install_smddp(tmp_path, "import a_library_that_smddp_needs")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        sagemaker.load("gloo")
        with pytest.raises(ModuleNotFoundError, match="a_library_that_smddp_needs"):
            sagemaker.load("cpu:gloo,cuda:smddp")
    finally:
        for name in [name for name in sys.modules if name.startswith("smdistributed")]:
            del sys.modules[name]


SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "7"}


def test_srun_describes_the_world_but_sbatch_alone_does_not():
    step = SRUN | {"SLURM_STEP_NODELIST": "gpu[08-09,12],big", "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}
    found = world_in(step | {"SLURM_PROCID": "6", "SLURM_LOCALID": "0", "SLURM_NODEID": "3"})
    assert [found[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")] == [
        "6",
        "7",
        "1",
        "gpu08",
    ]
    assert (
        found["MASTER_PORT"] == world_in(step)["MASTER_PORT"] != world_in(step | {"SLURM_JOB_ID": "8"})["MASTER_PORT"]
    )
    assert world_in({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"})["WORLD_SIZE"] == "1"
    assert world_in(step | {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a"})["WORLD_SIZE"] == "2"


@pytest.mark.slow
def test_tasks_of_srun_train_one_model(tmp_path):
    export(tmp_path, *TRAINING)
    step = SRUN | {"SLURM_STEP_NUM_TASKS": 2, "MASTER_PORT": free_port()}
    run = Run(tmp_path, [step | {"SLURM_PROCID": rank, "SLURM_LOCALID": rank} for rank in range(2)]).checked()
    assert run.said["gradient"] == {0: 1.5}


#: Runs `job.py` on two ranks, twelve times. They keep the GIL from gloo's threads for as long as they can.
AGAIN_AND_AGAIN = """
import gc, os, socket, sys, torch._dynamo
def become(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
    sys.setswitchinterval(1)
    exec(compile(open("job.py").read(), "job.py", "exec"), globals())
    sys.exit()
gc.freeze()
for _ in range(12):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    pids = [os.fork() or become(rank, port) for rank in range(2)]
    assert [os.waitpid(pid, 0)[1] for pid in pids] == [0, 0]
"""
HAND_WRITTEN = """
import torch, nbddp
net = nbddp.prepare(torch.nn.Linear(1, 1))
net(torch.ones(1, 1)).sum().backward()
nbddp.mean(torch.ones(1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("exported", [True, False])
def test_a_script_that_ends_on_a_collective_is_not_aborted(tmp_path, exported):
    export(tmp_path, *TRAINING)
    (tmp_path / "job.py").write_text((tmp_path / "train.py").read_text() if exported else HAND_WRITTEN)
    (tmp_path / "train.py").write_text(AGAIN_AND_AGAIN)
    Run(tmp_path, [world(2)[0] | {"PYTHONHASHSEED": 1}]).checked()
