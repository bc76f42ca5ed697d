"""Budgets: cgroup limits, the log's size, and the evidence for an out-of-memory kill."""

import pytest

from nbddp import _resources
from nbddp._kernel.pool.wording import how_it_ended
from nbddp._node import processes, streams
from nbddp._protocol import messages as m


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(_resources, "_CGROUP", tmp_path)
    monkeypatch.setattr(_resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(16)))
    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n"}, 16),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000\n", "a/cpu.max": "250000 100000\n"}, 3),
        ("3:cpu,cpuacct:/job\n", {"cpu/job/cpu.cfs_quota_us": "400000\n", "cpu/job/cpu.cfs_period_us": "100000\n"}, 4),
        ("3:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 16),
    ],
)
def test_permitted_cores(cgroup, membership, files, cores):
    cgroup(membership, files)
    assert _resources.permitted_cores() == cores


def test_free_memory_counts_the_cache_as_free(cgroup):
    cgroup("0::/\n", {"memory.max": "1000\n", "memory.current": "900\n", "memory.stat": "inactive_file 50\n"})
    assert _resources.free_memory() == 150


def test_the_oom_killer_is_named_only_with_evidence(cgroup):
    cgroup("0::/\n", {"memory.events": "oom 3\noom_kill 2\n"})
    assert processes.oom_kills() == 2
    assert "OOM killer" in how_it_ended(m.Exited(0, -9, out_of_memory=True))
    assert how_it_ended(m.Exited(0, -9)) == "was killed by SIGKILL"


def test_the_log_is_bounded_and_keeps_its_start_and_end(tmp_path):
    log = streams.Log(tmp_path / "rank-0.log")
    for data in (b"start\n", *[b"x" * (1 << 20)] * 150, b"\nend"):
        log.write(data)
    text, left_out = log.read(1000)
    assert text.startswith("start") and text.endswith("end") and left_out > 149 << 20
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 67 << 20
