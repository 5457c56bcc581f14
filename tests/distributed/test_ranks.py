"""Real ranks on gloo. The programs are in jobs/, and run once for all the tests that read their results."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mfu_monitor import MFUCallback, Monitor, MonitorWarning
from mfu_monitor.core.protocols import Batch
from mfu_monitor.distributed.rank_state import RankState
from mfu_monitor.flops.count import Count, Method
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from tests.distributed.error_cases import ERRORS
from tests.distributed.models import transformer_flops
from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import FLOPS_PER_TOKEN, ROOT, ids, python, read_log, tiny_net
from tests.support.ranks import assert_job, column, run_once

# A job that raises takes those after it along, so those that an old torch cannot run are left out.
HAS_FSDP2 = hasattr(torch.cpu.Stream, "record_event")
needs_fsdp2 = pytest.mark.skipif(not HAS_FSDP2, reason="this torch has no FSDP2 for the CPU")
LAUNCH = ROOT / "tests/distributed/launch.py"
FSDP2_JOBS = "layouts:fsdp2 stragglers:slow_loader layouts:fsdp2_without_sync" if HAS_FSDP2 else ""
UNDER_TORCHRUN = f"""
    layouts:lightning_ddp layouts:inner_model_and_mixed_devices layouts:fsdp
    stragglers:slow_optimizer stragglers:slow_before_a_collective stragglers:slow_after_lightnings_optimizer
    {FSDP2_JOBS} no_harm:unharmed layouts:unseen_layout joins:uneven_steps
    outages:failing_monitor outages:warning_on_rank_1 totals:state_on_rank_0 totals:state_while_rank_1_lags
    joins:joined_epochs joins:long_wait_in_a_join joins:monitor_inside_a_join rendezvous:monitors_of_one_rank
    totals:distributed_checkpoint rendezvous:opened_by_a_pause totals:logged_when_validation_begins
    outages:no_store layouts:context_parallel search:batch_sizes tuning:tuned layouts:pipeline
"""
ON_FOUR_RANKS = "layouts:tensor_parallel"
if HAS_FSDP2:
    ON_FOUR_RANKS += ",layouts:with_fsdp2,layouts:model_parallel_strategy"


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    return run_once(tmp_path_factory, "torchrun", *torchrun, LAUNCH, *UNDER_TORCHRUN.split())


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    jobs = (
        "2,errors:caught_errors,errors:error_in_a_step_of_unusual_length,errors:retried_batches,"
        "errors:errors_under_lightning,no_harm:keys_left_in_the_store,no_harm:file_store"
    )
    return run_once(tmp_path_factory, "troubled", LAUNCH, "--fork", jobs)


@pytest.fixture(scope="module")
def forked(tmp_path_factory):
    groups = [
        "2,outages:killed_rank",
        "2,outages:killed_store",
        "2,rendezvous:only_on_rank_0",
        "1,rendezvous:restarted",
        f"4,{ON_FOUR_RANKS}",
    ]
    return run_once(tmp_path_factory, "forked", LAUNCH, "--fork", *groups)


def test_ranks_with_10_and_17_tokens_report_27_and_one_of_them_writes_the_run_log(two):
    assert_job(two("lightning_ddp"), 27, 27 * FLOPS_PER_TOKEN, 2)
    assert column(two("lightning_ddp"), "total_flops")[-1] == 8 * 27 * FLOPS_PER_TOKEN
    log = read_log(two.folder / "ddp.jsonl")
    assert [line["type"] for line in log] == ["header", *["step"] * 8, "summary"]
    assert log[0]["layout"] == "data 2"


def test_different_devices_give_the_work_over_the_sum_of_their_peaks(two):
    job = two("inner_model_and_mixed_devices")
    assert_job(job, 27, 27 * FLOPS_PER_TOKEN, 2, peak=(1000e12 + 250e12) / 2)
    assert job["mamfu"] == pytest.approx(job["mfu"] * 1250 / 1000)


def test_fsdp(two):
    assert_job(two("fsdp"), 27, 27 * FLOPS_PER_TOKEN, 2)


@needs_fsdp2
def test_fsdp2(two):
    assert_job(two("fsdp2"), 27, transformer_flops(1, 10) + transformer_flops(1, 17), 2)


@pytest.mark.parametrize(
    ("name", "slow"),
    [
        ("lightning_ddp", 1),
        ("fsdp", 1),
        ("slow_optimizer", 1),
        ("slow_before_a_collective", 1),
        ("slow_after_lightnings_optimizer", 0),
        pytest.param("fsdp2", 0, marks=needs_fsdp2),
        pytest.param("slow_loader", 1, marks=needs_fsdp2),
    ],
)
def test_a_rank_that_is_slowed_is_named_wherever_in_the_step_it_is(two, name, slow):
    job = two(name)
    assert job["slowest_rank"] == slow
    assert column(job, "slowest_rank")[2:].count(slow) >= 5
    late_s = sorted(row["perf/straggler_spread"] * row["perf/step_time_s"] for row in job["rows"][2:])
    assert late_s[3] == pytest.approx(0.08, rel=0.6)  # it sleeps that long


def test_weights_graphs_and_collectives_are_as_without_the_monitor(two):
    without, monitored = two("unharmed")
    assert monitored == without and without["graphs"] >= 1


def test_a_layout_that_cannot_be_accounted_for_is_reported(two):
    for job, reason in zip(two("unseen_layout"), ["shows no DDP", "gives tensor 3"], strict=True):
        assert len(job["warnings"]) == 1 and reason in job["warnings"][0]
        assert all(column(job, "mfu")) and column(job, "tokens_per_s") == [None] * 4


def test_uneven_step_counts_add_up_what_each_rank_really_did(two):
    shorter_on_1, shorter_on_0 = two("uneven_steps")
    assert column(shorter_on_1, "step_tokens") == [27, 27, 10, 10]
    assert column(shorter_on_0, "step_tokens") == [27, 27, 17, 17]
    last = shorter_on_1["rows"][-1]  # the idle device still counts
    assert last["perf/mfu"] == pytest.approx(10 * FLOPS_PER_TOKEN / last["perf/step_time_s"] / 2000e12)


def test_a_join_in_each_epoch_keeps_the_ranks_steps_in_line(two):
    job = two("joined_epochs")
    tokens = [27, 27, 17, 17, 27, 10, 10, 17, 27]
    assert column(job, "step_tokens") == column(job, "tokens_per_s") == tokens
    assert job["numbers"] == list(range(9)) and job["warnings"] == []
    assert (job["state"]["steps"], job["state"]["tokens"]) == (9, 6 * 10 + 7 * 17)
    assert (job["goodput"], job["data_wait_fraction"]) == (1, 0)
    assert two("long_wait_in_a_join")["tokens"] == 27 + 10 + 10


def test_a_monitor_inside_a_join_has_whole_totals_or_none(two):
    longest_on_0, shortest_on_0 = two("monitor_inside_a_join")
    assert (longest_on_0["tokens"], longest_on_0["warnings"]) == (4 * 10 + 2 * 17, [])
    assert shortest_on_0["tokens"] is None
    assert len(shortest_on_0["warnings"]) == 1 and "open the Monitor outside" in shortest_on_0["warnings"][0]


def test_a_monitor_on_one_rank_does_not_disturb_the_next_on_all(two):
    for job in two("monitors_of_one_rank"):
        assert_job(job, 27, 27 * FLOPS_PER_TOKEN, 2)


def test_a_job_that_is_restarted_on_its_old_store_adds_up(forked):
    assert_job(forked("restarted_0"), 27, 27 * FLOPS_PER_TOKEN, 2)


def test_totals_carry_through_a_distributed_checkpoint(two):
    assert two("distributed_checkpoint") == [[0, 1, 2, 3], [27, 54, 81, 108]]


def test_another_ranks_state_gives_rank_0_no_totals():
    monitor = Monitor(tiny_net())
    with pytest.warns(MonitorWarning, match="not rank 0's"):
        monitor.load_state_dict({"version": 1})
    assert monitor.state_dict()["tokens"] is None


def test_the_last_step_is_in_the_run_log_when_validation_begins(two):
    assert two("logged_when_validation_begins") == [1, 2]


def test_a_store_that_cannot_be_found_leaves_rank_0s_own_figures(two):
    job = two("no_store")
    assert column(job, "step_tokens") == [None] * 3 and all(column(job, "mfu"))
    assert len(job["warnings"]) == 1 and "no store" in job["warnings"][0]


def test_a_monitor_that_fails_on_one_rank_leaves_rank_0s_own_figures(two):
    job = two("failing_monitor")
    assert column(job, "step_tokens") == [27, 27, None, None] and all(column(job, "mfu"))
    assert len(job["warnings"]) == 1 and "rank 1 failed before step 2" in job["warnings"][0]


@pytest.mark.parametrize("kind", ["DDP", "no collectives"])
@pytest.mark.parametrize("case", ERRORS)
def test_a_caught_error_costs_its_own_batch_and_shifts_no_step(troubled, case, kind):
    size, _, errors = ERRORS[case]
    job = troubled("caught_errors")[f"{case}, {kind}"]
    finished = [2 * size - sum(batch // size == step for _, batch in errors) for step in range(8)]
    tokens = {step: batches * (step + 1) for step, batches in enumerate(finished) if batches}
    assert job["warnings"] == []
    assert dict(zip(job["numbers"], column(job, "step_tokens"), strict=True)) == tokens
    assert column(job, "total_flops")[-1] == pytest.approx(sum(tokens.values()) * FLOPS_PER_TOKEN)
    assert set(column(job, "step_time_s")) == {size} and job["goodput"] == len(tokens) / 8


def test_a_lost_end_of_a_step_that_cannot_be_guessed_stops_the_sums_unless_the_loop_says_it(troubled):
    said, guessed = troubled("error_in_a_step_of_unusual_length")
    assert (column(said, "step_tokens"), said["warnings"]) == ([6 * 1, 6 * 2, 1 * 3, 4 * 4, 6 * 5], [])
    assert column(guessed, "step_tokens") == [6, 12, None, None, None] and all(column(guessed, "mfu"))
    assert len(guessed["warnings"]) == 1 and "at different batches in step 2" in guessed["warnings"][0]


def test_a_batch_that_is_tried_again_before_the_gradient_exchange_adds_no_step(troubled):
    job = troubled("retried_batches")
    assert (column(job, "step_tokens"), job["warnings"]) == ([2, 4, 6, 8, 10, 12], [])


def test_caught_errors_under_lightning(troubled):
    job = troubled("errors_under_lightning")
    assert column(job, "step_tokens") == [4 * 1, 3 * 2, 3 * 3, 4 * 1, 4 * 2, 4 * 3]
    assert job["numbers"] == list(range(6)) and job["warnings"] == []


def test_a_monitor_leaves_no_key_in_the_store(troubled):
    assert troubled("keys_left_in_the_store") == [0, 0, 0, 0]


def test_a_file_store_does_not_grow_with_the_steps(troubled):
    job = troubled("file_store")
    assert column(job, "step_tokens") == [27] * 402 and job["files"] == ["job"]
    # A step's row is about 300 bytes, and up to 32 steps wait under one key.
    assert len(job["sizes"]) == 5 and max(job["sizes"]) < 20_000


def test_another_ranks_warning_reaches_rank_0(two):
    job = two("warning_on_rank_1")
    assert column(job, "step_tokens") == [None] * 4
    assert job["warnings"][0].startswith("on rank 1, tokens_per_batch gave no count")


def test_totals_that_only_rank_0_asks_for_are_the_whole_jobs(two):
    assert two("state_on_rank_0") == [0, 27, 54, 81]


def test_totals_that_lack_a_step_come_with_a_warning(two):
    job = two("state_while_rank_1_lags")
    assert job["tokens"] == 0 and len(job["warnings"]) == 1 and "lack the last steps" in job["warnings"][0]


def test_a_sequence_split_over_two_ranks_counts_once(two):
    by_the_loader, in_the_step, given = two("context_parallel")
    for job in (by_the_loader, in_the_step):
        assert_job(job, 1024, transformer_flops(1, 1024, layers=1), 2)
        assert job["samples_per_s"] == pytest.approx(job["tokens_per_s"] / 1024)
    assert_job(given, 1024, 1e9, 2)


def test_pipeline_stages_of_one_and_three_layers_add_up_to_the_model(two):
    assert_job(two("pipeline"), 100, transformer_flops(4, 25, layers=4), 2)
    assert two("pipeline")["slowest_rank"] is None


def test_ranks_agree_on_a_batch_size_and_none_hangs(two):
    first, second = two("batch_sizes")
    assert first["sizes"] == second["sizes"] == [8, 8]
    assert first["gradient"] == second["gradient"] and first["weights"] == second["weights"]
    assert "failed on rank 1 (KeyError" in first["other error"] and "boom" in second["other error"]
    assert "cannot be searched safely" in first["collective"] and first["collective"] == second["collective"]
    assert all("a step calls barrier" in rank["late collective"] for rank in (first, second))


def test_ranks_agree_on_what_to_tune_and_none_hangs(two):
    first, second = two("tuned")
    assert first == second and first["is_unchanged"]
    assert first["statuses"] == {"checkpointing": "kept", "fused_optimizer": "failed"}
    assert first["times"] == pytest.approx([2 * 0.3, 2])
    assert "cannot be searched safely" in first["refusal"]


def test_data_2_by_tensor_2_counts_tokens_and_flops_once(forked):
    jobs = forked("tensor_parallel")
    assert jobs["attention repeated"]["layout"] == "data 2 x tensor 2"
    assert_job(jobs["attention repeated"], 200, transformer_flops(8, 25), 4)
    assert_job(jobs["given"], 200, 2e9, 4)


@needs_to_watch_compiled
def test_compiled_tensor_parallelism(forked):
    assert_job(forked("tensor_parallel")["compiled"], 200, transformer_flops(8, 25, layers=1), 4)


@needs_fsdp2
def test_fsdp2_on_a_mesh_of_2_by_2(forked):
    assert_job(forked("model_parallel_strategy"), 200, transformer_flops(8, 25), 4)
    assert_job(forked("with_fsdp2")["tensor"], 200, transformer_flops(8, 25), 4)
    assert_job(forked("with_fsdp2")["hybrid sharding"], 400, transformer_flops(16, 25), 4)


def test_a_monitor_on_rank_0_alone_says_that_every_rank_needs_one(forked):
    job = forked("only_on_rank_0")
    assert len(job["warnings"]) == 1 and "rank 1 seems to run no monitor" in job["warnings"][0]
    assert all(column(job, "mfu")) and column(job, "step_tokens") == [None] * 4


def test_a_killed_rank_holds_up_nobody(forked):
    job = forked("killed_rank")
    assert column(job, "step_tokens") == [27] * 8 + [None] * 22
    assert len(job["warnings"]) == 1 and "rank 1 has not reported step 8" in job["warnings"][0]
    assert forked("killed_store")["steps"] == 30


@pytest.fixture
def two_hosts():
    """Network namespaces, joined by a virtual cable and by nothing else."""
    names = [f"mfu{os.getpid()}{side}" for side in "ab"]
    commands = [f"netns add {name}" for name in names]
    commands += [f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}"]
    for number, name in enumerate(names, start=1):
        commands += [f"-n {name} addr add 192.0.2.{number}/24 dev cable"]
        commands += [f"-n {name} link set {link} up" for link in ("cable", "lo")]
    if not shutil.which("ip"):
        pytest.skip("needs iproute2")
    try:
        if any(subprocess.run(["ip", *line.split()], capture_output=True).returncode for line in commands):
            pytest.skip("needs the right to make network namespaces")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@needs_fsdp2
def test_the_fsdp2_recipe_across_two_hosts(two_hosts):
    job = {
        "MASTER_ADDR": "192.0.2.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "2",
        "GLOO_SOCKET_IFNAME": "cable",
        "CUDA_VISIBLE_DEVICES": "",
    }
    ranks = []
    for rank, host in enumerate(two_hosts):
        Path(host).mkdir()
        command = ["ip", "netns", "exec", host, sys.executable, ROOT / "callbacks/fsdp2.py"]
        environment = os.environ | job | {"RANK": str(rank), "LOCAL_RANK": "0"}
        ranks.append(subprocess.Popen(command, cwd=host, env=environment, stdout=subprocess.PIPE, text=True))
    try:
        outputs = [process.communicate(timeout=180)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0, 0]
    assert "data 2" in outputs[0] and "MFU" not in outputs[1]
    assert not list(Path(two_hosts[1]).iterdir())
    last = read_log(Path(two_hosts[0], "mfu_run.jsonl"))[-2]
    assert last["perf/total_tokens"] == 80 * 64
    assert last["perf/total_flops"] == 80 * 64 * (6 * (2 * 12 * 64**2 + 64 * 256) + 12 * 2 * 64 * 64)


@pytest.mark.parametrize(
    ("parallelism", "message"),
    [
        (2, "must be a DeviceMesh or sizes"),
        ({"tensor": 0}, "must be a positive whole number"),
        ({"tensor": 2.0}, "must be a positive whole number"),
        ({"expert": 2}, "has a dimension 'expert'"),
    ],
)
def test_a_wrong_parallelism_raises_at_construction(parallelism, message):
    with pytest.raises((TypeError, ValueError), match=message):
        MFUCallback(parallelism=parallelism)


@pytest.mark.gpu
def test_nccl_on_one_gpu():
    """NCCL takes one rank a GPU, so this job has one. Two gloo ranks can share it, and so run the exchange."""
    result = python(LAUNCH, "--fork", "1,layouts:nccl", "2,layouts:gloo_on_a_gpu")
    assert Path("nccl.json").exists() and Path("gloo_on_a_gpu.json").exists(), result.stderr[-4000:]
    for job in json.loads(Path("nccl.json").read_text()):
        assert_job(job, 100, transformer_flops(4, 25), 1)
    job = json.loads(Path("gloo_on_a_gpu.json").read_text())
    assert column(job, "step_tokens") == [27] * 12 and job["slowest_rank"] == 1
    assert torch.cuda.get_device_name() in job["device"]


def test_the_formula_is_not_applied_to_what_may_be_part_of_a_sequence(monkeypatch):
    monkeypatch.setattr("mfu_monitor.distributed.rank_state.get_world_size", lambda: 2)
    net = tiny_net()
    options = Options(parallelism={"context": 2}, tokens_per_batch=1024)
    state = RankState(net, net, torch.device("cpu"), options, WarnOnce())
    count = Count({("full", False, "fp32"): 1e9}, "formula from the llama config", method=Method.FORMULA)
    batch = Batch(tokens=1024, samples=1, count=count)
    state.start_batch(batch)
    net(ids(1, 512))
    with pytest.warns(MonitorWarning, match="cannot tell one rank's share under context 2"):
        state.end_batch(batch)
    assert batch.count is None
    state.close()


def test_a_pause_on_one_rank_before_the_first_step_does_not_part_the_monitors(two):
    assert column(two("opened_by_a_pause"), "total_tokens") == [64, 128, 192]


@needs_fsdp2
def test_fsdp2_micro_batches_without_an_exchange_are_one_step(two):
    assert column(two("fsdp2_without_sync"), "total_tokens") == [3 * 64, 6 * 64]
