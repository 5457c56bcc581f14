"""Generation with a Llama of 1B, against figures worked out by hand and the GPU's own counter.

python benchmarks/generation.py grpo      # TRL's GRPOTrainer for 50 steps, with and without the callback
python benchmarks/generation.py decode    # generate(): MBU beside the DRAM counter, and what the monitor costs
"""

import argparse
import contextlib
import io
import json
import random
import statistics
import tempfile
import warnings
from pathlib import Path
from time import perf_counter

import torch
import transformers
from llama import DEVICE, HEADS, KEY_HEADS, LAYERS, VOCAB, WIDTH, forward_flops, generation_flops, llama

from mfu_monitor import Monitor
from mfu_monitor.integrations.transformers import MFUTrainerCallback

ROWS, PROMPT, NEW = 8, 512 if DEVICE == "cuda" else 16, 64  # TRL pads their sum to a multiple of 64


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


def grpo(steps):
    model, callback = llama(), MFUTrainerCallback()
    with tempfile.TemporaryDirectory() as folder:
        timed(grpo_trainer(model, 3, folder, []).train)
        before, ours, after = (
            timed(grpo_trainer(model, steps, folder, callbacks).train) for callbacks in ([], [callback], [])
        )
        lines = map(json.loads, Path(folder, "mfu_run.jsonl").read_text().splitlines())
        rows = [line for line in lines if line["type"] == "step"]
    print(callback.summary())
    print(f"{steps} steps: {ours:.2f} s with the callback, {before:.2f} s and {after:.2f} s without it")
    print(f"  slower by {2 * ours / (before + after) - 1:+.1%}")
    print("  first steps, in s:", *(f"{row['perf/step_time_s']:.2f}" for row in rows[:6]))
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
    model, new = llama().eval(), 128
    prompt = torch.randint(3, VOCAB, (ROWS, PROMPT), device=DEVICE)
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": new, "min_new_tokens": new}

    def generate():
        model.generate(prompt, do_sample=False, **options)

    generate()
    slowdowns = []
    for _ in range(rounds):
        plain = [timed(generate) for _ in range(2)]
        with Monitor(model) as monitor:
            ours = [timed(generate) for _ in range(5)][2:]  # after the two that are watched
        slowdowns.append(statistics.median(ours) / statistics.median(plain) - 1)
    summary = monitor.summary()
    print(summary)
    weights = sum(weight.nbytes for weight in model.parameters())
    keys = PROMPT + new / 2 + 1  # that a pass reads on average, and the one that it writes
    cache = 2 * LAYERS * ROWS * keys * WIDTH * KEY_HEADS / HEADS * model.dtype.itemsize
    moved = summary.decode_gb_per_s * 1e9 * summary.time_per_token_s
    print(f"bytes a pass over the figure by hand: {moved / (weights + cache):.4f}")
    print(f"MBU {summary.mbu}, DRAM counter {summary.dram_active}")
    print("slower than without a monitor by", *(f"{each:+.1%}" for each in sorted(slowdowns)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("case", choices=("grpo", "decode"))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    grpo(args.steps) if args.case == "grpo" else decode(args.rounds)
