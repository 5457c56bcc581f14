"""Why a run got slower: from logs whose truth is known, and from real runs."""

import dataclasses
import time

import pytest
import torch

from mfu_monitor import Monitor, compare
from mfu_monitor.schema.explanation import Explanation, Kernel, ModuleTime, Part
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from tests.report.compare.logs import WORKLOAD, log
from tests.support.helpers import PEAKS
from tests.support.run_logs import PEAK


def times(parts):
    return {part.name: pytest.approx((part.base_s, part.new_s)) for part in parts}


def explained(modules=None, kernels=None, odd=None):
    explanation = Explanation(
        steps=3,
        step_time_s=1.0,
        mfu=0.2,
        padding_fraction=None,
        waterfall=(Part(name="ideal", label="Model FLOPs", seconds=0.2),),
        matmuls=(),
        kernels=tuple(
            Kernel(name=name, calls=1, seconds=seconds, time_share=0, flops_share=0)
            for name, seconds in (kernels or {}).items()
        ),
        advice=(),
        notes=(),
        modules=tuple(
            ModuleTime(name=name, forward_s=seconds, times_usual=4.0 if name == odd else None)
            for name, seconds in (modules or {}).items()
        ),
    )
    return [{"type": "explain", **dataclasses.asdict(explanation)}]


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (
            {"flops": 2.5e13},
            "More work: each token takes 25.0% more FLOPs. NEW does about as many FLOPs a second",
        ),
        (
            {},
            "The same work, done more slowly: as many FLOPs a token as before, and 20.0% fewer FLOPs a second.",
        ),
        (
            {"flops": 2.2e13},
            "More work: each token takes 10.0% more FLOPs. NEW does 12.0% fewer FLOPs a second.",
        ),
        ({"hfu": 0.2}, "recomputes 25% on top of those FLOPs in NEW, and 0% in BASE"),
        ({"flops": 1e13, "head": {"attention": "masked"}}, "cannot be told"),
        ({"flops": 1e13, "flops_incomplete": 1.0}, "cannot be told"),
    ],
)
def test_more_work_is_told_from_slower_work(new, cause):
    assert cause in " ".join(compare(log("a.jsonl", hfu=0.2), log("b.jsonl", 1.25, **new)).causes)


def test_the_parts_of_a_step_are_compared_for_equal_work():
    base = log("a.jsonl", data_wait_fraction=0.1)
    # Twice the tokens in 4 s, of which 2 s are a wait and 0.2 s other work.
    new = log(
        "b.jsonl", 4.0, tokens_per_s=500.0, flops=4e13, data_wait_fraction=0.5, between_batches_fraction=0.05
    )
    assert times(compare(base, new).parts) == {
        "the model and the optimizer": (0.9, 0.9),
        "data wait": (0.1, 1.0),
        "other work between batches": (0, 0.1),
    }


def test_modules_are_joined_to_rows_that_both_sides_have():
    base = {"layers.*.mlp": 0.4, "layers.*.attn": 0.3, "head": 0.2, "GPT itself": 0.1}
    new = {"layers.*.mlp": 0.3, "layers.2.mlp": 0.4, "layers.*.attn": 0.3, "GPT itself": 0.1}
    new |= {"head.dense": 0.1, "head itself": 0.05}
    found = compare(
        log("a.jsonl", after=explained(base)), log("b.jsonl", 1.25, after=explained(new, odd="layers.2.mlp"))
    )
    assert times(found.modules) == {"layers.*.mlp": (0.4, 0.7), "head": (0.2, 0.15)}
    assert "layers.2.mlp takes 4.0 times as long" in found.causes[-1]


def test_a_kernel_that_one_list_of_the_heaviest_lacks_has_a_bound():
    usual = {f"kernel {n}": 0.05 for n in range(9)}
    base, new = explained(kernels=usual | {"light": 0.04}), explained(kernels=usual | {"sort": 0.3})
    found = compare(log("a.jsonl", after=base), log("b.jsonl", 1.3, after=new))
    assert times(found.kernels) == {"sort": (0.04, 0.3)}  # "light" may be just as it was
    assert "sort at most 40 ms 300 ms +260 ms or more" in " ".join(str(found).split())


def test_what_differs_is_listed_and_what_is_equal_is_not():
    def head(torch, dtype, batch, commit, command):
        return {
            "environment": {"torch": torch, "python": "3.12"},
            "peaks": [PEAK | {"dtype": dtype}],
            "workload": WORKLOAD | {"batch": batch},
            "origin": {"git_commit": commit, "command": command},
        }

    base = log(
        "a.jsonl", sm_clock_mhz=1980.0, head=head("2.11", "bf16", "8x128", "1" * 40, "t.py --lr 1 --amp")
    )
    new = log(
        "b.jsonl", sm_clock_mhz=1410.0, head=head("2.12", "fp32", "4x256", "2" * 40, "t.py --lr 1 --n 2")
    )
    assert {own.name: (own.base, own.new) for own in compare(base, new).differences} == {
        "SM clock": ("1,980 MHz", "1,410 MHz"),
        "first batch": ("8x128", "4x256"),
        "matmul precision": ("bf16", "fp32"),
        "commit": ("1" * 10, "2" * 10),
        "torch": ("2.11", "2.12"),
        "in the command": ("--amp", "--n 2"),
    }


def train(run_log, *, pause_s=0.0, length=16):
    model, ids = GPT(GPTConfig(layers=3, width=16, heads=2, vocab=32)), torch.randint(32, (2, length))
    model.blocks[1].mlp[1].register_forward_hook(lambda *_: time.sleep(pause_s))
    optimizer = torch.optim.SGD(model.parameters())
    with Monitor(model, run_log=run_log, explain=True, **PEAKS) as monitor:
        for _ in range(20):
            with monitor.step({"input_ids": ids}):
                model(ids, ids).backward()
                optimizer.step()
    return run_log


def test_a_real_run_names_the_layer_and_the_shapes():
    base = train("base.jsonl")
    slow = compare(base, train("slow.jsonl", pause_s=0.06), fail_slower=10)
    assert slow.verdict != "passed" and not slow.obstacles
    assert slow.modules[0].name == "blocks.*.mlp" and "blocks.1.mlp takes" in " ".join(slow.causes)
    longer = compare(base, train("longer.jsonl", length=32))
    assert longer.obstacles == ("the runs have different workloads",)
    shapes = {own.name: (own.base, own.new) for own in longer.differences}
    assert shapes["first batch"] == ("input_ids 2x16", "input_ids 2x32")
    assert shapes["tokens a step"] == ("32", "64")
