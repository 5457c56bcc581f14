"""The command and the commit in a run log's header, and the secrets that stay out of it."""

import shlex
import string
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mfu_monitor.core.origin import find_origin, without_secrets
from tests.support.helpers import python, read_log

SCRIPT = """
import torch
from mfu_monitor import Monitor
model = torch.nn.Linear(2, 2)
with Monitor(model, run_log="run.jsonl", peak_tflops=1, mamf_tflops=1) as monitor, monitor.step():
    model(torch.ones(2)).sum().backward()
"""


def cleaned(command, **environment):
    return list(without_secrets(shlex.split(command), environment))


@pytest.mark.parametrize(
    "command",
    [
        "train.py --lr 3e-4 --tokenizer gpt2 --max-tokens 512 --tokens_per_step=1e6 --hf_dataset_name wikitext",
        "--model Qwen/Qwen3-Coder-480B-A35B-Instruct --data /data/fineweb-edu/sample-10BT --class LlamaForCausalLM",
        "--num_key_value_heads 8 --token_budget 5000 --average_tokens_across_devices true --use_auth_token -b 32",
        "--out /home/someone1/runs/llama3-8b --model nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "model.n_layer=12 +trainer.max_steps=10 --gradient_accumulation_steps 4 s3://bucket/data -n -1",
    ],
)
def test_ordinary_arguments_are_kept(command):
    assert cleaned(command, PWD="/data/fineweb-edu", USER="someone1") == shlex.split(command)


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("--hf-token abc --lr 1", "--hf-token *** --lr 1"),
        ("--api_key=abc wandb.apiKey=1 DB_PASSWORD=a=b", "--api_key=*** wandb.apiKey=*** DB_PASSWORD=***"),
        ("--password -x1 --pw 123456 --access-tokens a b", "--password *** --pw *** --access-tokens *** ***"),
        (
            "--opts WANDB.API_KEY a LR 0.1 --env HF_TOKEN b",
            "--opts WANDB.API_KEY *** LR 0.1 --env HF_TOKEN ***",
        ),
        ("--bot 70123:AAH-madeUp_xQ9zK3-vB7nM1_pL5 --user me:pw --jwt a.b", "--bot *** --user *** --jwt ***"),
        ("hf_abcdefGHIJK sk-proj-abc_def --x=ghp_abcdefgh", "*** *** --x=***"),
        ("--db postgres://me:pw@host/db --url https://host/x?s=1", "--db *** --url ***"),
        (
            """--cfg '{"token": "a"}' -H 'Authorization: Bearer a' --env=HF_TOKEN=a""",
            "--cfg *** -H *** --env=***",
        ),
        ("abcdEFGHijklM/N7OPQRS/tUvWxyZABCDEFGHIJK 123e4567-e89b-12d3-a456-426614174000", "*** ***"),
        ("c2VjcmV0c2VjcmV0c2VjcmV0cw== --hub plainword", "*** --hub ***"),
    ],
)
def test_what_may_be_a_secret_is_left_out(command, kept):
    assert cleaned(command, HF_TOKEN="plainword") == kept.split()


@given(
    st.text(string.ascii_letters + string.digits, min_size=20, max_size=64),
    st.sampled_from(["", "--x=", "-x", "a/"]),
)
def test_a_long_random_string_is_left_out_wherever_it_stands(secret, before):
    assert secret not in " ".join(without_secrets([before + secret, f"{secret}=1"], {}))


def test_a_script_in_a_repository_logs_its_commit_and_command_but_no_secret():
    def git(*arguments):
        command = ["git", "-C", "repo", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    Path("repo").mkdir()
    Path("repo/train.py").write_text("")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "first"]):
        git(*arguments)
    Path("repo/train.py").write_text(SCRIPT)
    result = python("repo/train.py", "--name", "a b\udcff", "--token", "hunter2", WANDB_API_KEY="swordfish")
    assert result.returncode == 0, result.stderr
    assert read_log("run.jsonl")[0]["origin"] == {
        "command": "repo/train.py --name 'a b?' --token ***",
        "git_commit": git("rev-parse", "HEAD"),
        "git_dirty": True,
    }
    assert "swordfish" not in Path("run.jsonl").read_text()


def test_without_git_there_is_no_commit(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert find_origin().git_commit == ""
