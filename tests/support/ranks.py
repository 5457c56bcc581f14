"""Starts jobs of real ranks, and reads their results."""

import json
import os

import pytest

from tests.support.helpers import python


def run_once(factory, name, *args):
    """Also when the tests are spread over several workers."""
    from filelock import FileLock

    base = factory.getbasetemp()
    folder = (base.parent if os.environ.get("PYTEST_XDIST_WORKER") else base) / name
    with FileLock(f"{folder}.lock"), pytest.MonkeyPatch.context() as patch:
        if not folder.exists():
            folder.mkdir()
            patch.chdir(folder)
            result = python(*args, timeout=400, CUDA_VISIBLE_DEVICES="")
            (folder / "stderr").write_text(result.stderr)

    def result_of(job):
        path = folder / f"{job}.json"
        assert path.exists(), (folder / "stderr").read_text()[-6000:]
        return json.loads(path.read_text())

    result_of.folder = folder
    return result_of


def column(job, name):
    return [row.get(f"perf/{name}") for row in job["rows"]]


def assert_job(job, tokens, flops, devices, peak=1000e12):
    assert job["warnings"] == [] and job["devices"] == devices
    assert set(column(job, "step_tokens")) == {tokens}
    last = job["rows"][-1]
    assert last["perf/step_flops"] == pytest.approx(flops)
    assert last["perf/mfu"] == pytest.approx(flops / last["perf/step_time_s"] / (devices * peak))
    assert last["perf/tflops"] == pytest.approx(flops / last["perf/step_time_s"] / devices / 1e12)
