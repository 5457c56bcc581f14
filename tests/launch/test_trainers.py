"""Under a trainer, the launcher and `attach` add our callback, unless it is there already."""

import lightning
import pytest
import pytorch_lightning
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

from mfu_monitor import MFUCallback
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from mfu_monitor.launch.plan import Plan
from mfu_monitor.launch.startup import Sentry
from tests.support import hugging_face
from tests.support.following import BATCH, TOKENS, followed, logged, sgd, update
from tests.support.helpers import PEAKS, Rows, Tiny, TinySteps, ids, loader, tiny_net, trainer

pytestmark = pytest.mark.usefixtures("no_page")


@pytest.mark.parametrize("package", [lightning, pytorch_lightning])
def test_lightning_gets_the_callback_for_the_length_of_a_fit(package, capsys):
    class Module(TinySteps, package.LightningModule):
        pass

    with followed() as run:
        fitter = trainer(package=package, accumulate_grad_batches=2)
        fitter.fit(Module(), loader([ids()] * 8), loader([ids()] * 3))
        fitter.validate(Module(), loader([ids()]), verbose=False)
    assert run.flops == [2 * BATCH] * 4 and run.summary.validation.steps == 3
    assert fitter.callbacks == [] and capsys.readouterr().out.count("mfu-monitor: ") == 1


def test_it_comes_before_the_checkpoints_and_reaches_the_loggers():
    rows, order = Rows(), []
    look = LambdaCallback(on_train_start=lambda trainer, _: order.extend(map(type, trainer.callbacks)))
    with followed():
        trainer(look, ModelCheckpoint(), logger=rows, enable_checkpointing=True).fit(
            Tiny(), loader([ids()] * 3)
        )
    assert order == [LambdaCallback, MFUCallback, ModelCheckpoint]
    assert rows.values("perf/step_tokens") == [TOKENS] * 3


def test_a_module_s_own_callback_is_the_only_one(capsys):
    class Monitored(Tiny):
        def configure_callbacks(self):
            return MFUCallback(tokens_per_batch=5, run_log="run.jsonl", **PEAKS)

    with followed() as run:
        trainer().fit(Monitored(), loader([ids()] * 3))
    assert run.tokens == [5] * 3 and "has a monitor of its own" in capsys.readouterr().out


def test_an_error_in_a_fit_keeps_its_steps_and_a_plain_loop_may_follow():
    steps = iter([None] * 3)
    with followed() as run:
        with pytest.raises(ZeroDivisionError):
            trainer().fit(Tiny(lambda: 1 / len([*zip([0], steps, strict=False)])), loader([ids()] * 9))
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(2):
            model(ids()).mean().backward()
            update(optimizer)
    assert [row["step"] for row in run.rows] == [0, 1, 2, 0, 1]
    assert sum(record["type"] == "summary" for record in run.records) == 2


@pytest.mark.parametrize("has_own", [False, True])
def test_the_hugging_face_trainer_is_measured_once(has_own):
    with followed() as run:
        own = [MFUTrainerCallback(**PEAKS)] * has_own
        fitter = hugging_face.make(
            *own, gradient_accumulation_steps=2, eval_on_start=True, eval_strategy="epoch"
        )
        before = list(fitter.callback_handler.callbacks)
        fitter.train()
    assert run.tokens == [2 * hugging_face.ROWS * hugging_face.LENGTH] * 3
    assert fitter.callback_handler.callbacks == before and run.summary.validation.steps == 2


def under_lightning():
    trainer(max_epochs=5).fit(Tiny(), loader([ids()] * 2))


def under_hugging_face():
    hugging_face.make().train()


def in_a_loop_with_an_idle_optimizer():
    model = tiny_net()
    optimizer, _idle = sgd(model), sgd(spare := tiny_net())
    while spare:
        model(ids()).mean().backward()
        update(optimizer)


@pytest.mark.parametrize("train", [under_lightning, under_hugging_face, in_a_loop_with_an_idle_optimizer])
def test_a_limit_of_steps_ends_the_script(train, tmp_path):
    sentry = Sentry(Plan(str(tmp_path), str(tmp_path / "run.jsonl"), PEAKS, steps=3))
    try:
        with pytest.raises(SystemExit) as end:
            train()
    finally:
        sentry.close()
    run = logged("run.jsonl")
    assert end.value.code == 0 and len(run.rows) == 3 and run.records[-1]["type"] == "summary"
