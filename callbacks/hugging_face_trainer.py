"""The Hugging Face Trainer, or TRL's: add `MFUTrainerCallback()`. It also runs under `torchrun`."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from mfu_monitor.integrations.transformers import MFUTrainerCallback

config = LlamaConfig(
    vocab_size=1000, hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=4
)
texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (160, 32))]
arguments = TrainingArguments(
    output_dir="trainer_output",
    num_train_epochs=1,
    logging_steps=5,
    report_to="none",  # or "wandb", "tensorboard" and so on: each gets every step's metrics
    use_cpu=not torch.cuda.is_available(),
)

trainer = Trainer(LlamaForCausalLM(config), arguments, train_dataset=texts, callbacks=[MFUTrainerCallback()])
trainer.train()
