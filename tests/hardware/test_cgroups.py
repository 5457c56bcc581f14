"""Memory limits and CPU quotas, in made-up copies of the kernel's cgroup files."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from mfu_monitor import device_peak
from mfu_monitor.hardware import calibration, cgroups, cpu
from mfu_monitor.hardware.devices import software
from mfu_monitor.hardware.memory import free_host_bytes

HOST_BYTES = 10**6


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Puts the process in groups, given as the lines of /proc/self/cgroup and each folder's files."""
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "MOUNT", tmp_path / "fs")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_BYTES))

    def join(membership, folders):
        if membership:
            cgroups.MEMBERSHIP.write_text(membership + "\n")
        for folder, files in folders.items():
            (cgroups.MOUNT / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (cgroups.MOUNT / folder / name).write_text(f"{text}\n")

    return join


def v2(limit, used, cache=0, high="max"):
    stat = f"anon {used - cache}\ninactive_file {cache}"
    return {"memory.max": limit, "memory.high": high, "memory.current": used, "memory.stat": stat}


def v1(limit, used, cache=0):
    stat = f"inactive_file 0\ntotal_inactive_file {cache}"  # the first leaves out the groups below
    return {"memory.limit_in_bytes": limit, "memory.usage_in_bytes": used, "memory.stat": stat}


V1_NONE = 2**63 - 4096
MEMORY = {
    "not Linux": ("", {}, HOST_BYTES),
    "no limit": ("0::/a", {"a": v2("max", 100)}, HOST_BYTES),
    "container": ("0::/", {"": v2(1000, 300, cache=50)}, 750),
    "over the limit": ("0::/", {"": v2(1000, 1200)}, 0),
    "Slurm": ("0::/job/step/task", {"job": v2(1000, 600), "job/step/task": v2("max", 100)}, 400),
    "a fuller parent": ("0::/a/b", {"a": v2(1000, 900), "a/b": v2(500, 100), "c": v2(5, 0)}, 100),
    "MemoryHigh": ("0::/a.slice/b:c.scope", {"a.slice/b:c.scope": v2("max", 100, high=800)}, 700),
    "Slurm, v1": (
        "5:cpuset:/other\n4:memory:/slurm/job/step\n0::/",
        {
            "memory": v1(V1_NONE, 5000),
            "memory/other": v1(5, 0),
            "memory/slurm/job": v1(1000, 600, cache=200),
            "memory/slurm/job/step": v1(V1_NONE, 600),
        },
        600,
    ),
    "container that names its host's path, v1": ("4:memory:/docker/1f", {"memory": v1(1000, 300)}, 700),
}


@pytest.mark.parametrize(("membership", "folders", "free"), MEMORY.values(), ids=MEMORY)
def test_free_memory_is_under_the_tightest_limit(join, membership, folders, free):
    join(membership, folders)
    assert free_host_bytes() == free


def cfs(quota):
    return {"cpu.cfs_quota_us": quota, "cpu.cfs_period_us": 100_000}


QUOTAS = {
    "none": ("0::/a", {"a": {"cpu.max": "max 100000"}}, 8),
    "none, v1": ("2:cpu,cpuacct:/", {"cpu": cfs(-1)}, 8),
    "more than is used": ("0::/", {"": {"cpu.max": "1600000 100000"}}, 8),
    "nested": ("0::/a/b", {"a": {"cpu.max": "75000 50000"}, "a/b": {"cpu.max": "400000 100000"}}, 1.5),
    "nested, v1": ("2:cpu,cpuacct:/a/b", {"cpu/a": cfs(200_000), "cpu/a/b": cfs(-1)}, 2),
}


@pytest.fixture
def eight_cores(monkeypatch, home):
    """0.08 TFLOP/s each in fp32."""
    chip = cpu.Processor(name="x", cores=8, ghz=2.5, flags=frozenset({"avx2"}))
    monkeypatch.setattr(cpu, "processor", lambda: chip)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)


@pytest.mark.parametrize(("membership", "folders", "cores"), QUOTAS.values(), ids=QUOTAS)
def test_a_cpu_peak_is_what_the_quota_allows(join, eight_cores, membership, folders, cores):
    join(membership, folders)
    peak = device_peak("cpu", "fp32")
    assert peak.theoretical_tflops == pytest.approx(cores * 0.08)
    assert ("quota" in peak.theoretical_source) == (cores < 8)


@pytest.mark.parametrize(("mean", "mamf"), [(0.7, 0.8 / 4), (0.15, 0.15)])
def test_runs_between_a_quotas_pauses_do_not_raise_the_peaks(join, eight_cores, mean, mamf):
    join("0::/", {"": {"cpu.max": "200000 100000"}})
    key = {"device": "x", "units": 8, "dtype": "fp32", "software": software()}
    rest = {"method": "search", "shape": "8x8x8", "date": "2026-01-01", "forced": True}
    calibration.save(calibration.Calibration(**key, **rest, mamf_tflops=mean, burst_tflops=0.8))
    peak = device_peak("cpu", "fp32")
    assert (peak.theoretical_tflops, peak.mamf_tflops) == pytest.approx((0.8 / 4, mamf))
