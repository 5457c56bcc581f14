import inspect
import json
import shutil
import threading
from pathlib import Path

import pytest
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import HPSearchBackend

from mfu_monitor import MonitorWarning
from mfu_monitor.integrations.transformers import MFUTrainerCallback
from tests.support import wandb_files
from tests.support.hugging_face import INNER, LENGTH, ROWS, VOCAB, WIDTH, llama, make, settings, texts

# Not from tests/support/helpers.py, which imports Lightning: this file is also the script of the two-rank test.
PEAKS = {"peak_tflops": 1000.0, "mamf_tflops": 800.0}
WEIGHTS = 4 * WIDTH**2 + 3 * WIDTH * INNER + WIDTH * VOCAB
TOKENS = ROWS * LENGTH
RECOMPUTE = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if name in inspect.signature(TrainingArguments).parameters
)
wandb = wandb_files.wandb


def flops(rows=ROWS, length=LENGTH):
    """PaLM's 6N + 12LHQT a token. The rotary angles are one more small matmul, which `close` allows for."""
    return rows * length * (6 * WEIGHTS + 12 * WIDTH * length)


def close(values):
    return pytest.approx(values, rel=0.002)


def logged(key, folder="out"):
    lines = map(json.loads, Path(folder, "mfu_run.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line and line["type"] == "step"]


def hook(event, action):
    return type("Hook", (TrainerCallback,), {event: lambda self, *args, **kwargs: action(*args, **kwargs)})()


def timed(clock, train_s=1, eval_s=30):
    model = llama()
    model.register_forward_pre_hook(lambda module, _: clock.advance(train_s if module.training else eval_s))
    return model


def test_it_takes_the_arguments_of_the_lightning_callback():
    from mfu_monitor import MFUCallback

    assert inspect.signature(MFUTrainerCallback) == inspect.signature(MFUCallback)
    with pytest.raises(ValueError, match="attention"):
        MFUTrainerCallback(attention="causal")


@pytest.mark.parametrize("place", [0, 99])
def test_every_step_reaches_wandb_and_tensorboard_and_the_console_has_the_headline(wandb, capsys, place):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    seen = []
    listener = hook("on_log", lambda *_, logs, **__: seen.append(dict(logs)))
    trainer = make(listener, report_to=["wandb", "tensorboard"], logging_steps=4, disable_tqdm=bool(place))
    trainer.callback_handler.callbacks.insert(place, MFUTrainerCallback(**PEAKS))
    trainer.train()
    wandb.finish()

    expected = [(step, step * TOKENS) for step in range(1, 7)]
    rows, axis = wandb_files.history(Path()), "train/global_step"
    assert wandb_files.column(rows, "train/perf/total_tokens", axis) == expected
    assert [step for step, _ in wandb_files.column(rows, "train/loss", axis)] == [4]
    final = wandb_files.summary(Path())
    assert final["perf/mfu"] == final["train/perf/mfu"] and final[axis] == 6
    (events,) = Path("out").rglob("events.*")
    board = EventAccumulator(str(events)).Reload()
    assert [(event.step, event.value) for event in board.Scalars("train/perf/total_tokens")] == expected
    assert [event.step for event in board.Scalars("train/loss")] == [4]
    assert [logs.get("perf/total_tokens") for logs in seen] == [4 * TOKENS, None]
    out = capsys.readouterr().out
    assert out.count("'perf/mamfu'") == 1 and "perf/total" not in out
    assert out.count("4 steady steps of 6") == 1 and out.index("train_runtime") < out.index("steady steps")


def test_the_console_says_when_mfu_is_a_lower_bound(capsys):
    class InNumPy(torch.autograd.Function):
        forward = staticmethod(lambda _, x: torch.from_numpy(x.numpy(force=True).copy()))
        backward = staticmethod(lambda _, gradient: gradient)

    model = llama()
    model.lm_head.register_forward_hook(lambda _, __, logits: InNumPy.apply(logits))
    with pytest.warns(MonitorWarning, match="lower bound.*InNumPy"):
        make(MFUTrainerCallback(**PEAKS), model=model, logging_steps=4).train()
    assert "'perf/mfu_note': 'a lower bound'" in capsys.readouterr().out


def test_our_interval_falls_on_the_trainers_steps(wandb):
    make(MFUTrainerCallback(log_every_n_steps=4, **PEAKS), report_to="wandb").train()
    wandb.finish()
    totals = wandb_files.column(wandb_files.history(Path()), "train/perf/total_tokens", "train/global_step")
    assert totals == [(4, 4 * TOKENS), (6, 6 * TOKENS)]


def test_weights_random_state_and_the_log_history_are_unchanged():
    def run(*callbacks):
        options = {"gradient_accumulation_steps": 2, "logging_steps": 2, "eval_strategy": "epoch"}
        trainer = make(*callbacks, num_train_epochs=2, **options)
        trainer.train()
        timings = ("_runtime", "_per_second")
        history = [
            {k: v for k, v in row.items() if not k.endswith(timings)} for row in trainer.state.log_history
        ]
        return trainer.model.state_dict(), torch.get_rng_state(), history

    torch.testing.assert_close(run(MFUTrainerCallback(**PEAKS)), run(), rtol=0, atol=0)


def test_accumulation_with_a_short_last_group_and_activation_checkpointing(clock):
    model, callback = timed(clock), MFUTrainerCallback(**PEAKS)
    make(callback, model=model, data=texts(21), gradient_accumulation_steps=3, **{RECOMPUTE: True}).train()
    assert logged("perf/step_time_s") == [3, 3, 3, 2]
    assert logged("perf/step_flops") == close([flops(6)] * 3 + [flops(3)])
    assert all(hfu > 1.1 * mfu for hfu, mfu in zip(logged("perf/hfu"), logged("perf/mfu"), strict=True))


def test_evaluation_and_saves_are_counted_apart_whatever_the_order(clock):
    callback = MFUTrainerCallback(**PEAKS)
    upload = hook("on_save", lambda *_, **__: clock.advance(100))

    def evaluate_early(args, state, control, **_):
        if state.global_step == 1:
            trainer.evaluate()

    early = hook("on_step_end", evaluate_early)
    options = {"eval_strategy": "steps", "eval_steps": 3, "save_strategy": "steps", "save_steps": 2}
    trainer = make(early, callback, upload, model=timed(clock), **options)
    trainer.train()
    assert logged("perf/step_time_s") == [1] * 6 and logged("perf/step_flops") == close([flops()] * 6)
    summary = callback.summary()
    assert summary.goodput == pytest.approx(6 / 396)
    assert summary.time_outside_steps == pytest.approx({"validation": 90 / 396, "checkpoint": 300 / 396})
    assert logged("perf/time_left_s")[-1] == 0


def test_lora_counts_only_the_gradients_that_it_needs():
    import peft

    rank = 2
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=rank, target_modules=["down_proj"]))
    make(MFUTrainerCallback(**PEAKS), model=model, remove_unused_columns=False).train()
    forward = 2 * WEIGHTS + 4 * WIDTH * LENGTH
    # Backward ends at the adapter: the head's input, B's input and weight, and A's weight.
    adapter = 4 * rank * INNER + 6 * rank * WIDTH
    assert logged("perf/step_flops") == close([TOKENS * (forward + adapter + 2 * WIDTH * VOCAB)] * 6)


def test_torch_compile_makes_the_same_graphs():
    from torch._dynamo.utils import counters

    def run(*callbacks):
        torch._dynamo.reset()
        counters.clear()
        model = Bigram()
        make(*callbacks, model=model, torch_compile=True, torch_compile_backend="aot_eager").train()
        return counters["stats"]["unique_graphs"], dict(counters["graph_break"]), model.head.weight.tolist()

    class Bigram(torch.nn.Module):  # a Llama takes seconds to trace
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.embed, self.head = torch.nn.Embedding(VOCAB, WIDTH), torch.nn.Linear(WIDTH, VOCAB)

        def forward(self, input_ids, labels):
            return {"loss": torch.nn.functional.cross_entropy(self.head(self.embed(input_ids)).mT, labels)}

    try:
        monitored, plain = run(MFUTrainerCallback(**PEAKS)), run()
    finally:
        torch._dynamo.reset()
    assert monitored == plain and plain[:2] == (1, {})
    assert logged("perf/step_flops") == [TOKENS * 6 * WIDTH * VOCAB] * 6


@pytest.fixture
def checkpoint():
    make(MFUTrainerCallback(**PEAKS), save_strategy="steps", save_steps=2, max_steps=2).train()
    return Path(shutil.move("out/checkpoint-2", "elsewhere"))


def test_a_resume_carries_the_totals_and_the_run_log_without_a_spike(checkpoint, clock):
    callback = MFUTrainerCallback(**PEAKS)
    skipping = hook("on_epoch_begin", lambda *_, **__: clock.advance(500))
    trainer = make(callback, skipping, model=timed(clock), restore_callback_states_from_checkpoint=True)
    trainer.train(str(checkpoint))
    assert logged("step") == list(range(6))
    assert logged("perf/total_tokens") == [step * TOKENS for step in range(1, 7)]
    assert logged("perf/tokens_per_s")[2:] == [TOKENS] * 4 and callback.summary().steps == 4
    assert "mfu" not in (checkpoint / "trainer_state.json").read_text().lower()
    assert make(restore_callback_states_from_checkpoint=True).train(str(checkpoint)).global_step == 6


def test_version_1_state_opens_and_a_damaged_one_costs_a_warning(checkpoint):
    shutil.copy(Path(__file__).parents[1] / "fixtures/trainer_state_v1.json", checkpoint / "mfu_monitor.json")
    make(MFUTrainerCallback(**PEAKS), max_steps=3).train(str(checkpoint))
    assert [logged(f"perf/total_{key}")[-1] for key in ("tokens", "samples", "flops")] == [1016, 12, 1e26]
    (checkpoint / "mfu_monitor.json").write_text('{"version": 1, "tok')
    with pytest.warns(MonitorWarning, match="totals cannot be used"):
        make(MFUTrainerCallback(**PEAKS), max_steps=3).train(str(checkpoint))
    assert logged("perf/total_tokens")[-1] == TOKENS


@pytest.mark.parametrize(
    ("event", "error"),
    [("on_pre_optimizer_step", KeyboardInterrupt), ("on_step_begin", KeyError), ("on_epoch_begin", KeyError)],
)
def test_an_exception_flushes_and_leaves_nothing_behind(event, error, capsys):
    def fail(args, state, control, **_):
        if state.global_step == 1:  # a step that is watched
            raise error

    callback, threads = MFUTrainerCallback(log_every_n_steps=50, **PEAKS), threading.active_count()
    trainer = make(callback, hook(event, fail), data=texts(2), num_train_epochs=3)
    with pytest.raises(error):
        trainer.train()
    assert logged("perf/total_tokens") == [TOKENS] and capsys.readouterr().out.count("mfu-monitor:") == 1
    assert torch._C._len_torch_dispatch_stack() == 0 and threading.active_count() <= threads
    for owner in (trainer, trainer.callback_handler, *trainer.callback_handler.callbacks):
        assert not [name for name in vars(owner) if inspect.isfunction(getattr(type(owner), name, None))]
    make(callback).train()
    assert callback.summary().steps == 6


def test_hooks_alone_do_where_the_trainer_is_not_found(monkeypatch, clock, capsys):
    monkeypatch.setattr(
        "mfu_monitor.integrations.transformers_internals.running_trainer", lambda _: (None, None)
    )
    options = {"gradient_accumulation_steps": 2, "eval_strategy": "steps", "logging_steps": 2}
    callback = MFUTrainerCallback(tokens_per_batch=TOKENS, **PEAKS)
    with pytest.warns(MonitorWarning, match="Trainer was not found"):
        make(callback, model=timed(clock), save_strategy="epoch", **options).train()
    assert logged("perf/tokens_per_s") == [TOKENS] * 3 and logged("perf/step_flops") == close([flops(4)] * 3)
    assert json.loads(Path("out/checkpoint-3/mfu_monitor.json").read_text())["tokens"] == 6 * TOKENS
    out = capsys.readouterr().out
    assert "'perf/mfu'" in out and "mfu-monitor:" in out


def saved_tokens(folder):
    return json.loads(Path(folder, "mfu_monitor.json").read_text())["tokens"]


@pytest.mark.parametrize("named", [False, True])
def test_each_trial_of_a_search_has_its_own_run_log_and_totals(named, wandb):
    """Set up as `hyperparameter_search` does for a wandb sweep, whose folders are named after the runs."""

    def search(*callbacks):
        names = []
        arguments = settings(save_strategy="steps", save_steps=2, max_steps=3)
        trainer = Trainer(
            None, arguments, train_dataset=texts(12), model_init=llama, callbacks=list(callbacks)
        )
        trainer.hp_search_backend = HPSearchBackend.WANDB

        def name_of(trial):
            names.append(f"rows-{trial['per_device_train_batch_size']}")
            return names[-1]

        if named:
            trainer.hp_name = name_of
        for rows, checkpoint in ((1, None), (4, None), (1, f"out/{prefix}-1/checkpoint-2")):
            with wandb.init(id=str(rows)):
                trainer.train(checkpoint, trial={"per_device_train_batch_size": rows})
        return len(names)

    prefix = "rows" if named else "run"
    assert search() == search(MFUTrainerCallback(**PEAKS))  # the calls of the user's function
    assert logged("perf/total_tokens", f"out/{prefix}-1") == [LENGTH * step for step in (1, 2, 3, 3)]
    assert logged("perf/total_tokens", f"out/{prefix}-4") == [4 * LENGTH * step for step in (1, 2, 3)]
    assert [saved_tokens(f"out/{prefix}-{rows}/checkpoint-2") for rows in (1, 4)] == [2 * LENGTH, 8 * LENGTH]
    assert not Path("out/mfu_run.jsonl").exists()


def test_the_checkpoint_that_the_trainer_makes_for_ray_has_the_totals():
    save = hook("on_step_end", lambda *_, **__: trainer._tune_save_checkpoint(checkpoint_dir="ray"))
    trainer = make(MFUTrainerCallback(**PEAKS), save, max_steps=2)
    trainer.train()
    assert [saved_tokens(f"ray/checkpoint-{step}") for step in (1, 2)] == [TOKENS, 2 * TOKENS]


def word_tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCAB)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")


def test_a_run_on_preference_pairs_says_that_a_pair_is_two_samples():
    import datasets
    import trl

    callback = MFUTrainerCallback(**PEAKS)
    trainer = trl.DPOTrainer(
        llama(),
        llama(),
        settings(trl.DPOConfig, bf16=False, **{RECOMPUTE: False}),
        train_dataset=datasets.Dataset.from_list(
            [{"prompt": "3 4 ", "chosen": "5 6 ", "rejected": "7 "}] * 4
        ),
        processing_class=word_tokenizer(),
        callbacks=[callback],
    )
    with pytest.warns(MonitorWarning, match="Trainer counts 2 of them as one example"):
        trainer.train()
    assert logged("perf/total_samples") == [2 * ROWS, 4 * ROWS]
    assert str(callback.summary()).count("preference pair") == 1


def test_sft_trainer_on_packed_data():
    import datasets
    import trl

    tokenizer = word_tokenizer()
    documents = [list(range(3, 3 + length)) for length in (10, 6, 9, 7, 12, 4, 8, 8)]  # pairs of 16 tokens

    def run(*callbacks):
        options = {"packing": True, "max_length": 16, "per_device_train_batch_size": 1, "logging_steps": 2}
        trainer = trl.SFTTrainer(
            llama(),
            settings(trl.SFTConfig, bf16=False, **options, **{RECOMPUTE: False}),
            train_dataset=datasets.Dataset.from_dict({"input_ids": documents}),
            processing_class=tokenizer,
            callbacks=list(callbacks),
        )
        trainer.train()
        fields.update(next(iter(trainer.get_train_dataloader())))
        return trainer.state.log_history[:2]

    fields = set()
    callback = MFUTrainerCallback(**PEAKS)
    assert run(callback) == run()  # with the means that TRL keeps between two rows
    assert logged("perf/step_tokens") == [16] * 4
    # Where TRL does not mark the documents in the batch, a packed row is one sample.
    assert logged("perf/total_samples") == ([2, 4, 6, 8] if "cu_seq_lens_q" in fields else [1, 2, 3, 4])
    # TRL's fused head skips the last position, and computes its logits again in backward.
    executed = flops(1, 16) + (15 * 8 - 16 * 6) * WIDTH * VOCAB
    hardware = zip(logged("perf/hfu"), logged("perf/step_time_s"), strict=True)
    assert [hfu * seconds * 1000e12 for hfu, seconds in hardware] == close([executed] * 4)
    assert logged("perf/step_flops") == close([executed - 15 * 2 * WIDTH * VOCAB] * 4)
    summary = callback.summary()
    assert summary.tflops_by_attention["masked"] < summary.tflops and "preference" not in str(summary)


def test_two_ranks_under_torchrun_without_lightning():
    from tests.support.helpers import python

    launch = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    result = python(*launch, __file__)
    assert result.returncode == 0, result.stderr
    assert logged("perf/step_tokens") == [ROWS * (8 + 5)] * 4
    assert logged("perf/step_flops") == close([flops(length=8) + flops(length=5)] * 4)
    assert json.loads(Path("out/checkpoint-4/mfu_monitor.json").read_text())["tokens"] == 4 * ROWS * 13
    assert result.stdout.count("steady steps of 4 on 2 x") == 1


if __name__ == "__main__":
    import os
    import sys

    data = texts(16, (8, 5)[int(os.environ["RANK"])])
    make(MFUTrainerCallback(**PEAKS), data=data, ddp_backend="gloo", save_strategy="epoch").train()
    assert "lightning" not in sys.modules
    torch.distributed.destroy_process_group()
