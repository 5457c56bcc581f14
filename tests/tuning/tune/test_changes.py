"""The changes to a model, its optimizer and its precision."""

import copy
import queue
import re

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from mfu_monitor import tune
from tests.support import hugging_face
from tests.tuning.tune.steps import QUICK, Net, costing, only, statuses, stepper, unless_fused


@pytest.mark.parametrize("room", [0, 1, 5, 11])
def test_as_many_layers_keep_their_activations_as_fit(clock, room):
    kept = []

    def on_forward():
        clock.now += 0.1
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
            kept.append(None)
        if len(kept) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model = Net(on_forward, layers=12, reentrant=True)
    model.register_forward_pre_hook(lambda *_: kept.clear())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    result = tune(stepper(model, optimizer), model, optimizer, **only("checkpointing"))
    assert [trial.setting.amount for trial in result.kept] == ([room] if room else [])
    assert result.speedup == pytest.approx(24 / (24 - room))


def test_the_headroom_is_kept_without_running_out(clock, monkeypatch):
    kept, seen = [], queue.SimpleQueue()

    def on_forward():
        clock.now += 0.1
        if torch.is_grad_enabled() and torch._C._current_graph_task_id() == -1:
            kept.append(None)
            seen.put(len(kept))

    # Of 100, the weights take 40 and each layer 9: five leave a tenth free.
    monkeypatch.setattr("mfu_monitor.hardware.memory.PeakMemory.read", lambda _: (40 + 9 * len(kept), 100))
    model = Net(on_forward, layers=12, reentrant=True)
    model.register_forward_pre_hook(lambda *_: kept.clear())
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    result = tune(stepper(model, optimizer), model, optimizer, **only("checkpointing"))
    most = max(seen.get() for _ in range(seen.qsize()))
    assert result.kept[0].setting.amount == most == 5 and "in 5 of 12 calls" in str(result)


class Convolutions(nn.Sequential):
    def __init__(self, clock, then=lambda x: x.flatten(1)):
        super().__init__(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))
        self.then = then
        self.advance = costing(clock, lambda: 0.2 if self[0].weight.is_contiguous() else 0.1)

    def forward(self, x):
        self.advance()
        return self.then(super().forward(x))


def images():
    return torch.randn(2, 3, 8, 8)


@pytest.mark.parametrize(
    ("then", "status"),
    [
        (lambda x: x.flatten(1), "kept"),
        (lambda x: x.view(2, -1), "failed"),
        (lambda x: x.as_strided((2, 16), (64, 1)), "results differ"),  # it reads memory in its order
    ],
)
def test_a_faster_change_stays_only_if_it_computes_the_same(clock, then, status):
    model = Convolutions(clock, then)
    optimizer = torch.optim.AdamW(model.parameters())
    result = tune(stepper(model, optimizer, batch=images), model, optimizer, **only("channels_last"))
    assert statuses(result) == {"channels_last": status} and model[0].weight.is_contiguous()


def trial_behind(clock, drop, factor):
    """Of a change that multiplies the output by `factor`."""

    def then(x):
        if x.is_contiguous():
            return drop(x.flatten(1))
        torch.rand(1)  # so that other values are dropped, as by a fused kernel
        return drop(x.flatten(1)) * factor

    torch.manual_seed(0)
    model = Convolutions(clock, then)
    optimizer = torch.optim.AdamW(model.parameters())
    (trial,) = tune(stepper(model, optimizer, batch=images), model, optimizer, **only("channels_last")).trials
    return trial


@pytest.mark.parametrize(("factor", "status"), [(1.0, "kept"), (1.01, "results differ")])
@pytest.mark.parametrize(
    "drop",
    [
        lambda x: nn.Dropout(0.5)(x.tanh()).mul_(2),
        lambda x: checkpoint(lambda x: functional.dropout(input=x).square(), x, use_reentrant=False),
        lambda x: functional.scaled_dot_product_attention(x, x, x, None, 0.5),
        lambda x: functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    ],
)
def test_a_slightly_wrong_change_does_not_hide_behind_dropout(clock, drop, factor, status):
    trial = trial_behind(clock, drop, factor)
    assert trial.status == status and "random draws" not in trial.detail
    assert not functional.dropout(torch.ones(100)).all()


@pytest.mark.parametrize(("factor", "status"), [(1.0, "kept"), (1.6, "results differ")])
def test_a_wrong_change_does_not_hide_behind_other_draws(clock, factor, status):
    # One draw is about 100% from another, and the mean of 8 from another such mean about 45%.
    trial = trial_behind(clock, lambda x: torch.dropout(x, 0.5, True), factor)
    assert trial.status == status and "over 8 random draws" in trial.detail


def test_checkpoints_go_both_ways_between_the_tuned_and_the_unchanged_run(clock, tmp_path):
    from safetensors.torch import load_file, save_file

    def fresh():
        torch.manual_seed(0)
        model = Convolutions(clock)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        batch = images()
        slow_update = costing(clock, unless_fused(optimizer, 0.1, 0.0))
        return model, optimizer, stepper(model, optimizer, slow_update, lambda: batch)

    def hand_over(source, destination):
        save_file(source[0].state_dict(), tmp_path / "weights")
        destination[0].load_state_dict(load_file(tmp_path / "weights"))
        destination[1].load_state_dict(copy.deepcopy(source[1].state_dict()))

    tuned, unchanged, reference = fresh(), fresh(), fresh()
    tuned[2]()
    result = tune(tuned[2], *tuned[:2], **QUICK)
    assert sorted(result.changes) == ["channels_last", "fused_optimizer"]
    result.apply()
    tuned[2]()
    hand_over(tuned, unchanged)
    assert not unchanged[1].param_groups[0]["fused"]
    unchanged[2]()
    hand_over(unchanged, tuned)
    assert tuned[1].param_groups[0]["fused"]
    tuned[2]()
    for _ in range(4):
        reference[2]()
    torch.testing.assert_close(tuned[0].state_dict(), reference[0].state_dict(), check_stride=False)


@pytest.mark.parametrize("allow", [(), ("bf16",)])
def test_bf16_is_measured_and_chosen_only_if_allowed(clock, allow):
    model = Net(costing(clock, lambda: 0.05 if torch.is_autocast_enabled("cpu") else 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    # With few rows, one ReLU that flips would move the gradients by a tenth.
    step = stepper(model, optimizer, batch=lambda: torch.randn(64, 8))
    result = tune(step, model, optimizer, allow=allow, **only("bf16"))
    (trial,) = result.trials
    assert trial.speedup == pytest.approx(2) and trial.status == ("kept" if allow else "not allowed")
    assert result.changes == list(allow) and result.speedup == pytest.approx(2 if allow else 1)
    above_table = str(result).partition("step time")[0]
    for words in ("no allowed change", "bf16 would be 2.00 times as fast", "--allow bf16", 'allow=["bf16"]'):
        assert (words in above_table) == (not allow)


def test_hugging_faces_switches_are_found_under_peft_and_put_back(clock):
    import peft

    sizes = {
        "hidden_size": 16,
        "moe_intermediate_size": 8,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    config = transformers.Qwen3MoeConfig(
        vocab_size=50, num_hidden_layers=2, num_experts=4, num_experts_per_tok=2, **sizes
    )
    inner = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    inner.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(inner, peft.LoraConfig(target_modules=["q_proj"])).train()
    optimizer = torch.optim.AdamW(model.parameters())

    def slow_parts():
        eager = [config._attn_implementation, config._experts_implementation].count("eager")
        return eager + sum(layer.gradient_checkpointing for layer in inner.model.layers)

    ids = torch.randint(50, (2, 8))
    cost = costing(clock, lambda: 0.1 + 0.1 * slow_parts())
    step = stepper(model, optimizer, cost, lambda: ids, lambda ids: model(input_ids=ids, labels=ids).loss)
    result = tune(step, model, optimizer, **QUICK)
    assert sorted(result.changes) == ["attention", "checkpointing", "experts"] and slow_parts() == 4
    assert result.speedup == pytest.approx(5)
    for trial in result.kept:
        exec(trial.line, {"model": model})
    assert slow_parts() == 0
    assert tune(step, model, optimizer, **QUICK).changes == []


def test_the_lines_for_several_models_say_which_is_which(clock):
    convolutions, head = Convolutions(clock), nn.Linear(64, 2)
    models = nn.ModuleList([head, convolutions])
    optimizer = torch.optim.AdamW(models.parameters())
    step = stepper(models, optimizer, batch=images, loss_of=lambda x: head(convolutions(x)).square().mean())
    result = tune(step, models, optimizer, **only("channels_last"))
    (name,) = re.findall(r"(\w+) is your Convolutions with 260 parameters", " ".join(result.notes))
    exec(result.kept[0].line, {name: convolutions, "torch": torch})
    assert convolutions[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_the_line_for_less_checkpointing_outlasts_the_trainer_turning_it_on(clock):
    config = transformers.LlamaConfig(
        vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(50, (2, 8))
    rows = [{"input_ids": row, "labels": row} for row in ids]
    trainer = hugging_face.make(model=model, data=rows, gradient_checkpointing=True, max_steps=1)
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters())

    def checkpointed():
        return sum(layer.gradient_checkpointing for layer in model.model.layers)

    cost = costing(clock, lambda: 0.1 + 0.1 * checkpointed())
    step = stepper(model, optimizer, cost, lambda: ids, lambda ids: model(input_ids=ids, labels=ids).loss)
    (trial,) = tune(step, model, optimizer, **only("checkpointing")).kept
    exec(trial.line, {"trainer": trainer, "transformers": transformers})
    trainer.train()
    assert checkpointed() == 0


@pytest.mark.gpu
def test_on_a_gpu_tf32_and_bf16_are_measured_and_left_off():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)
    batch = torch.randn(8192, 4096, device="cuda")
    result = tune(stepper(model, optimizer, batch=lambda: batch), model, optimizer, skip=["compile"])
    assert set(statuses(result)) == {"tf32", "bf16"} and result.changes == []
    assert all(trial.step_time_s for trial in result.trials), str(result)
    assert torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32
