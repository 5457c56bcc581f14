"""Real training under a bare MFUCallback, checked against 6N + 12LHQT over a synchronised wall clock.

python benchmarks/real_training.py distilgpt2   # fine-tunes the pretrained model on padded text, on the CPU
python benchmarks/real_training.py llama        # a Llama of 1.2B parameters in bf16, on the GPU
"""

import argparse
import pydoc_data.topics
import tempfile
import time

import lightning
import torch
import transformers
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader

from mfu_monitor import MFUCallback
from mfu_monitor.workloads.demo import LanguageModel
from mfu_monitor.workloads.text import ByteWindows, library_source

WARM_UP = 2


class Reference(lightning.Callback):
    """The PaLM paper's formula, and a wall clock. It shares no code with the monitor."""

    def __init__(self, model, steps):
        config, self.steps = model.config, steps
        self.weights = model.get_output_embeddings().weight.numel() + sum(
            p.numel()
            for name, p in model.base_model.named_parameters()
            if p.ndim == 2 and name.startswith(("h.", "layers."))
        )
        self.attention = 12 * config.num_hidden_layers * config.hidden_size  # heads x head size is the width
        self.flops, self.marks, self.losses = 0, [], []

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        rows, length = batch["input_ids"].shape
        self.losses.append(outputs["loss"])
        if batch_idx >= WARM_UP:
            self.flops += rows * length * (6 * self.weights + self.attention * length)
        if batch_idx + 1 in (WARM_UP, self.steps):
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.marks.append(time.perf_counter())


def distilgpt2(steps):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    manual = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = [" ".join(text.split()) for text in manual.split("\n\n") if len(text.split()) > 15]

    def collate(texts):
        batch = tokenizer(texts, padding="max_length", truncation=True, max_length=64, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    return model, DataLoader(paragraphs[: 4 * steps], 4, collate_fn=collate), {"accelerator": "cpu"}


def llama(steps):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(config)

    def collate(windows):
        ids = torch.stack([window["input_ids"] for window in windows])
        return {"input_ids": ids, "labels": ids}

    data = DataLoader(ByteWindows(library_source(), 2048, 4 * steps), 4, collate_fn=collate, pin_memory=True)
    return model, data, {"accelerator": "cuda", "precision": "bf16-mixed"}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", choices=["distilgpt2", "llama"])
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()
    torch.manual_seed(0)
    model, data, options = {"distilgpt2": distilgpt2, "llama": llama}[args.model](args.steps)
    callback, reference = MFUCallback(), Reference(model, args.steps)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            devices=1,
            max_epochs=1,
            callbacks=[reference, callback],
            logger=CSVLogger(folder),
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **options,
        )
        trainer.fit(LanguageModel(model, learning_rate=5e-5), data)

    summary = callback.summary()
    peak = summary.peaks[0].theoretical_tflops * 1e12
    expected = reference.flops / (reference.marks[1] - reference.marks[0]) / peak
    first, last = (torch.stack(part).mean() for part in (reference.losses[:5], reference.losses[-5:]))
    print(f"{model.num_parameters():,} parameters; loss {first:.2f} at first, {last:.2f} at the end")
    print(f"MFU logged {summary.mfu:.4%}, by the formula {expected:.4%}: {summary.mfu / expected - 1:+.3%}")


if __name__ == "__main__":
    main()
