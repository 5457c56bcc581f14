"""A Llama of 1B parameters with random weights, tiny on a CPU, and its FLOPs worked out by hand."""

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCAB, WIDTH, HIDDEN, LAYERS, HEADS, KEY_HEADS = (
    (128256, 2048, 8192, 16, 32, 8) if DEVICE == "cuda" else (300, 32, 64, 1, 2, 1)
)
IN_LAYERS = LAYERS * (2 * WIDTH * WIDTH + 2 * WIDTH * WIDTH * KEY_HEADS // HEADS + 3 * WIDTH * HIDDEN)


def llama(**options):
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KEY_HEADS,
        tie_word_embeddings=True,
    )
    dtype = torch.bfloat16 if DEVICE == "cuda" else torch.float32
    with torch.device(DEVICE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)


def forward_flops(tokens, pairs, logits):
    """Of so many tokens, query-key pairs and positions that reach the head."""
    return 2 * IN_LAYERS * tokens + 4 * LAYERS * WIDTH * pairs + 2 * VOCAB * WIDTH * logits


def generation_flops(rows, prompt, new):
    decoded = sum(forward_flops(1, prompt + done, 1) for done in range(1, new))
    return rows * (forward_flops(prompt, prompt**2, 1) + decoded)
