"""`explain=True` in real runs."""

import json
import math
import signal
import time
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.core.protocols import Batch, Step
from mfu_monitor.explain import explainer
from mfu_monitor.hardware import cgroups, cpu
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.torch_compat import profiler
from mfu_monitor.torch_compat.internals import graphs_compiled
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from tests.support.helpers import PEAKS, Tiny, cli, fit, ids, is_heard, python, read_log, with_long_update

pytestmark = pytest.mark.filterwarnings("ignore::mfu_monitor.safety.warn_once.MonitorWarning")

ROWS, WIDE, NARROW = 256, 128, 101
FIRST_LAYER = f"{ROWS} x {NARROW} x {WIDE}"


@pytest.fixture(autouse=True)
def _no_full_collections(monkeypatch):
    monkeypatch.setattr(explainer.gc, "collect", lambda *_: 0)  # slow among all that the suite has imported


def net():
    return nn.Sequential(nn.Linear(WIDE, NARROW), nn.Dropout(0.1), nn.Linear(NARROW, 64))


def train(model, steps=12, accumulate=1, forward=None, between=lambda step, monitor: None, **options):
    optimizer = torch.optim.AdamW(model.parameters())
    device = next(model.parameters()).device
    with Monitor(model, **(PEAKS | {"explain": True} | options)) as monitor:
        for index in range(steps * accumulate):
            between(index, monitor)
            batch = torch.randn(ROWS, WIDE, device=device)
            with monitor.step(batch):
                (forward or model)(batch).square().mean().backward()
                if (index + 1) % accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    return monitor.summary()


def parts(explanation):
    assert sum(part.seconds for part in explanation.waterfall) == pytest.approx(explanation.step_time_s)
    return {part.name: part.seconds for part in explanation.waterfall}


def calls(explanation):
    return {matmul.shape: matmul.calls for matmul in explanation.matmuls}


def test_it_explains_the_steps_that_it_did_not_slow():
    summary = train(net(), 14, between=lambda *_: time.sleep(0.02), run_log="run.jsonl")
    explanation = summary.explanation
    assert summary.left_out["profiled"] == 5
    assert calls(explanation)[FIRST_LAYER] == pytest.approx(1)
    assert explanation.advice[0].name == "data" and parts(explanation)["data"] >= 0.02
    assert str(explanation) in str(summary)
    (record,) = [line for line in read_log("run.jsonl") if "waterfall" in line]
    assert record["waterfall"][0]["seconds"] == pytest.approx(ROWS * NARROW * (4 * WIDE + 6 * 64) / 1e15)


@pytest.mark.parametrize(
    ("cores", "quota", "ranks", "workers"),
    [
        (12, math.inf, 1, 11),
        (64, 6.5, 1, 5),
        (56, math.inf, 4, 13),
        (2, math.inf, 1, 4),
        (64, math.inf, 1, 16),
    ],
)
def test_the_advised_workers_suit_the_cores_of_the_process(clock, monkeypatch, cores, quota, ranks, workers):
    chip = cpu.Processor(name="x", cores=cores, ghz=2.0, flags=frozenset())
    monkeypatch.setattr(cpu, "processor", lambda: chip)
    monkeypatch.setattr(cgroups, "cpu_quota", lambda: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    fetches = iter(torch.utils.data.DataLoader(range(100), collate_fn=lambda _: clock.advance(10.0)))
    advice = train(net(), 14, between=lambda *_: next(fetches)).explanation.advice[0]
    assert advice.name == "data" and f"num_workers={workers}," in advice.change


def test_the_step_time_is_that_of_the_steps_after_listening_has_ended(clock, allocator, monkeypatch):
    model, retime = net(), explainer.retime

    def forward(batch):
        clock.advance(0.3 if is_heard(model) else 0.1)
        return model(batch)

    def allocating(*args):
        allocator.bytes += 10**6
        return retime(*args)

    monkeypatch.setattr(explainer, "retime", allocating)
    assert train(model, 18, forward=forward).explanation.step_time_s == pytest.approx(0.1)


def test_the_step_time_is_the_unprofiled_one(clock):
    model = net()

    def forward(batch):
        clock.advance(3.0 if torch.autograd._profiler_enabled() else 2.0)
        return model(batch)

    assert train(model, forward=forward).explanation.step_time_s == pytest.approx(2.0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_weights_and_random_numbers_are_unchanged(device):
    def run(explain):
        torch.manual_seed(0)
        model = net().to(device)
        assert (train(model, explain=explain).explanation is not None) == explain
        return [*model.parameters(), torch.rand(3), torch.rand(3, device=device)]

    assert all(map(torch.equal, run(False), run(True)))


@pytest.mark.parametrize("accumulate", [2, 9])
def test_a_few_micro_batches_stand_for_all(accumulate):
    explanation = train(net(), 8, accumulate).explanation
    assert calls(explanation)[FIRST_LAYER] == pytest.approx(accumulate)
    assert parts(explanation)["optimizer"] > 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_found(reentrant):
    model = net()
    summary = train(model, forward=lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant))
    assert calls(summary.explanation)[FIRST_LAYER] == pytest.approx(2)
    assert parts(summary.explanation)["recompute"] > 0


def test_a_matmul_is_listed_as_the_product_that_it_calls():
    layer = nn.Linear(WIDE, NARROW)
    summary = train(layer, forward=lambda x: x.view(2, -1, WIDE) @ layer.weight.T)
    assert calls(summary.explanation)[FIRST_LAYER] == pytest.approx(1)


def test_generation_with_eager_attention_is_explained(monkeypatch):
    from transformers import LlamaConfig, LlamaForCausalLM

    monkeypatch.setattr(explainer.Explainer, "_profiles_generation", True)  # however busy the machine is
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, attn_implementation="eager", **sizes)).eval()
    with Monitor(model, explain=True, flops_per_batch=1e6, **PEAKS) as monitor:
        for _ in range(10):
            prompt = ids(16, 14)  # the keys grow past 16, the size of a head
            with monitor.step(prompt):
                model.generate(prompt, min_new_tokens=6, max_new_tokens=6, pad_token_id=63)
    summary = monitor.summary()
    assert not any("explanation" in message for message in summary.warnings)
    assert parts(summary.explanation)["attention"] > 0


def test_a_compiled_model_is_not_compiled_again():
    model = net()
    before = graphs_compiled()
    summary = train(model, forward=torch.compile(model, backend="aot_eager", fullgraph=True))
    assert graphs_compiled() == before + 1
    assert calls(summary.explanation)[FIRST_LAYER] == pytest.approx(1)


def test_lightning_with_validation_after_every_step():
    callback = MFUCallback(explain=True, **PEAKS)
    fit(callback, with_long_update(Tiny()), [ids(64, 32)] * 10, validation=[ids()], val_check_interval=1)
    explanation = callback.summary().explanation
    assert calls(explanation) == pytest.approx(
        dict.fromkeys(("2048 x 50 x 16", "2048 x 16 x 50", "50 x 16 x 2048"), 1)
    )
    found = parts(explanation)
    assert found["matmul"] > 0 and found["optimizer"] > 0 and found["recompute"] == 0


def test_a_pause_is_not_profiled():
    def evaluate(index, monitor):
        if index == 7:
            with monitor.paused():
                assert not torch.autograd._profiler_enabled()

    assert train(net(), between=evaluate).explanation.steps == 1


@pytest.mark.parametrize(("steps", "explained"), [(4, False), (5, False), (6, True)])
def test_a_short_run(steps, explained):
    summary = train(net(), steps)
    assert not torch.autograd._profiler_enabled()
    assert (summary.explanation is not None) == explained
    assert any(f"ended after {steps} steps" in message for message in summary.warnings) != explained


@pytest.mark.parametrize(("starts_at", "warmup"), [(0, 0), (6, 0), (3, 5)])
def test_another_profiler_gets_its_whole_trace(starts_at, warmup):
    schedule = torch.profiler.schedule(wait=0, warmup=warmup, active=99) if warmup else None
    theirs, entries = torch.profiler.profile(schedule=schedule), dict(vars(profiler.backend))

    def drive(index, _):
        if index >= starts_at:
            theirs.step() if index > starts_at else theirs.start()

    summary = train(net(), 10, between=drive, flops_per_batch=1e6)
    theirs.stop()
    assert (
        sum(event.name == "Optimizer.step#AdamW.step" for event in theirs.events()) == 10 - starts_at - warmup
    )
    assert summary.explanation is None and any("another profiler" in message for message in summary.warnings)
    assert all(vars(profiler.backend)[name] is entries[name] for name in profiler._ENTRIES)


@pytest.mark.parametrize("broken", ["Recorder", "Trace", "attribute", "retime", "analyse"])
def test_a_failure_costs_one_warning(monkeypatch, broken):
    monkeypatch.setattr(explainer, broken, lambda *_: 1 / 0)
    summary = train(net())
    assert summary.steps == 12 and summary.mfu and not torch.autograd._profiler_enabled()
    assert sum("ZeroDivisionError" in message for message in summary.warnings) == 1
    assert (summary.explanation is None) == (broken in ("Recorder", "analyse"))


@pytest.mark.parametrize("interrupted", ["Recorder", "Trace"])
def test_what_a_signal_handler_raises_is_no_failure_of_ours(monkeypatch, request, interrupted):
    def preempt(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, preempt)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    monkeypatch.setattr(explainer, interrupted, lambda *_: signal.raise_signal(signal.SIGUSR1))
    warn_once = WarnOnce()
    subject = explainer.Explainer(torch.device("cpu"), Options(), warn_once, print)
    with pytest.raises(TimeoutError):
        for _ in range(12):
            batch = Batch(tokens=1, samples=1)
            subject.start_batch(batch)
            subject.end_batch(batch)
            subject.end_step(Step(0, [batch], is_warm_up=False, launched_at=0))
    assert warn_once.messages == () and not torch.autograd._profiler_enabled()


def test_an_exception_in_a_profiled_step_ends_the_profile():
    model = net()
    with pytest.raises(KeyError):
        train(model, forward=lambda batch: {}[0] if torch.autograd._profiler_enabled() else model(batch))
    assert not torch.autograd._profiler_enabled()


_TWO_RANKS = """
import json, os, time, torch
from torch import distributed, nn
from mfu_monitor import Monitor

rank = int(os.fork() == 0)
distributed.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters())
with Monitor(model, explain=True, peak_tflops=1, mamf_tflops=1) as monitor:
    for batch in torch.randn(14, 8, 64):
        with monitor.step(batch):
            time.sleep(0.03 * rank)
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
found = monitor.summary().explanation
with open(f"{rank}.json", "w") as file:
    json.dump(found and [advice.name for advice in found.advice], file)
distributed.barrier()
os._exit(0) if rank else os.wait()
"""


def test_rank_0_explains_its_wait_for_a_slower_rank(tmp_path):
    done = python("-c", _TWO_RANKS, timeout=120, GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first[0] == "communication" and second is None


def test_the_command(capsys):
    size = ["--layers", 1, "--width", 32, "--heads", 2, "--vocab", 64, "--batch-size", 1, "--seq-len", 256]
    options = ["--steps", 12, "--peak-tflops", 9, "--mamf-tflops", 8, "--device", "cpu", "--json"]
    status, out, _ = cli(capsys, "explain", *size, *options, "--explicit-attention", "--checkpointing")
    result = json.loads(out)
    found = {part["name"]: part["seconds"] for part in result["waterfall"]}
    assert status == 0 and found["attention"] > 0 and found["recompute"] > 0
    assert "2 of 256 x 256 x 16" in [matmul["shape"] for matmul in result["matmuls"]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--layers", 2], "--width"),
        (["--steps", 3], "--steps"),
        (["--precision", "int3"], "precision"),
        (["--attention", "half"], "attention"),
        (["--batch-size", 10**9], "does not fit"),
    ],
)
def test_a_mistake_is_one_line(capsys, arguments, cause):
    status, out, err = cli(capsys, "explain", "--device", "cpu", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_the_gpts_options_change_no_result():
    def gradient(**options):
        torch.manual_seed(0)
        model = GPT(GPTConfig(layers=1, width=16, heads=2, vocab=50, **options))
        model(ids(), ids()).backward()
        return model.tokens.weight.grad

    torch.testing.assert_close(gradient(explicit_attention=True, checkpointing=True), gradient())


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_kernels_are_traced_to_their_operators_and_retimed(monkeypatch, precision):
    captures, analyse = [], explainer.analyse
    monkeypatch.setattr(explainer, "analyse", lambda *given: captures.append(given[1]) or analyse(*given))
    monkeypatch.setattr("mfu_monitor.explain.retiming._WORTH_TIMING", 0.0)
    monkeypatch.setattr("mfu_monitor.explain.retiming.BUDGET_S", 60.0)
    monkeypatch.setattr("mfu_monitor.explain.analysis.MOST_KERNELS", 100)
    config = GPTConfig(layers=1, width=128, heads=2, vocab=1001, explicit_attention=True, checkpointing=True)
    model, batch = GPT(config).cuda(), ids(2, 256).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    tf32 = torch.backends.cuda.matmul.allow_tf32
    with Monitor(model, explain=True, **PEAKS) as monitor:
        for _ in range(12):
            with monitor.step(batch):
                with torch.autocast("cuda", torch.bfloat16) if precision == "bf16" else nullcontext():
                    loss = model(batch, batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    summary = monitor.summary()
    assert not any("explanation" in message for message in summary.warnings)
    found = parts(summary.explanation)
    assert all(found[name] > 0 for name in ("attention", "other", "optimizer", "recompute"))
    shapes = calls(summary.explanation)
    assert [shapes["512 x 1001 x 128"], shapes["1001 x 128 x 512"]] == pytest.approx([1, 1])
    retimed = " ".join(captures[0].retimings)
    assert "512 x 1024 x 128" in retimed and "causal=True" in retimed
    assert ("tf32" in retimed) == (precision == "fp32")
    assert torch.backends.cuda.matmul.allow_tf32 == tf32
