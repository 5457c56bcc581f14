"""`mfu-monitor tune`, `batch-size` and `run --apply`, as real processes around a script that was not edited."""

import json
import os
import sys
from pathlib import Path

import pytest
import torch

from mfu_monitor.schema.recipe import GROUPS, Setting, read_recipe
from mfu_monitor.tuning.tune.changes.change import CHANGES
from tests.support.following import logged
from tests.support.helpers import ROOT, cli, python

SCRIPT = Path(__file__).with_name("scripts") / "tunable.py"
RECIPE = ROOT / "tests/fixtures/recipe_v1.json"
TUNE = ["tune", "--skip", "compile,bf16", "--budget-s", "1e6"]
APPLY = ["run", "--run-log", "run.jsonl", "--peak-tflops", "1000", "--mamf-tflops", "800", "--apply"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
PADDED_SCRIPT = """
import torch
from tests.support.tunable import Clock
clock, model = Clock().install(), torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
rows = [torch.ones(10 if index % 50 == 49 else 2, 4) for index in range(1000)]
for x in torch.utils.data.DataLoader(rows, 2, collate_fn=torch.nn.utils.rnn.pad_sequence):
    if x[..., 0].numel() > 40:
        raise RuntimeError("GET was unable to find an engine")  # as cuDNN runs out of memory
    clock.now += 0.1 * len(x)
    model(x).sum().backward()
    optimizer.step()
"""


def command(*args):
    return python("-m", "mfu_monitor", *args, CUDA_VISIBLE_DEVICES="")


def step_times():
    return {round(row["perf/step_time_s"], 4) for row in logged("run.jsonl").rows if row["kind"] == "steady"}


def test_a_loop_is_tuned_out_of_wandbs_sight_and_a_trial_that_ends_it_costs_a_new_start():
    result = command(*TUNE, "--price", 3.6, SCRIPT, "plain", "wandb", "brittle")
    assert result.returncode == 0, result.stderr
    assert "2.00 times as fast" in result.stdout and "ArithmeticError: it cannot be fused" in result.stdout
    assert "0.560 per 1,000 steps as it is, and 0.280 with the changes" in result.stdout
    assert "the script's end" not in result.stdout and os.listdir() == ["mfu_recipe.json"]
    recipe, released = read_recipe(Path("mfu_recipe.json")), read_recipe(RECIPE)
    assert recipe.changes == (Setting(change="checkpointing", amount=2, out_of=2),)
    assert recipe.model == released.model


def test_a_recipe_of_version_1_speeds_up_the_script_and_its_checkpoint_is_the_usual_one():
    result = command(*APPLY, RECIPE, SCRIPT, "plain")
    assert result.returncode == 0 and "From the recipe: checkpointing, fused_optimizer" in result.stderr
    assert step_times() == {2 * (0.1 + 4 * 0.01)}  # each of two blocks runs once, on four samples
    assert "it may gain less" in result.stderr  # as it was made on another device
    saved = torch.load("checkpoint.pt")
    assert "blocks.1.up.weight" in saved["model"] and not saved["optimizer"]["param_groups"][0]["fused"]


def test_a_recipe_for_another_model_is_refused_before_it_trains():
    result = command(*APPLY, RECIPE, SCRIPT, "plain", "wider")
    assert result.returncode == 2 and not os.path.exists("checkpoint.pt")
    assert (
        result.stderr.count("\n") == 1 and "made for another model, Net with 600 parameters" in result.stderr
    )


@pytest.mark.parametrize("trainer", ["lightning", "trainer"])
def test_a_trainer_goes_on_past_its_last_step_and_saves_nothing(trainer):
    result = command(*TUNE, "--output", "r.json", SCRIPT, trainer, "monitor")
    assert result.returncode == 0 and "2.00 times as fast" in result.stdout, result.stderr
    assert [path for path in Path().rglob("*") if path.suffix in (".ckpt", ".safetensors", ".jsonl")] == []
    assert [setting.change for setting in read_recipe(Path("r.json")).changes] == ["checkpointing"]


def test_ranks_that_reduce_their_loss_agree():
    result = command(*TUNE, "--", *TORCHRUN, "--nproc-per-node=2", SCRIPT, "plain")
    assert result.returncode == 0 and result.stdout.count("2.00 times as fast") == 1, result.stderr
    assert "run --apply mfu_recipe.json -- " in result.stdout


def test_a_script_that_ends_first_is_told_how_many_steps_are_needed():
    result = command(*TUNE, "--skip", "fused_optimizer", SCRIPT, "plain", "short", "monitor")
    assert result.returncode == 2 and "ran out of steps before a change was tried" in result.stderr
    assert "mfu-monitor: the script's own monitor is off during a search" in result.stdout


def test_a_loop_that_fails_in_a_longer_epoch_is_tuned_with_its_own_epochs():
    result = command(*TUNE, SCRIPT, "plain", "indexed")
    assert result.returncode == 0 and "2.00 times as fast" in result.stdout, result.stderr
    assert result.stderr.count("Starting it again, with its own epochs") == 1


def test_a_scripts_batch_size_leaves_room_for_its_longest_batch():
    """A batch may have 40 positions, and one row in 50 has 10."""
    Path("train.py").write_text(PADDED_SCRIPT)
    result = command("batch-size", "--json", "--max-size", "6", "train.py")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["largest_fit"] == 4
    for trial in (trial for trial in found["trials"] if trial["batch_size"] <= 4):
        assert trial["samples_per_s"] == pytest.approx(trial["batch_size"] / (2 * 0.1))


def test_a_scripts_batch_size_is_searched_past_a_size_that_ends_it():
    """Throughput rises up to 16 samples, but more than 12 do not fit."""
    result = command("batch-size", "--json", "--headroom", "0", SCRIPT, "plain", "small", "--its-own-flag")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert 8 <= found["batch_size"] <= 12 and found["script_batch_size"] == 4
    for trial in (trial for trial in found["trials"] if trial["batch_size"] <= 12):
        size = trial["batch_size"]
        assert trial["samples_per_s"] == pytest.approx(size / (4 * (0.1 + 0.01 * size)))


def test_lightnings_validation_limits_a_size_that_it_shares():
    result = command(
        "batch-size", "--json", "--min-size", "2", "--max-size", "8", SCRIPT, "lightning", "small"
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["batch_size"] <= 6 and found["largest_fit"] <= 6
    assert found["trials"][0]["samples_per_s"] == pytest.approx(2 / (4 * 0.12))  # a step has two batches


def changed(**fields):
    return json.dumps(json.loads(RECIPE.read_text()) | fields)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (" " * 2**21, "larger than 1 MiB"),
        ('{"changes": []}', "is not a recipe"),
        (changed(version=2), "version 2"),
        (changed(changes=[{"change": "os.system"}]), "a change that this version lacks: 'os.system'"),
        (changed(changes=[{"change": "loader_workers", "amount": -1}]), "damaged"),
    ],
    ids=range(7),
)
def test_a_bad_recipe_is_one_line_before_the_script_starts(capsys, content, message):
    Path("r.json").write_text(content)
    status, _, err = cli(capsys, "run", "--apply", "r.json", SCRIPT)
    assert status == 2 and message in err and err.count("\n") == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_that_an_editor_has_saved_reads_the_same(encoding):
    Path("r.json").write_text(RECIPE.read_text(), encoding, newline="\r\n")
    assert read_recipe(Path("r.json")) == read_recipe(RECIPE)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["tune", "--output", SCRIPT, SCRIPT], "is not a recipe, so it is not replaced"),
        (["tune", "--skip", "compiling", SCRIPT], "--skip takes"),
        (["tune", "missing.py"], "there is no script"),
        (["batch-size", "--seq-len", "8", SCRIPT], "a script has its own"),
    ],
)
def test_a_mistake_shows_before_the_script_starts(capsys, args, message):
    status, _, err = cli(capsys, *args)
    assert status == 2 and message in err


def test_each_change_has_a_name_for_recipes():
    assert set(CHANGES) == set(GROUPS)


GPU_SCRIPT = """
import torch
from torch import nn
torch.manual_seed(0)
torch.cuda.set_per_process_memory_fraction(2**32 / torch.cuda.mem_get_info()[1])
layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
model = nn.Sequential(nn.Embedding(8192, 256), nn.TransformerEncoder(layer, 4), nn.Linear(256, 8192)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
for ids in torch.utils.data.DataLoader(torch.randint(8192, (4096, 256)), 32):
    ids = ids.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.mark.gpu
def test_on_a_gpu_a_script_is_tuned_and_runs_with_its_recipe():
    Path("train.py").write_text(GPU_SCRIPT)
    result = python("-m", "mfu_monitor", "tune", "--budget-s", "60", "train.py")
    print(result.stdout)
    assert result.returncode == 0 and "Compile the blocks" in result.stdout, result.stderr
    assert not any(word in result.stdout for word in ("failed", "results differ", "recompiling"))
    result = python("-m", "mfu_monitor", *APPLY, "mfu_recipe.json", "--steps", "20", "train.py")
    assert result.returncode == 0 and "From the recipe" in result.stderr, result.stderr
    # Four layers of 12 x 256 x 256 weights and their attention, and the head.
    per_token = 6 * (4 * 12 * 256**2 + 256 * 8192) + 4 * 12 * 256 * 256
    assert logged("run.jsonl").rows[-1]["perf/step_flops"] == 32 * 256 * per_token


@pytest.mark.gpu
def test_on_a_gpu_a_scripts_batch_size_keeps_within_its_memory():
    Path("train.py").write_text(GPU_SCRIPT)
    result = python("-m", "mfu_monitor", "batch-size", "--json", "train.py")
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    (chosen,) = [trial for trial in found["trials"] if trial["batch_size"] == found["batch_size"]]
    assert found["largest_fit"] >= 16 and chosen["peak_memory_gib"] <= 0.9 * 4
