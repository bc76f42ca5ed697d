"""Where `CI` is set, a skip is a failure unless allowed_skips.txt lists it: a missing tool must not pass for a pass.

Reports are changed in the process that makes them, so this holds under xdist too. Expected failures are left alone.
"""

import os
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

LIST = Path(__file__).with_name("allowed_skips.txt")


def is_allowed(nodeid, reason):
    rows = [line.split(" | ") for line in LIST.read_text().splitlines() if line and not line.startswith("#")]
    return any(fnmatchcase(nodeid, tests) and reason == listed for tests, listed in rows)


def judged(report):
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("CI"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not is_allowed(report.nodeid, reason):
            report.outcome = "failed"
            report.longrepr = f"Skipped in CI: {reason}\nInstall what it needs in .ci/run, or list it in {LIST.name}."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)  # outermost, so that pytest has told an xfail from a skip by then
def pytest_runtest_makereport():
    return judged((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return judged((yield))
