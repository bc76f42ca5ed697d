"""The doctor's check of the features that depend on other libraries' insides."""

import re
import sys

import pytest

from nbddp._kernel.doctor import feature_checks

FRAMEWORKS = (
    "accelerate",
    "transformers",
    "trl",
    "lightning",
    "pytorch_lightning",
    "lightning_fabric",
    "torchmetrics",
    "peft",
)


@pytest.fixture
def findings_after(tmp_path, monkeypatch):
    """The findings in a Python that has no framework, and that runs some code as it starts."""

    monkeypatch.chdir(tmp_path)

    def findings(code):
        (tmp_path / "sitecustomize.py").write_text(
            f"import sys; sys.modules.update(dict.fromkeys({FRAMEWORKS}))\n{code}"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return list(feature_checks.findings())

    return findings


def counts(summary):
    return tuple(map(int, re.match(r"(\d+) of (\d+) ", summary.text).groups()))


@pytest.mark.slow
def test_a_name_that_torch_has_lost_is_listed_with_what_the_user_loses(findings_after):
    before = set(sys.modules)
    summary, *failed = findings_after("import torch; print('noise'); del torch._tensor_str.PRINT_OPTS")
    assert [(finding.verdict, finding.subject) for finding in (summary, *failed)] == [("note", "features")] * 2, failed
    assert "PRINT_OPTS" in failed[0].text and "Without it, the ranks print tensors in the default way" in failed[0].text
    assert "release of torch" in failed[0].fix
    working, tried = counts(summary)
    assert working == tried - 1 > 1
    assert not {"torch", *FRAMEWORKS} & (set(sys.modules) - before)


def test_a_probe_that_crashes_fails_only_this_check(findings_after):
    (finding,) = findings_after("import os; print('a bad library', file=sys.stderr, flush=True); os._exit(3)")
    assert finding.verdict == "FAIL"
    assert "status 3. a bad library" in finding.text
