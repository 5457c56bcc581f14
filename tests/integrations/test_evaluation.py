"""Validation, tests and prediction have summaries of their own, and leave a training's figures alone."""

import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LambdaCallback

from mfu_monitor import MFUCallback, Monitor, MonitorWarning
from mfu_monitor.core.meter import Meter
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from mfu_monitor.torch_compat.internals import graphs_compiled
from tests.support import hugging_face as hf
from tests.support import wandb_files
from tests.support.helpers import (
    FLOPS_PER_TOKEN,
    PEAKS,
    Rows,
    Tiny,
    cli,
    fit,
    ids,
    is_watched,
    loader,
    read_log,
    tiny_net,
    trainer,
)

FORWARD_FLOPS = FLOPS_PER_TOKEN / 3  # of a token
# 2N + 4LHQT a token, with the rotary angles inside the tolerance.
LLAMA_FORWARD_FLOPS = pytest.approx(
    2 * (4 * hf.WIDTH**2 + 3 * hf.WIDTH * hf.INNER + hf.WIDTH * hf.VOCAB) + 4 * hf.WIDTH * hf.LENGTH,
    rel=0.005,
)
wandb = wandb_files.wandb


def flops_per_token(summary):
    return summary.tflops * 1e12 / summary.tokens_per_s


class Evaluated(Tiny):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.each_validation()
        self.net(batch)

    test_step = validation_step

    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        self.each_validation()
        return self.net(batch)


@pytest.mark.parametrize(
    ("method", "stage"), [("validate", "validation"), ("test", "test"), ("predict", "prediction")]
)
def test_each_stage_of_lightning_has_a_summary_and_a_run_log(clock, capsys, method, stage):
    callback, rows = MFUCallback(explain=True, **PEAKS), Rows()
    slow = torch.utils.data.DataLoader([ids()] * 4, None, collate_fn=lambda x: clock.advance(1) or x)
    getattr(trainer(callback, logger=rows), method)(Evaluated(None, lambda: clock.advance(3)), [slow, slow])
    summary = callback.summary()
    assert summary == callback.summary(stage) and (summary.stage, summary.steps) == (stage, 8)
    assert (summary.tokens_per_s, summary.data_wait_fraction) == (32 / 4, 1 / 4)
    assert flops_per_token(summary) == pytest.approx(FORWARD_FLOPS)
    assert not (rows.steps() or summary.explanation or summary.warnings or callback.summary("training").steps)
    assert capsys.readouterr().out.count(str(summary)) == 1
    assert [path.name for path in Path().rglob("*.jsonl")] == [f"mfu_{stage}.jsonl"]
    status, out, _ = cli(capsys, "report", f"mfu_{stage}.jsonl")
    assert not status and str(summary) in out


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_predictions_are_unchanged(precision):
    def predict(*callbacks):
        torch.manual_seed(0)
        module, batches = Evaluated(), [ids() for _ in range(3)]
        return trainer(*callbacks, precision=precision).predict(
            module, loader(batches)
        ), torch.get_rng_state()

    torch.testing.assert_close(predict(MFUCallback(**PEAKS)), predict(), rtol=0, atol=0)


def test_validation_of_a_compiled_model_makes_the_same_graphs_and_weights():
    def run(*callbacks):
        torch.compiler.reset()
        torch.manual_seed(0)
        module, before = Evaluated(), graphs_compiled()
        module.net = torch.compile(module.net, backend="aot_eager")
        fitter = trainer(*callbacks, val_check_interval=2, num_sanity_val_steps=0)
        fitter.fit(module, loader([ids()] * 4), loader([ids()] * 3))
        return graphs_compiled() - before, module.state_dict()

    callback = MFUCallback(**PEAKS)
    torch.testing.assert_close(run(callback), run(), rtol=0, atol=0)
    assert flops_per_token(callback.summary().validation) == pytest.approx(FORWARD_FLOPS)


def test_a_test_after_a_fit_leaves_its_summary_log_and_totals():
    callback, module = MFUCallback(run_log="run.jsonl", **PEAKS), Evaluated()
    fitter = trainer(callback)
    fitter.fit(module, loader([ids()] * 3))
    fitted, log = callback.summary(), read_log("run.jsonl")
    fitter.test(module, loader([ids()] * 5))
    fitter.save_checkpoint("last.ckpt")
    assert callback.summary() == fitted and fitted.validation is None and read_log("run.jsonl") == log
    assert callback.summary("test").steps == read_log("run_test.jsonl")[-1]["steps"] == 5
    assert torch.load("last.ckpt", weights_only=False)["mfu_monitor"]["tokens"] == 3 * 32
    with pytest.raises(ValueError, match=r"stage must be one of .*'prediction', not 'predict'"):
        callback.summary("predict")


def test_validation_inside_a_fit_is_summarised_beside_it(clock, wandb):
    watched = []

    def validate():
        watched.append(is_watched())
        clock.advance(2)

    wandb.init()
    callback, module = MFUCallback(**PEAKS), Evaluated(lambda: clock.advance(100), validate)
    rows = fit(callback, module, [ids()] * 6, validation=[ids(2)] * 3, val_check_interval=2)
    wandb.finish()
    summary, validation = callback.summary(), callback.summary().validation
    assert rows.values("perf/step_time_s") == [100] * 6 and rows.values("perf/total_tokens")[-1] == 6 * 32
    assert summary.time_outside_steps["validation"] == pytest.approx(
        18 / (600 + 18 + 4)
    )  # 4 s of sanity check
    assert validation == callback.summary("validation") and validation.stage == "validation"
    assert (validation.steps, validation.tokens_per_s, validation.step_time_p90_s) == (9, 16 / 2, 2)
    assert flops_per_token(validation) == pytest.approx(FORWARD_FLOPS) and validation.goodput is None
    assert watched[2] and not any(watched[:2] + watched[-3:])
    assert (
        read_log("mfu_run.jsonl")[-1]["validation"]["steps"] == 9
        and not Path("mfu_validation.jsonl").exists()
    )
    history = wandb_files.history(Path())
    assert [row["perf/step_time_s"] for row in history if "perf/step_time_s" in row] == [100] * 6


@pytest.mark.parametrize("given", ["arguments", "attribute", "function"])
def test_counts_of_a_training_batch_are_not_taken_for_validations(given):
    module = Evaluated()
    options = {
        "arguments": {"flops_per_batch": 1e6, "tokens_per_batch": 1000},
        "function": {"tokens_per_batch": lambda batch: 2 * batch.numel()},
    }
    if given == "attribute":
        module.flops_per_batch = 1e6
    callback = MFUCallback(**options.get(given, {}), **PEAKS)
    fit(callback, module, [ids()], validation=[ids(2)] * 5)
    assert flops_per_token(callback.summary().validation) == pytest.approx(
        FORWARD_FLOPS / (2 if given == "function" else 1)
    )


def test_validation_repeats_neither_a_warning_nor_a_measurement(pretend_device, monkeypatch):
    measurements = []
    pretend_device("A device that no table has")
    monkeypatch.setattr(
        "mfu_monitor.hardware.mamf.quick_mamf.measure_quickly", lambda *_: measurements.append(1) or 1 / 0
    )
    callback = MFUCallback()
    with pytest.warns(MonitorWarning) as caught:
        fit(callback, Evaluated(), [ids()] * 2, validation=[ids()] * 2)
    ours = [warning for warning in caught if warning.category is MonitorWarning]
    assert len(ours) == len(callback.summary().warnings) == 2 and len(measurements) == 1
    assert callback.summary().validation.warnings == ()


def test_a_failure_in_validation_costs_one_warning_and_no_training_step(monkeypatch):
    start_batch = Meter.start_batch
    monkeypatch.setattr(
        Meter, "start_batch", lambda self, batch: start_batch(self, batch) if len(batch) == 4 else 1 / 0
    )
    callback = MFUCallback(**PEAKS)
    with pytest.warns(MonitorWarning, match="ZeroDivisionError.*only the validation figures") as caught:
        fit(callback, Evaluated(), [ids()] * 3, validation=[ids(2)] * 2, val_check_interval=1)
    assert [warning.category for warning in caught].count(MonitorWarning) == 1
    assert callback.summary().steps == 3 and not callback.summary().warnings


def test_an_error_in_a_test_leaves_nothing_behind(capsys):
    def fail(trainer, module, batch, batch_idx, *_):
        if batch_idx == 1:
            raise KeyError

    callback, threads = MFUCallback(**PEAKS), threading.active_count()
    tester = trainer(callback, LambdaCallback(on_test_batch_start=fail))
    with pytest.raises(KeyError):
        tester.test(Evaluated(), loader([ids()] * 3))
    assert callback.summary().steps == 1 and capsys.readouterr().out.count("mfu-monitor") == 1
    assert not is_watched() and threading.active_count() <= threads
    assert "batch_to_device" not in vars(tester.strategy)


class Uneven(Evaluated):
    def predict_dataloader(self):
        return loader([ids()] * (3 + 2 * self.global_rank))


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks the test process")
def test_forked_ranks_may_have_different_numbers_of_batches():
    callback, module = MFUCallback(**PEAKS), Uneven()
    ranks = trainer(callback, devices=2, strategy="ddp_fork", use_distributed_sampler=False)
    ranks.fit(module, loader([ids()] * 2), loader([ids()] * 4))
    ranks.predict(module, return_predictions=False)
    fitted, predicted = callback.summary(), callback.summary("prediction")
    assert (fitted.steps, fitted.devices, fitted.validation.steps, fitted.validation.devices) == (2, 2, 4, 1)
    assert predicted.steps == 3 and "only rank 0 of 2" in str(predicted)


def timed_llama(clock):
    model = hf.llama()
    model.register_forward_pre_hook(lambda module, _: clock.advance(100 if module.training else 2))
    return model


def test_the_hugging_face_trainer_evaluates_several_data_sets_and_predicts(clock, capsys):
    callback = MFUTrainerCallback(**PEAKS)
    evaluator = hf.make(model=timed_llama(clock), per_device_eval_batch_size=2)
    evaluator.compute_metrics = lambda _: clock.advance(1000) or {}
    evaluator.add_callback(callback)
    evaluator.evaluate({"a": hf.texts(8), "b": hf.texts(6)})
    evaluated = callback.summary()
    assert (evaluated.stage, evaluated.steps, evaluated.tokens_per_s) == ("validation", 7, 2 * hf.LENGTH / 2)
    assert flops_per_token(evaluated) == LLAMA_FORWARD_FLOPS
    assert capsys.readouterr().out.count("mfu-monitor") == 1
    predictions = evaluator.predict(hf.texts(4)).predictions
    assert (callback.summary().stage, callback.summary().steps) == ("prediction", 2)
    assert (predictions == hf.make(per_device_eval_batch_size=2).predict(hf.texts(4)).predictions).all()
    assert callback.summary("validation") == evaluated and "prediction_step" not in vars(evaluator)
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "mfu_prediction.jsonl",
        "mfu_validation.jsonl",
    ]


def test_evaluation_inside_train_is_summarised_beside_it(clock, capsys):
    class Predicts(transformers.TrainerCallback):
        def on_evaluate(self, *args, **kwargs):
            fitter.predict(hf.texts(1))

    callback = MFUTrainerCallback(**PEAKS)
    options = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "eval_on_start": True,
        "per_device_eval_batch_size": 1,
    }
    fitter = hf.make(callback, Predicts(), model=timed_llama(clock), **options)
    fitter.train()
    summary, validation = callback.summary(), callback.summary().validation
    assert (summary.steps, summary.step_time_p90_s, callback.summary("prediction").steps) == (6, 100, 4)
    assert (validation.steps, validation.tokens_per_s) == (4 * 2, hf.LENGTH / 2)
    assert flops_per_token(validation) == LLAMA_FORWARD_FLOPS
    assert capsys.readouterr().out.count(str(summary)) == 1
    fitter.evaluate()
    assert callback.summary() == summary and callback.summary("validation").steps == 2


def test_a_trainer_that_predicts_by_generating():
    config = transformers.T5Config(
        vocab_size=hf.VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)

    def predict(*callbacks):
        options = {"predict_with_generate": True, "generation_max_length": 4, "per_device_eval_batch_size": 2}
        args = hf.settings(transformers.Seq2SeqTrainingArguments, **options)
        return transformers.Seq2SeqTrainer(model, args, callbacks=list(callbacks)).predict(hf.texts(8))

    callback = MFUTrainerCallback(**PEAKS)
    assert (predict(callback).predictions == predict().predictions).all()
    assert (callback.summary().stage, callback.summary().steps) == ("prediction", 4)
    assert not callback.summary().warnings


@pytest.mark.gpu
def test_on_a_gpu_validation_between_steps_that_are_not_listened_to_disturbs_no_count():
    callback, module = MFUCallback(**PEAKS), Evaluated()
    options = {"validation": [ids(2)] * 30, "val_check_interval": 30, "accelerator": "cuda"}
    rows = fit(callback, module, [ids()] * 90, **options)
    trainer(callback, accelerator="cuda").predict(module, loader([ids(3)] * 30))
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN] * 90
    for stage, steps in (("training", 90), ("validation", 90), ("prediction", 30)):
        summary = callback.summary(stage)
        assert (summary.steps, summary.estimated_fraction, summary.warnings) == (steps, 0, ())
        assert flops_per_token(summary) == pytest.approx(FORWARD_FLOPS * (3 if stage == "training" else 1))


@pytest.mark.gpu
def test_on_a_gpu_the_hugging_face_trainer_evaluates_and_predicts():
    callback = MFUTrainerCallback(**PEAKS)
    evaluator = hf.make(callback, use_cpu=False, per_device_eval_batch_size=2)
    evaluator.evaluate(hf.texts(60))
    evaluator.predict(hf.texts(60))
    for summary in map(callback.summary, ("validation", "prediction")):
        assert (summary.steps, summary.warnings) == (30, ()) and summary.steady_steps > 20
        assert flops_per_token(summary) == LLAMA_FORWARD_FLOPS


@pytest.mark.parametrize("inside_a_step", [False, True])
def test_steps_in_a_pause_for_validation_are_summarised_beside_the_training(clock, inside_a_step):
    model, rows = tiny_net(), Rows()

    def validate():
        slow = torch.utils.data.DataLoader([ids(2)] * 3, None, collate_fn=lambda x: clock.advance(1) or x)
        with monitor.paused("validation"), torch.no_grad():
            for batch in slow:
                with monitor.step(batch):
                    model(batch)
                    clock.advance(3)
                with monitor.paused("checkpoint"):
                    clock.advance(1000)

    with Monitor(model, log=rows.log_metrics, **PEAKS) as monitor:
        for batch in [ids()] * 4:
            with monitor.step(batch, accumulating=False):
                model(batch).sum().backward()
                clock.advance(100)
                if inside_a_step:
                    validate()
            if not inside_a_step:
                validate()
    summary, validation = monitor.summary(), monitor.summary().validation
    assert rows.values("perf/step_time_s") == [100] * 4 and not summary.warnings and not is_watched()
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN] * 4
    assert (validation.steps, validation.tokens_per_s, validation.data_wait_fraction) == (12, 16 / 4, 1 / 4)
    assert flops_per_token(validation) == pytest.approx(FORWARD_FLOPS)
