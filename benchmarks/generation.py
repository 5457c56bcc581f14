"""Generation with a Llama of 1B, against figures worked out by hand and the GPU's own counter.

python benchmarks/generation.py grpo      # TRL's GRPOTrainer for 50 steps, with and without the callback
python benchmarks/generation.py decode    # generate(): MBU beside the DRAM counter, and what the monitor costs
"""

import argparse
import contextlib
import io
import json
import multiprocessing
import random
import statistics
import tempfile
import warnings
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
import transformers
from llama import DEVICE, HEADS, KEY_HEADS, LAYERS, VOCAB, WIDTH, forward_flops, generation_flops, llama

from mfu_monitor import Monitor
from mfu_monitor.integrations.transformers import MFUTrainerCallback

ROWS, PROMPT, NEW = 8, 512 if DEVICE == "cuda" else 16, 64


def quiet():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()


def timed(function):
    torch.get_device_module(DEVICE).synchronize()
    start = perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        function()
    torch.get_device_module(DEVICE).synchronize()
    return perf_counter() - start


def grpo_trainer(model, steps, folder, callbacks):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}w": i for i in range(VOCAB)}, "w0w"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    prompts = [" ".join(f"w{random.randrange(3, VOCAB)}w" for _ in range(PROMPT)) for _ in range(steps)]
    arguments = trl.GRPOConfig(
        folder,
        max_steps=steps,
        per_device_train_batch_size=ROWS,
        max_completion_length=NEW,
        generation_kwargs={"min_new_tokens": NEW},
        pad_to_multiple_of=None,
        bf16=DEVICE == "cuda",
        use_cpu=DEVICE == "cpu",
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    return trl.GRPOTrainer(
        model,
        lambda completions, **_: [random.random() for _ in completions],
        arguments,
        train_dataset=datasets.Dataset.from_dict({"prompt": prompts}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="w1w", eos_token="w2w"
        ),
        callbacks=callbacks,
    )


class Turns(transformers.TrainerCallback):
    """Two runs take their steps in turn, so that a host whose speed drifts meets both alike."""

    def __init__(self, own, other):
        self._own, self._other = own, other
        self.seconds = []

    def wait(self):
        self._own.acquire()
        self._began = perf_counter()

    def hand_over(self):
        torch.get_device_module(DEVICE).synchronize()
        self.seconds.append(perf_counter() - self._began)
        self._other.release()

    def on_step_end(self, *args, **kwargs):
        self.hand_over()
        self.wait()


def run_in_turns(monitored_run, steps, turns, ready, results):
    """Two runs, one of them monitored. The other process does the opposite, since no two are equally fast."""
    quiet()
    model = llama()
    with tempfile.TemporaryDirectory() as folder:
        timed(grpo_trainer(model, 2, folder, []).train)
        for run in range(2):
            callbacks = [turns, MFUTrainerCallback()] if run == monitored_run else [turns]
            trainer = grpo_trainer(model, steps, folder, callbacks)
            ready.wait()
            turns.wait()
            timed(trainer.train)
            turns.hand_over()
        seconds = np.reshape(turns.seconds, (2, -1))
        results.put(
            (seconds[monitored_run], seconds[1 - monitored_run], Path(folder, "mfu_run.jsonl").read_text())
        )


def grpo(steps):
    context = multiprocessing.get_context("spawn")
    first, second = context.Semaphore(1), context.Semaphore(0)
    ready, results = context.Barrier(2), context.Queue()
    for arguments in ((0, steps, Turns(first, second)), (1, steps, Turns(second, first))):
        context.Process(target=run_in_turns, args=(*arguments, ready, results)).start()
    ours, plain, logs = zip(results.get(), results.get(), strict=True)
    ours, plain = (
        np.array(ours),
        np.array(plain[::-1]),
    )  # so that each run is beside the one it took turns with
    rows = [line for line in map(json.loads, "".join(logs).splitlines()) if line["type"] == "step"]
    print(
        f"{steps} steps with the callback, in s: {ours.sum(1).round(2)}, and without: {plain.sum(1).round(2)}"
    )
    later = np.median(ours[:, 2:-1] / plain[:, 2:-1], axis=1).mean()
    print(
        f"  slower by {ours.sum() / plain.sum() - 1:+.1%} in all, and by {later - 1:+.1%} in a median later step"
    )
    print("  seconds added to the first steps:", (ours - plain).mean(0)[:4].round(2))
    length = PROMPT + NEW
    by_hand = {
        "perf/step_flops": generation_flops(ROWS, PROMPT, NEW)
        + 3 * ROWS * forward_flops(length, length**2, NEW),
        "perf/step_tokens": ROWS * length,
        "perf/step_generated_tokens": ROWS * NEW,
    }
    for key, value in by_hand.items():
        ratios = [row[key] / value for row in rows]
        print(f"  {key} over the figure by hand: {min(ratios):.4f} to {max(ratios):.4f}")


def decode(rounds):
    model, new = llama().eval(), 64
    prompt = torch.randint(3, VOCAB, (ROWS, PROMPT), device=DEVICE)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new, "min_new_tokens": new}

    def generate():
        model.generate(prompt, do_sample=False, **options)

    generate()
    ratios = []
    with Monitor(model) as monitor:
        for _ in range(rounds + 2):
            with monitor.paused():
                plain = timed(generate)
            ratios.append(timed(generate) / plain)
    with Monitor(model) as monitor:
        for _ in range(6):
            generate()
    summary = monitor.summary()
    print(summary)
    weights = sum(weight.nbytes for weight in model.parameters())
    keys = PROMPT + new / 2 + 1  # that a pass reads on average, and the one that it writes
    cache = 2 * LAYERS * ROWS * keys * WIDTH * KEY_HEADS / HEADS * model.dtype.itemsize
    moved = summary.decode_gb_per_s * 1e9 * summary.time_per_token_s
    print(f"bytes a pass over the figure by hand: {moved / (weights + cache):.4f}")
    print(f"MBU {summary.mbu}, DRAM counter {summary.dram_active}")
    low, median, high = (ratio - 1 for ratio in statistics.quantiles(ratios[2:]))  # after the watched ones
    print(f"slower than with the monitor paused by {median:+.1%} (quartiles {low:+.1%} and {high:+.1%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=("grpo", "decode"))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    quiet()
    grpo(args.steps) if args.case == "grpo" else decode(args.rounds)
