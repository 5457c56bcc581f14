"""`phase("generation")` reaches the meter that is at work."""

import inspect

import pytest

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.core.meter import Meter
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from tests.support import hugging_face as hf
from tests.support.helpers import PEAKS, Tiny, fit, ids, read_log, tiny_net


@pytest.fixture
def phases(monkeypatch, clock):
    """For each generation that a meter was told of: the meter, whether it was in a batch, and the seconds."""
    found, started = [], {}
    start, end = Meter.start_generation, Meter.end_generation

    def start_generation(meter):
        started[meter] = clock.now
        start(meter)

    def end_generation(meter):
        found.append((meter, meter.batch is not None, clock.now - started.pop(meter)))
        end(meter)

    monkeypatch.setattr(Meter, "start_generation", start_generation)
    monkeypatch.setattr(Meter, "end_generation", end_generation)
    return found


def generate(monitor, clock, seconds):
    with monitor.phase("generation"):
        with monitor.phase("generation"):
            clock.advance(seconds / 2)
        clock.advance(seconds / 2)


@pytest.mark.parametrize("make", [MFUCallback, MFUTrainerCallback, lambda: Monitor(tiny_net())])
def test_outside_a_run_only_its_name_is_checked(make, clock, phases):
    generate(make(), clock, 1)
    assert phases == []
    with pytest.raises(ValueError, match="phase must be one of 'generation', not 'rollout'"):
        make().phase("rollout")


def test_a_loop_generates_inside_a_step_between_two_and_in_validation(clock, phases):
    model, batch = tiny_net(), ids()
    with Monitor(model, **PEAKS) as monitor:
        with monitor.step(batch):
            generate(monitor, clock, 1)
            model(batch).sum().backward()
        with pytest.raises(KeyError), monitor.phase("generation"):
            clock.advance(2)
            raise KeyError
        with monitor.paused("validation"), monitor.step(batch):
            generate(monitor, clock, 3)
            model(batch)
    generate(monitor, clock, 4)
    meters, in_batch, seconds = zip(*phases, strict=True)
    assert (in_batch, seconds) == ((True, False, True), (1, 2, 3)) and meters[0] is meters[1] is not meters[2]


def test_lightning_generates_in_training_and_in_validation(clock, phases):
    callback = MFUCallback(**PEAKS)
    module = Tiny(lambda: generate(callback, clock, 1), lambda: generate(callback, clock, 2))
    fit(callback, module, [ids()] * 2, validation=[ids()])
    meters, _, seconds = zip(*phases, strict=True)
    assert seconds == (1, 1, 2) and meters[0] is meters[1] is not meters[2]


def test_trl_generates_in_its_engine(clock, phases):
    import datasets
    import tokenizers
    import transformers
    import trl

    class Engine:
        """It stands in for TRL's `VLLMGeneration`."""

        def sync_weights(self):
            clock.advance(100)

        def sleep(self):
            clock.advance(100)

        def generate(self, prompts, **_):
            clock.advance(7)
            count = len(prompts)
            # An older TRL takes no sampling mask.
            values = 5 if "sampling_mask" in inspect.getsource(trl.GRPOTrainer._generate_single_turn) else 4
            return (prompts, [[5, 6, 2]] * count, [[[-1.0]] * 3] * count, None, None)[:values]

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(hf.VOCAB)}, "0"))
    prompts, callback = datasets.Dataset.from_dict({"prompt": ["3"] * 2}), MFUTrainerCallback(**PEAKS)
    options = {
        "num_generations": 2,
        "per_device_eval_batch_size": 4,
        "vllm_importance_sampling_correction": False,
    }
    trainer = trl.GRPOTrainer(
        hf.llama(),
        lambda completions, **_: [1.0] * len(completions),
        hf.settings(trl.GRPOConfig, bf16=False, eval_strategy="epoch", **options),
        train_dataset=prompts,
        eval_dataset=prompts,
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="0", eos_token="2"
        ),
        callbacks=[callback],
    )
    vars(trainer).update(use_vllm=True, vllm_generation=Engine(), _last_loaded_step=-1)
    trainer.train()
    trainer.evaluate()
    meters, in_batch, seconds = zip(*phases, strict=True)
    assert seconds == (7,) * 4 and all(in_batch) and meters[0] is meters[1] and len(set(meters)) == 3
    assert callback.summary().validation.steps == 1 and vars(trainer.vllm_generation) == {}


def test_grpo_generates_in_every_second_step():
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(hf.VOCAB)}, "0"))
    options = {"max_completion_length": 6, "generation_kwargs": {"min_new_tokens": 6}, "num_generations": 2}
    settings = hf.settings(trl.GRPOConfig, bf16=False, max_steps=6, steps_per_generation=2, **options)
    callback = MFUTrainerCallback(run_log="log.jsonl", **PEAKS)
    trl.GRPOTrainer(
        hf.llama(),
        lambda completions, **_: list(map(float, range(len(completions)))),
        settings,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["3"] * 32}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="0", eos_token="2"
        ),
        callbacks=[callback],
    ).train()
    steps = [line for line in read_log("log.jsonl") if line["type"] == "step"]
    rows = settings.per_device_train_batch_size
    assert [step["perf/step_tokens"] for step in steps] == [rows * (1 + 6)] * 6
    assert [step.get("perf/step_generated_tokens") for step in steps] == [2 * rows * 6, None] * 3
    flops, summary = [step["perf/step_flops"] for step in steps], callback.summary()
    assert flops == flops[:2] * 3 and flops[0] > flops[1]
    assert summary.estimated_fraction == 0 and summary.training_mfu > 0 and summary.steady_steps >= 3
