"""torchmetrics. In every process, a metric that has been patched knows the device that its state is on."""

from __future__ import annotations

from nbddp._compat.features import Feature
from nbddp._compat.probes import uses_attributes
from nbddp._integrations.framework import Framework, RememberedDevice, install_on_import
from nbddp._rules import cached_answers

_DEVICE = Feature(
    "Correcting a metric's device",
    "torchmetrics",
    "a metric from another process must be moved with `.to(device)` before it is used",
    probe=uses_attributes("torchmetrics.metric:Metric", "_device"),
)

cached_answers.KNOWN["torchmetrics.metric"] = ("_computed",)

FRAMEWORK = Framework(
    attachments=[RememberedDevice("_device", "torchmetrics.Metric")],
    preloaded=["torchmetrics"],
    load=lambda: install_on_import("torchmetrics.metric", _DEVICE),
)
