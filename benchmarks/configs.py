"""How `mfu-monitor flops` does on a folder of configs: its way, parameters, time and memory, and its error.

python benchmarks/configs.py FOLDER --parameters parameters.csv

The CSV has the columns `file` and `parameters`. Each config is counted by the command, in a process of its own. The
error is that of a shrunk copy's count, against `count_flops` of a real step of that copy on the CPU.
"""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mfu_monitor import config_flops
from mfu_monitor.text import table

LAYERS, HEADS, LENGTH = 6, 4, 421
# The most that each size may be in a shrunk copy. Heads keep their size.
MOST = {
    r"(num_hidden|num|num_decoder|encoder|decoder)_layers|n_layer|depths?": LAYERS,
    r".*intermediate_size.*|.*ffn_dim|d_ff|.*_lora_rank": 64,
    r"(num|n)_(local_|routed_)?experts": 8,
    r"num_experts_per_tok|top_k_experts|n_groups?|o_groups|first_k_dense_replace": 2,
    r"topk_group|num_hash_layers": 1,
    r"mamba_num_heads|linear_num_(key|value)_heads|index_n_heads": HEADS,
    r"sliding_window|attention_chunk_size|index_topk|chunk_size": 48,
    r"vocab_size.*": 512,
    r".*token_(id|index)": 511,
}


def shrunk(values):
    small = {key: shrunk(value) if isinstance(value, dict) else value for key, value in values.items()}
    layers = values.get("num_hidden_layers", 0)
    for key, value in values.items():
        most = next((most for pattern, most in MOST.items() if re.fullmatch(pattern, str(key))), None)
        if most and type(value) is int:
            small[key] = min(value, most)
        elif most and key.endswith("token_id") and value:
            small[key] = most
        elif isinstance(value, list) and layers > LAYERS and len(value) in (layers, layers + 1):
            small[key] = value[:LAYERS]
    if pattern := values.get("hybrid_override_pattern"):
        small["hybrid_override_pattern"] = pattern[max(0, pattern.find("*") + 1 - LAYERS) :][:LAYERS]
    heads = values.get("num_attention_heads", 0)
    if heads > HEADS and "hidden_size" in values:
        has_head_size = values.get("head_dim") or "kv_lora_rank" in values
        small["hidden_size"] = 128 if has_head_size else values["hidden_size"] // heads * HEADS
        small["num_attention_heads"] = HEADS
        for key in {"num_key_value_heads", "num_global_key_value_heads"} & set(values):
            small[key] = HEADS if values[key] == heads else min(values[key], 2)
    return small


def real_step(values, count):
    """The FLOPs of one sample under each attention convention."""
    import torch

    from mfu_monitor import count_flops
    from mfu_monitor.flops.config.meta.building import class_and_config

    torch.manual_seed(0)
    kind, config = class_and_config(values, None)
    model = kind(config).train()
    batch = {}
    if count.image_size:
        batch["pixel_values"] = torch.randn(1, 3, count.image_size, count.image_size)
    if count.decoder_seq_len:
        batch["decoder_input_ids"] = torch.randint(3, 99, (1, count.decoder_seq_len))
    if model.main_input_name == "input_features":
        batch["input_features"] = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    elif count.seq_len:
        batch["input_ids"] = torch.randint(3, 99, (1, count.seq_len))
    # A cache is no part of the loss, and must get no gradient.
    return count_flops(
        model,
        batch,
        step=lambda batch: [value for value in model(**batch).values() if torch.is_tensor(value)],
    ).by_attention


def shrunk_errors(path):
    values = shrunk(json.loads(path.read_bytes()))
    counts = {name: config_flops(values, LENGTH, attention=name) for name in ("full", "masked")}
    real = real_step(values, counts["full"])
    return [f"{count.flops_per_sample / real[name] - 1:+.3%}" for name, count in counts.items()]


def run_command(path, flags):
    """Returns the command's result or its refusal, its seconds, and its peak memory in GB."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as out:
        command = [sys.executable, "-m", "mfu_monitor", "flops", str(path), "--json", *flags]
        child = subprocess.Popen(command, stdout=out, stderr=out)
        _, status, usage = os.wait4(child.pid, 0)
        out.seek(0)
        result = out.read().strip() if status else json.load(out)
    return (
        result,
        time.perf_counter() - started,
        usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parameters", type=Path, help="a CSV of the right parameter counts")
    parser.add_argument("--seq-len", default="4096")
    parser.add_argument("--attention", default="full")
    args = parser.parse_args()
    lines = args.parameters.read_text(encoding="utf-8-sig").splitlines() if args.parameters else []
    known = {row["file"]: int(row["parameters"]) for row in csv.DictReader(lines)}
    flags = ["--seq-len", args.seq_len, "--attention", args.attention]
    # All commands run first: a child's peak memory starts from its parent's.
    runs = {path: run_command(path, flags) for path in sorted(args.folder.glob("*.json"))}

    rows = [["config", "way", "parameters", "right", "s", "GB", "error, full", "error, masked"]]
    remarks = []
    for path, (result, seconds, memory) in runs.items():
        cost = [f"{seconds:.1f}", f"{memory:.2f}"]
        if isinstance(result, str):
            rows.append([path.stem, "refused", "", "", *cost, "", ""])
            remarks.append(f"{path.stem}: {result}")
            continue
        right = {None: "", result["parameters"]: "yes"}.get(known.get(path.name), "NO")
        try:
            errors = shrunk_errors(path)
        except Exception as error:
            errors = ["", ""]
            remarks.append(f"{path.stem}: its shrunk copy does not run ({error})")
        rows.append([path.stem, result["method"], f"{result['parameters']:,}", right, *cost, *errors])
    print(*table(rows, left=2), *remarks, sep="\n")


if __name__ == "__main__":
    main()
