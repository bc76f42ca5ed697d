"""TensorBoard, wandb and MLflow: what a plain cell opened stays in the notebook, and the lead rank's calls go to it.

Runs in every process, and imports neither torch nor a tracker. `proxies` is the ranks' side and `delivery` the
kernel's. Importing this package has each tracker's file enter its objects and its row of the setting table.
"""

from __future__ import annotations

from nbddp._integrations.trackers import mlflow, proxies, tensorboard, wandb

#: By the name that the setting `log_to` takes.
TRACKERS = {"tensorboard": tensorboard, "wandb": wandb, "mlflow": mlflow}


def begin_cell(leads: bool | None) -> None:
    """On a rank. `leads` says whether its calls count; it is None in a run whose results nobody keeps."""
    proxies.begin_cell(leads)
    # An earlier cell may have ended the run here, by a call that did not count.
    wandb.activate()
    mlflow.activate()
