"""Trackers that a plain cell has opened, on local files and offline."""

IMPORTS = """
import glob, mlflow, wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
def scalars(folder, tag):
    return [(event.step, event.value) for event in EventAccumulator(folder).Reload().Scalars(tag)]
def metric(run, name):
    return sorted((m.step, m.value) for m in mlflow.MlflowClient().get_metric_history(run.info.run_id, name))
%config DDPMagics.log_to = []
"""
MLFLOW = "mlflow.set_tracking_uri(f'sqlite:///{os.getcwd()}/ml.db'); run = mlflow.start_run()"
WANDB = """
run = wandb.init(mode="offline", config={"lr": 0.5}); rows = []
stock = run._log
run._log = lambda data=None, **options: (rows.append(dict(data)), stock(data=data, **options))
"""


def test_a_summary_writer_gets_the_first_ranks_calls_once(story):
    story.run("writer = SummaryWriter('tb')")
    story.ddp("for step in range(3): writer.add_scalar('loss', torch.tensor(step + 10.0 * rank), step)")
    story.run("%ddp restart")
    story.ddp("if rank == 0: writer.add_scalar('loss', 7, 3); writer.add_histogram('w', torch.ones(4)); writer.flush()")
    story.run("writer.add_scalar('loss', 8, 4); writer.close()")
    assert story.value("scalars('tb', 'loss')") == [[0, 0], [1, 1], [2, 2], [3, 7], [4, 8]]
    assert story.value("len(os.listdir('tb'))") == 1


def test_what_only_another_rank_logs_and_a_call_that_fails_are_pointed_out(story):
    story.run("writer = SummaryWriter('tb')")
    assert "rank 1 logged 'of 1'" in story.notebook.run("%%ddp\nwriter.add_scalar(f'of {rank}', 1)").notices
    assert "add_scalar failed" in story.notebook.run("%%ddp\nwriter.add_scalar('a', torch.ones(3))").notices


def test_wandb_logs_to_the_notebooks_run(story):
    story.run(WANDB)
    story.ddp("wandb.log({'loss': torch.tensor(wandb.config.lr + rank)}); run.summary['best'] = 3")
    story.ddp("run.log({'loss': 2.0}); wandb.config.update({'epochs': 4})")
    assert story.value("[float(row['loss']) for row in rows], run.config.epochs, run.summary['best']") == [
        [0.5, 2],
        4,
        3,
    ]
    story.ddp("wandb.finish()")
    assert story.value("wandb.run is None, len(glob.glob('wandb/offline-run-*'))") == [True, 1]


def test_mlflow_logs_to_the_notebooks_run(story):
    story.run(MLFLOW)
    story.ddp("mlflow.log_param('lr', 0.5)\nfor step in range(3): mlflow.log_metric('loss', step + rank, step)")
    story.run("mlflow.end_run()")
    assert story.value("metric(run, 'loss')") == [[0, 0], [1, 1], [2, 2]]
    assert story.value("mlflow.search_runs()[['params.lr', 'status']].values.tolist()") == [["0.5", "FINISHED"]]


def test_one_setting_forwards_the_means_of_log_to_all_three(story):
    story.run(f"writer = SummaryWriter('tb')\n{MLFLOW}; ml_run = run\n{WANDB}")
    story.run("%config DDPMagics.log_to = ['tensorboard', 'wandb', 'mlflow']")
    story.ddp("for step in (10, 20): nbddp.log(loss=step + rank, step=step)")
    story.run("nbddp.log(loss=1, step=30)")
    story.run("writer.close(); mlflow.end_run(); wandb.finish()")
    expected = [[10, 10.5], [20, 20.5], [30, 1]]
    assert story.value("scalars('tb', 'loss')") == expected == story.value("metric(ml_run, 'loss')")
    assert story.value("[(row['step'], row['loss']) for row in rows]") == expected
