"""What nbddp needs of the frameworks' insides, against the releases that are installed."""

import importlib

import pytest

from nbddp._compat import features

pytestmark = pytest.mark.slow


def test_every_row_of_a_framework_or_of_sharding_holds():
    importlib.import_module("nbddp._integrations.registry")
    libraries = {"accelerate", "transformers", "lightning", "pytorch_lightning", "lightning_fabric", "torchmetrics"}
    rows = [row for row in features.TABLE if row.library in {*libraries, "torch"}]
    assert {row.library for row in rows} == {*libraries, "torch"}
    assert {row.name: row.fault for row in rows if row.fault} == {}
