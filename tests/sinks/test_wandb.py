import re
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.loggers import WandbLogger

from mfu_monitor import MFUCallback, MonitorWarning, find_batch_size
from mfu_monitor.core.mfu import rates
from mfu_monitor.core.rows import join, work_of
from mfu_monitor.options import Options
from mfu_monitor.safety.warn_once import WarnOnce
from mfu_monitor.schema.explanation import Explanation, Part
from mfu_monitor.schema.records import Row, Work
from mfu_monitor.schema.summary import Summary
from mfu_monitor.sinks.wandb.backlog import MAX_ROWS, Backlog
from mfu_monitor.sinks.wandb.sink import WandbSink, WandbTarget
from tests.support import wandb_files
from tests.support.helpers import PEAKS, Tiny, ids, loader, python, tiny_net, trainer
from tests.support.loops import loop
from tests.support.wandb_files import axes, column, config, history, summary

wandb = wandb_files.wandb
HERE = Path()


def new_sink(**target):
    return WandbSink(WandbTarget(**target), Options(), WarnOnce())


def row_of(metrics, step):
    return Row(step, metrics, work=work_of({"perf/step_time_s": 0.0} | metrics))


def ours(rows, axis="perf/step"):
    return column(rows, "perf/total_tokens", axis)


USERS = {  # what each logs after a step, and the row number that wandb alone would give it
    "step=": lambda step: ({"step": step}, step),
    "step= from 1, committed": lambda step: ({"step": step + 1, "commit": True}, step + 1),
    "no step": lambda step: ({}, step),
    "every tenth step": lambda step: None if step % 10 else ({"step": step}, step),
    "every tenth, no step": lambda step: None if step % 10 else ({}, step // 10),
    "epochs": lambda step: ({"step": step // 20}, step // 20) if step % 20 == 19 else None,
    "never": lambda step: None,
}


@pytest.mark.parametrize("user", USERS)
def test_rows_that_come_late_and_together_are_all_kept_and_move_none_of_the_users(wandb, user):
    wandb.init()
    sink, expected = new_sink(), []
    for step in range(60):
        if step % 7 == 6:
            for late in range(max(step - 8, 0), step - 1):
                sink.log(row_of({"perf/total_tokens": late}, late))
        if call := USERS[user](step):
            wandb.log({"loss": step}, **call[0])
            expected.append((call[1], step))
    for late in range(54, 60):
        sink.log(row_of({"perf/total_tokens": late}, late))
    last = expected[-1][0] + 1 if expected else 0
    wandb.log({"accuracy": 1}, step=last)
    wandb.finish()
    rows = history(HERE)
    assert column(rows, "loss") == expected and column(rows, "accuracy") == [(last, 1)]
    assert ours(rows) == [(step, step) for step in range(60)]


def test_a_plain_loop_needs_only_an_active_run(wandb, clock):
    with wandb.init() as run:
        seconds = [9, 9, 1, 1, 1, 5]
        loop(6, lambda step: run.log({"loss": step}, step=step), lambda step: clock.advance(seconds[step]))
        run.log({"accuracy": 1}, step=5)
    rows = history(HERE)
    assert column(rows, "loss") == [(step, step) for step in range(6)] and column(rows, "accuracy") == [
        (5, 1)
    ]
    assert column(rows, "perf/step_time_s", "perf/step") == list(enumerate(seconds))
    assert axes(HERE)["perf/mfu"] == "perf/step"
    final = summary(HERE)
    assert (final["perf/tokens_per_s"], final["perf/step_time_s"], final["perf/total_tokens"]) == (16, 1, 192)
    assert not [key for key in final if re.search("at_least|note|incomplete|ofu|dram|hardware", key)]
    sources = config(HERE)["mfu_monitor"]
    assert (sources["attention"], sources["world_size"]) == ("full", 1) and sources["device"]
    assert "watched step" in sources["flops_source"]
    assert sources["peaks"]["fp32"] == {
        "theoretical_tflops": 1000,
        "theoretical_source": "peak_tflops argument",
        "mamf_tflops": 800,
        "mamf_source": "mamf_tflops argument",
    }
    assert not {"_log", "_finish"} & vars(run).keys()


def test_a_run_that_had_rows_before_and_two_monitors_in_it(wandb):
    wandb.init()
    wandb.log({"loss": -1}, step=99)
    for start in (100, 110):
        loop(3, lambda step, start=start: wandb.log({"loss": step}, step=start + step))
    wandb.finish()
    rows = history(HERE)
    assert [number for number, _ in column(rows, "loss")] == [99, 100, 101, 102, 110, 111, 112]
    assert ours(rows) == [(0, 32), (1, 64), (2, 96)] * 2


def test_a_log_function_that_sends_the_rows_itself_gets_no_doubles(wandb):
    wandb.init()
    loop(4, lambda step: None, log=lambda metrics, step: wandb.log(metrics, step=step))
    wandb.finish()
    assert ours(history(HERE), "_step") == [(0, 32), (1, 64), (2, 96), (3, 128)]


def test_a_users_own_values_under_our_keys_are_kept(slow_steps, wandb):
    wandb.init()
    loop(3, lambda step: wandb.log({"perf/step_time_s": -1, "perf/tokens_per_s": -step}, step=step))
    wandb.finish()
    assert column(history(HERE), "perf/tokens_per_s") == [(0, 0), (1, -1), (2, -2)]


def test_a_log_function_whose_step_is_too_late_for_wandb_loses_no_row(wandb):
    wandb.init()
    forward = lambda metrics, step: wandb.log(metrics, step=step)  # noqa: E731
    loop(4, lambda step: wandb.log({"loss": step}, step=step + 2), log=forward)
    wandb.finish()
    assert ours(history(HERE)) == [(0, 32), (1, 64), (2, 96), (3, 128)]
    assert column(history(HERE), "loss") == [(step + 2, step) for step in range(4)]


def test_a_user_who_logs_rarely_sees_rows_that_cover_the_steps_between(wandb):
    wandb.init()
    sink = new_sink()
    for step in range(300):
        sink.log(row_of({"perf/step_time_s": 1.0 + step % 2, "perf/tokens_per_s": 6 / (1 + step % 2)}, step))
        if step % 100 == 99:
            wandb.log({"loss": step})
    wandb.finish()
    rows = history(HERE)
    assert column(rows, "loss") == [(0, 99), (1, 199), (2, 299)]
    # They lag by 30 s of steps, which is 20 steps. Each pair of steps has 12 tokens in 3 s.
    speeds = column(rows, "perf/tokens_per_s", "perf/step")
    assert speeds[:3] == [(step, pytest.approx(4)) for step in (79, 179, 279)]
    assert [step for step, _ in speeds[3:]] == list(range(280, 300))


@given(st.lists(st.tuples(*[st.floats(1, 1e3)] * 5), min_size=1, max_size=9))
def test_a_joined_row_is_summed_work_over_summed_time(steps):
    backlog = Backlog()
    for step, (flops, ideal, tokens, seconds, part) in enumerate(steps):
        work = Work(flops=flops, peak_s=ideal, tokens=tokens, real_tokens=tokens / part, seconds=40 + seconds)
        backlog.add(Row(step, rates(work), work=work))
    (row,) = backlog.take(1)
    flops, ideal, tokens, seconds, _ = map(sum, zip(*steps, strict=True))
    seconds += 40 * len(steps)
    expected = {
        "perf/mfu": ideal / seconds,
        "perf/tokens_per_s": tokens / seconds,
        "perf/peak_tflops": flops / ideal / 1e12,
        "perf/step_flops": flops / len(steps),
        "perf/padding_fraction": 1 - sum(step[2] / step[4] for step in steps) / tokens,
    }
    assert {key: row.metrics[key] for key in expected} == pytest.approx(expected)


def test_the_backlog_is_bounded_and_thinned_evenly():
    backlog = Backlog()
    for step in range(20_000):
        backlog.add(row_of({"perf/step_time_s": 1.0}, step))
        assert len(backlog) <= MAX_ROWS
    rows = backlog.take(MAX_ROWS)
    assert sum(row.steps for row in rows) == 20_000 and max(row.steps for row in rows) < 100


def fit_with_wandb(after_batch, **options):
    user = LambdaCallback(on_train_batch_start=lambda trainer, *_: after_batch(trainer.global_step))
    logger = WandbLogger(save_dir=Path.cwd(), **options)
    trainer(MFUCallback(**PEAKS), user, logger=logger, log_every_n_steps=4).fit(Tiny(), loader([ids()] * 9))
    logger.experiment.finish()
    return history(HERE)


def test_lightning_rows_share_its_axis_and_the_users_rows_keep_their_place_on_it(wandb):
    def user(step):
        if step == 5:
            wandb.log({"half": 1}, commit=False)
        if step == 6:
            wandb.log({"picture": 1})

    rows, axis = fit_with_wandb(user), "trainer/global_step"
    assert ours(rows, axis) == ours(rows) == [(step, 32 * (step + 1)) for step in range(9)]
    # The step of the last loss.
    assert column(rows, "half", axis) == column(rows, "picture", axis) == [(3, 1)]
    assert axes(HERE)["perf/mfu"] == axis and summary(HERE)["perf/steady_steps"] == 7


def test_explicit_steps_under_lightning_and_a_loggers_prefix(wandb):
    rows = fit_with_wandb(
        lambda step: step in (3, 8) and wandb.log({"picture": step}, step=step - 1), prefix="a"
    )
    assert [value for _, value in column(rows, "picture")] == [3, 8] and column(rows, "picture")[1][0] == 7
    assert [step for step, _ in column(rows, "a-perf/mfu", "perf/step")] == list(range(9))
    assert [step for step, _ in column(rows, "a-loss", "trainer/global_step")] == [3, 7]


def test_the_waterfall_and_the_batch_size_curve_are_charts(wandb):
    wandb.init()
    net = tiny_net()
    search = find_batch_size(lambda size: net(ids(size)), max_size=2, objective="largest", preserve=[net])
    loop(2, lambda step: wandb.log({"loss": step}), net=net)
    parts = (Part(name="ideal", label="ideal", seconds=1), Part(name="data", label="data", seconds=3))
    empty = dict.fromkeys(("matmuls", "kernels", "advice", "notes"), ())
    found = Explanation(steps=1, step_time_s=4, mfu=0.25, padding_fraction=None, waterfall=parts, **empty)
    new_sink().note(found)
    wandb.finish()
    assert column(history(HERE), "loss") == [(0, 0), (1, 1)]
    assert {"_wandb.visualize.perf/waterfall", "_wandb.visualize.perf/batch_sizes"} <= config(HERE).keys()
    assert wandb_files.table(HERE, "perf/waterfall") == [["01 ideal", 1, 0.25], ["02 data", 3, 0.75]]
    curve = [row[:2] for row in wandb_files.table(HERE, "perf/batch_sizes")]
    assert curve == [[t.batch_size, t.samples_per_s] for t in search.trials if t.samples_per_s] != []


@pytest.mark.filterwarnings("ignore:.*incomplete")
def test_an_incomplete_count_is_also_logged_as_a_lower_bound(wandb):
    @torch.library.custom_op("wandb_test::matmul", mutates_args=())
    def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return a @ b

    wandb.init()
    monitor = loop(4, lambda step: None, lambda step: product(torch.ones(3, 5), torch.ones(5, 7)))
    wandb.finish()
    rows, final, mfu = history(HERE), summary(HERE), monitor.summary().mfu
    for name in ("mfu", "mamfu", "hfu", "tflops", "step_flops", "total_flops"):
        assert len(column(rows, f"perf/{name}")) == 4
        assert column(rows, f"perf/{name}_at_least") == column(rows, f"perf/{name}")
        assert final[f"perf/{name}_at_least"] == final[f"perf/{name}"]
    assert final["perf/mfu"] == mfu and axes(HERE)["perf/mfu_at_least"] == "perf/step"
    assert final["perf/mfu_note"] == f"at least {100 * mfu:.2g}%; not counted: wandb_test::matmul"


def summarised(**fields):
    return Summary(steady_steps=3, mfu=0.312, **fields)


def test_one_incomplete_step_bounds_its_own_row_all_later_totals_and_the_summary(wandb):
    wandb.init()
    sink = new_sink(axis="train/global_step", prefix="train/")
    for step, flag in enumerate([{}, {"perf/flops_incomplete": 1.0}, {}]):
        sink.log(row_of({"perf/mfu": step / 10, "perf/total_flops": step + 1, **flag}, step))
    sink.note(summarised())
    wandb.finish()
    rows, final = history(HERE), summary(HERE)
    assert column(rows, "train/perf/mfu_at_least") == [(1, 0.1)]
    assert column(rows, "train/perf/total_flops_at_least") == [(1, 2), (2, 3)]
    assert final["perf/mfu_at_least"] == final["train/perf/mfu_at_least"] == 0.312
    assert final["perf/mfu_note"].startswith("at least 31.2%")


@pytest.mark.parametrize(("check", "flag"), [("count too high", 1), ("confirmed", 0)])
def test_the_summary_has_the_gpus_counters_and_their_verdict(wandb, check, flag):
    wandb.init()
    sink = new_sink()
    sink.log(row_of({"perf/ofu": 0.1, "perf/dram_active": 0.2, "perf/flops_contradicted": 1.0}, 0))
    sink.note(summarised(ofu=0.4, dram_active=0.6, hardware_check=check))
    wandb.finish()
    found = [
        summary(HERE)[f"perf/{name}"]
        for name in ("ofu", "dram_active", "hardware_check", "flops_contradicted")
    ]
    assert found == [0.4, 0.6, check, flag]


def test_a_joined_row_keeps_flags_and_weights_the_counters_by_time():
    first = {
        "perf/ofu": 0.6,
        "perf/dram_active": 0.5,
        "perf/flops_contradicted": 1,
        "perf/flops_incomplete": 1,
    }
    row = join(
        row_of(first | {"perf/step_time_s": 1}, 0), row_of({"perf/ofu": 0.2, "perf/step_time_s": 3}, 1)
    )
    assert row.metrics == pytest.approx(first | {"perf/ofu": 1.2 / 4, "perf/step_time_s": 2})


def test_a_run_that_cannot_be_joined_costs_one_warning_and_not_the_monitor(wandb, monkeypatch):
    def no_answer(run):
        raise TimeoutError("the service does not answer")

    callback, logger = MFUCallback(**PEAKS), WandbLogger(save_dir=Path.cwd())
    with monkeypatch.context() as patch, pytest.warns(MonitorWarning, match="wandb could not be set up"):
        patch.setattr(type(logger.experiment), "step", property(no_answer))
        trainer(callback, logger=logger).fit(Tiny(), loader([ids()] * 4))
    assert (callback.summary().steps, len(callback.summary().warnings)) == (4, 1)


@pytest.mark.parametrize("stage", ["set-up", "the user's row", "finish"])
def test_what_a_signal_handler_raises_inside_our_code_reaches_the_user(wandb, monkeypatch, request, stage):
    def preempt(number, frame):
        raise TimeoutError

    before = signal.signal(signal.SIGUSR1, preempt)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))
    run = wandb.init()
    if stage != "set-up":
        new_sink().log(row_of({"perf/mfu": 0.5}, 0))
    calls = {
        "set-up": lambda: new_sink(run=run),
        "the user's row": lambda: run.log({"loss": 1}),
        "finish": run.finish,
    }
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(type(run), "step", property(lambda _: signal.raise_signal(signal.SIGUSR1)))
        patch.setattr(type(run), "define_metric", lambda *_, **__: signal.raise_signal(signal.SIGUSR1))
        calls[stage]()


def test_a_run_that_is_finished_early_costs_one_warning(slow_steps, wandb):
    wandb.init()
    with pytest.warns(MonitorWarning, match="finished before the monitor"):
        monitor = loop(4, lambda step: step == 1 and wandb.finish())
    assert ours(history(HERE)) == [(0, 32), (1, 64)] and len(monitor.summary().warnings) == 1


def test_a_disabled_run_is_left_alone(wandb):
    wandb.init(mode="disabled")
    assert loop(3, lambda step: wandb.log({"loss": step})).summary().warnings == ()


def test_wandb_is_not_imported_for_the_user_and_a_script_need_not_finish_its_run(wandb, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # the script starts and ends its own
    script = """if True:
        import sys, torch, mfu_monitor
        def loop():
            with mfu_monitor.Monitor(torch.nn.Linear(2, 2), flops_per_batch=1, peak_tflops=1, mamf_tflops=1) as m:
                for _ in range(3):
                    with m.step(torch.ones(4, 8, dtype=int)):
                        pass
        loop()
        assert "wandb" not in sys.modules
        import wandb
        wandb.init(settings={"x_disable_stats": True, "x_disable_meta": True, "x_save_requirements": False})
        loop()
    """
    result = python("-c", script)
    assert result.returncode == 0, result.stderr
    assert ours(history(HERE)) == [(0, 32), (1, 64), (2, 96)]
