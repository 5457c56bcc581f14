"""`tune` as a function. Time is a fake clock's, which the models advance as they work."""

import copy
import itertools
import queue
import random
import re
from contextlib import ExitStack

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset, IterableDataset

from mfu_monitor import tune
from mfu_monitor.tuning.tune.changes.change import apply_all
from mfu_monitor.tuning.tune.gain import Rounds
from tests.support import hugging_face
from tests.support.tunable import Clock

QUICK = {"skip": ("compile", "bf16"), "quiet": True, "budget_s": 1e6}


@pytest.fixture
def clock(monkeypatch):
    return Clock().install(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def applied(monkeypatch):
    """Some changes are made to torch itself, and must not outlast a test."""
    with ExitStack() as stack:
        monkeypatch.setattr(
            "mfu_monitor.tuning.tune.function.apply_all", lambda *args: stack.push(apply_all(*args))
        )
        yield


@pytest.fixture
def eager_compiler(monkeypatch):
    """Dynamo traces and guards as usual, but no C++ is built."""
    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend="aot_eager"))
    yield
    torch.compiler.reset()


def only(*names):
    everything = (
        "attention",
        "experts",
        "checkpointing",
        "channels_last",
        "fused_optimizer",
        "compile",
        "loader",
        "bf16",
    )
    return QUICK | {"skip": [name for name in everything if name not in names]}


def statuses(result):
    return {trial.setting.change: trial.status for trial in result.trials}


class Block(nn.Module):
    def __init__(self, on_forward):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)
        self.on_forward = on_forward

    def forward(self, x):
        self.on_forward()
        return x + self.down(self.norm(self.up(x)).relu())


class Net(nn.Module):
    def __init__(self, on_forward=lambda: None, *, layers=4, reentrant=None):
        super().__init__()
        self.first, self.drop = nn.Linear(8, 8), nn.Dropout(0.1)
        self.blocks = nn.ModuleList(Block(on_forward) for _ in range(layers))
        self.reentrant = reentrant

    def forward(self, x):
        x = self.drop(self.first(x))
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return x


def costing(clock, seconds):
    def advance():
        clock.now += seconds() if callable(seconds) else seconds

    return advance


def stepper(model, optimizer, before=lambda: None, batch=lambda: torch.randn(6, 8), loss_of=None):
    def step():
        before()
        (loss_of or (lambda x: model(x).square().mean()))(batch()).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def unless_fused(optimizer, slow, fast):
    return lambda: fast if optimizer.defaults["fused"] else slow


@pytest.mark.parametrize("reentrant", [False, True])
def test_it_states_the_gain_of_each_change_and_apply_delivers_it(clock, reentrant, capsys):
    model = Net(costing(clock, 0.1), reentrant=reentrant)
    optimizer = torch.optim.AdamW(model.parameters())
    step = stepper(model, optimizer, costing(clock, unless_fused(optimizer, 0.2, 0.1)))
    result = tune(step, model, optimizer, **QUICK | {"quiet": False})

    # Four blocks run twice and the update takes 0.2 s, against once and 0.1 s.
    assert sorted(result.changes) == ["checkpointing", "fused_optimizer"]
    assert result.speedup == pytest.approx(1.0 / 0.5)
    assert result.trials[-1].step_time_s == pytest.approx(0.5)
    flops = 6 * (4 * 8 * 8 + 6 * 4 * 2 * 8 * 16)  # the first layer's input needs no gradient
    assert result.trials[-1].mfu == pytest.approx(flops / 0.5 / 1e6)
    out, err = capsys.readouterr()
    assert "2.00 times as fast" in out and "torch.optim.AdamW(..., fused=True)" in out and "Trying" in err

    for expected in (1.0, 0.5, 0.5):
        start = clock.now
        step()
        assert clock.now - start == pytest.approx(expected)
        result.apply()


def scheduled_run(clock, between):
    """The weights, an average of them and the draws after 2 + 3 steps on a shuffled loader."""
    torch.manual_seed(0)
    random.seed(0)
    model = Net(costing(clock, 0.1), reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=6)
    average = torch.optim.swa_utils.AveragedModel(model)
    loader = DataLoader(torch.randn(40, 8), 4, shuffle=True, generator=torch.Generator().manual_seed(1))
    batches = iter(loader)

    def step():
        (model(next(batches)).square().mean() * random.random()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        average.update_parameters(model)

    for index in range(5):
        if index == 2:
            between(step, model, optimizer)
        step()
    tensors = [
        *model.state_dict().values(),
        *average.state_dict().values(),
        torch.rand(1),
        next(iter(loader)),
    ]
    return [tensor.tolist() for tensor in tensors], optimizer.state_dict()["param_groups"]


@pytest.mark.parametrize("interrupted_at", [None, 1, 9, 17, 30])
def test_a_run_goes_on_as_if_it_had_not_been_tuned_also_after_ctrl_c(clock, interrupted_at):
    def tuning(step, model, optimizer):
        calls = itertools.count(1)

        def interrupt(*_):
            if next(calls) == interrupted_at:
                raise KeyboardInterrupt

        with optimizer.register_step_post_hook(interrupt):
            if interrupted_at:
                with pytest.raises(KeyboardInterrupt):
                    tune(step, model, optimizer, **QUICK)
            else:
                assert tune(step, model, optimizer, **QUICK).changes == ["checkpointing"]

    assert scheduled_run(clock, tuning) == scheduled_run(clock, lambda *_: None)


@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError("no kernel"), "failed"), (torch.OutOfMemoryError("CUDA out of memory"), "out of memory")],
)
def test_a_change_that_raises_is_undone_and_reported(clock, error, status):
    model = Net(costing(clock, 0.1), reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters())

    def before():
        if optimizer.defaults["fused"]:
            raise error

    result = tune(stepper(model, optimizer, before), model, optimizer, **QUICK)
    assert statuses(result) == {"fused_optimizer": status, "checkpointing": "kept"}
    assert str(error) in str(result) and not optimizer.defaults["fused"]


def test_an_error_of_the_unchanged_step_is_the_users_own(clock):
    model = Net(costing(clock, 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(torch.randn(3, 6, 8))
    with pytest.raises(StopIteration):
        tune(stepper(model, optimizer, batch=lambda: next(batches)), model, optimizer, **QUICK)
    assert not optimizer.state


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


@pytest.mark.parametrize(("factor", "status"), [(1.0, "kept"), (1.6, "results differ")])
def test_a_wrong_change_does_not_hide_behind_dropout(clock, factor, status):
    def then(x):
        if x.is_contiguous():
            return functional.dropout(x.flatten(1), 0.5)
        torch.rand(1)  # so that other values are dropped, as by a fused kernel
        return functional.dropout(x.flatten(1), 0.5) * factor

    torch.manual_seed(0)
    model = Convolutions(clock, then)
    optimizer = torch.optim.AdamW(model.parameters())
    # One draw is about 100% from another, and the mean of 8 from another such mean about 45%.
    result = tune(stepper(model, optimizer, batch=images), model, optimizer, **only("channels_last"))
    assert statuses(result) == {"channels_last": status} and "over 8 random draws" in result.trials[0].detail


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
    result = tune(stepper(model, optimizer), model, optimizer, allow=allow, **only("bf16"))
    (trial,) = result.trials
    assert trial.speedup == pytest.approx(2) and trial.status == ("kept" if allow else "not allowed")
    assert result.changes == list(allow) and result.speedup == pytest.approx(2 if allow else 1)


def test_the_budget_ends_it_and_names_what_was_not_tried(clock):
    model = Net(costing(clock, 0.5), reentrant=False)
    optimizer = torch.optim.AdamW(model.parameters())
    result = tune(stepper(model, optimizer), model, optimizer, budget_s=40, quiet=True)
    assert clock.now <= 40 and set(statuses(result).values()) == {"not tried"} and "budget" in str(result)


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


def test_compiled_blocks_leave_the_names_and_say_when_they_have_paid_off(clock, eager_compiler, monkeypatch):
    monkeypatch.setattr("mfu_monitor.tuning.tune.changes.compiling.CompileModel.least_reach", 2)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    graphs = torch._dynamo.utils.counters["stats"]
    seen = [graphs["unique_graphs"]]

    def work(*_):
        has_compiled, seen[0] = graphs["unique_graphs"] != seen[0], graphs["unique_graphs"]
        clock.now += 20 * has_compiled + (0.3 if model.blocks[0]._compiled_call_impl else 0.5)

    with model.register_forward_hook(work):
        result = tune(stepper(model, optimizer), model, optimizer, **only("compile"))
    assert result.changes == ["compile"] and model.blocks[0]._compiled_call_impl is None
    assert "paid off after 10" in str(result)  # about 20 s, at 0.2 s a step
    assert "for block in model.blocks: block.compile()" in str(result)
    names = list(model.state_dict())
    result.apply()
    assert list(model.state_dict()) == names and all(block._compiled_call_impl for block in model.blocks)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.mode = nn.Linear(8, 8), nn.Linear(8, 8), ""

    def forward(self, x):
        return self.down(self.up(x)) * bool(self.mode)


def test_a_change_that_keeps_recompiling_is_dropped(clock, eager_compiler):
    model = nn.Sequential(Counting(), Counting())
    optimizer = torch.optim.AdamW(model.parameters())

    def before():
        clock.now += 0.3
        for block in model:
            block.mode = str(clock.now)

    result = tune(stepper(model, optimizer, before), model, optimizer, **only("compile"))
    assert statuses(result) == {"compile_blocks": "keeps recompiling"}


def test_a_loss_outside_the_model_is_compiled_and_checked(clock, eager_compiler, monkeypatch):
    monkeypatch.setattr("mfu_monitor.tuning.tune.changes.compiling.CompileLoss.least_reach", 0)
    monkeypatch.setattr("mfu_monitor.tuning.tune.changes.compiling.CompileModel.least_reach", 2)
    model, original = nn.Linear(8, 5000), functional.cross_entropy
    optimizer = torch.optim.AdamW(model.parameters())
    cost = costing(clock, lambda: 0.4 if functional.cross_entropy is original else 0.3)
    loss_of = lambda x: nn.CrossEntropyLoss()(model(x), torch.arange(6))  # noqa: E731
    result = tune(stepper(model, optimizer, cost, loss_of=loss_of), model, optimizer, **only("compile"))
    assert statuses(result) == {"compile_loss": "kept"} and functional.cross_entropy is original


def test_a_step_that_is_compiled_whole_is_still_checked_and_not_compiled_again(clock, eager_compiler):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of = torch.compile(lambda x: model(x).square().mean())
    step = stepper(model, optimizer, costing(clock, 0.3), loss_of=loss_of)
    assert statuses(tune(step, model, optimizer, **only("compile", "fused_optimizer"))) == {
        "fused_optimizer": "no clear gain"
    }


class SlowRows(Dataset):
    """A worker's time is not on the training's clock."""

    def __init__(self, advance):
        self.advance = advance

    def __len__(self):
        return 400

    def __getitem__(self, index):
        self.advance()
        return torch.full((8,), float(index))


def test_workers_are_tried_and_then_take_over_an_epoch_in_its_order(clock):
    model = Net(costing(clock, 0.05))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    loader = DataLoader(SlowRows(costing(clock, 0.1)), 4)
    batches = iter(loader)
    first = next(batches)
    result = tune(stepper(model, optimizer, batch=lambda: next(batches)), model, optimizer, **only("loader"))
    assert (
        result.changes == ["loader"]
        and result.speedup == pytest.approx(0.6 / 0.2)
        and loader.num_workers == 0
    )

    result.apply()
    start = clock.now
    assert torch.cat([first, *batches])[:, 0].tolist() == list(range(400))
    assert len(list(loader)) == 100 and clock.now == pytest.approx(start)


class SlowStream(SlowRows, IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(400))


class CachingRows(SlowRows):
    def __init__(self, advance):
        self.advance, self.cache = advance, {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = super().__getitem__(index)
        return self.cache[index]


@pytest.mark.parametrize("kind", ["IterableDataset", "Random", "anew", "keeps what it has read"])
def test_workers_that_would_repeat_data_lose_a_cache_or_start_for_each_step_are_not_tried(clock, kind):
    model = Net(costing(clock, 0.05))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    datasets = {"IterableDataset": SlowStream, "keeps what it has read": CachingRows}
    rows = datasets.get(kind, SlowRows)(costing(clock, 0.1))
    rows.noise = random.Random(0) if kind == "Random" else None
    loader = DataLoader(rows, 4)
    batches = iter(loader)
    step = stepper(model, optimizer, batch=lambda: next(iter(loader) if kind == "anew" else batches))
    (trial,) = tune(step, model, optimizer, **only("loader")).trials
    assert trial.status == "not tried" and kind in trial.detail


def test_a_step_that_loops_over_a_whole_loader_still_ends(clock):
    model = Net(costing(clock, 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(torch.randn(12, 8), 4)

    def step():
        for batch in loader:
            model(batch).sum().backward()
        optimizer.step()

    assert tune(step, model, optimizer, **QUICK).before.step_time_s == pytest.approx(3 * 4 * 0.1)


@pytest.mark.parametrize("taken", [0, 2])
def test_a_cycle_over_a_loader_does_not_keep_the_trials_batches(clock, taken):
    model = Net(costing(clock, 0.1))
    optimizer = torch.optim.AdamW(model.parameters())
    batches = itertools.cycle(DataLoader(torch.arange(5.0).reshape(5, 1, 1).expand(5, 6, 8), None))
    seen = list(itertools.islice(batches, taken))
    tune(stepper(model, optimizer, batch=lambda: next(batches)), model, optimizer, **QUICK)
    seen += itertools.islice(batches, 15 - taken)
    assert [batch[0, 0] for batch in seen] == [0, 1, 2, 3, 4] * 3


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


def varied_batches(lengths):
    """Batches of so many rows, in an object that a step may take them out of."""
    loader = DataLoader(
        lengths, None, collate_fn=lambda n: transformers.BatchEncoding({"x": torch.ones(n, 8)})
    )
    batches = iter(loader)
    return lambda: next(batches).pop("x")


def test_batches_that_vary_are_timed_on_a_typical_one_without_a_shapes_first_cost(clock):
    model, seen = Net(), set()
    optimizer = torch.optim.AdamW(model.parameters())

    def loss_of(x):
        assert x.min() == 1
        clock.now += len(x) * (0.009 if optimizer.defaults["fused"] else 0.01) + 5 * (len(x) not in seen)
        seen.add(len(x))
        return model(x.sub_(1)).sum()

    batch = varied_batches([10, 90, 50, 30, 70] * 3 + [20, 80, 40, 60])
    result = tune(
        stepper(model, optimizer, batch=batch, loss_of=loss_of), model, optimizer, **only("fused_optimizer")
    )
    assert (result.before.step_time_s, result.speedup) == pytest.approx((50 * 0.01, 10 / 9))
    assert "largest among 200" in " ".join(result.notes)


def test_activations_are_kept_only_as_far_as_the_largest_batch_allows(clock):
    passes = [0]

    def on_forward():
        clock.now += 0.1
        passes[0] += 1

    model = Net(on_forward, layers=4, reentrant=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    batch = varied_batches([4, 5, 6] * 40 + [30])

    def step():
        passes[0], x = 0, batch()
        model(x).sum().backward()
        optimizer.zero_grad()
        kept = 8 - passes[0]  # the others ran twice
        if kept * len(x) > 2 * 30:
            raise torch.OutOfMemoryError("out of memory")

    (trial,) = tune(step, model, optimizer, **only("checkpointing")).kept
    assert trial.setting.amount == 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"skip": ["compiling"]}, ValueError, "skip takes .* not 'compiling'"),
        ({"allow": "fp8"}, ValueError, "allow takes tf32, bf16, and not 'fp8'"),
        ({"budget_s": 0}, ValueError, "budget_s must be a positive"),
        ({"optimizer": None}, TypeError, "optimizer must be"),
        ({"run_step": lambda: None}, ValueError, "no backward pass"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(error, match=message):
        tune(**{"run_step": stepper(model, optimizer), "model": model, "optimizer": optimizer} | arguments)


def kept_share(gain, noise, seed):
    """How often a change is kept, in 200 comparisons whose timings vary by `noise`."""
    draw, kept = random.Random(seed), 0
    for _ in range(200):
        rounds = Rounds()
        while not rounds.is_settled:
            rounds.add(gain * draw.lognormvariate(0, noise), draw.lognormvariate(0, noise))
        kept += rounds.is_clear_gain
    return kept / 200


@settings(max_examples=8)
@given(noise=st.floats(0.001, 0.3), seed=st.integers(0, 99))
def test_noise_is_seldom_taken_for_a_gain_and_a_gain_well_above_it_is_found(noise, seed):
    assert kept_share(1.0, noise, seed) <= 0.08
    assert kept_share(1.06 + 8 * noise, noise, seed) >= 0.95


def test_a_change_that_wins_every_round_is_kept_however_much_the_gains_differ():
    assert Rounds([1.1, 1.05, 1.04, 9.0, 1.05, 7.0, 1.1, 1.06], [1.0] * 8).is_clear_gain
    assert not Rounds([1.1, 1.05, 0.99, 9.0, 1.05, 7.0, 1.1, 1.06], [1.0] * 8).is_clear_gain


@pytest.mark.gpu
def test_on_a_gpu_a_batch_that_stands_in_is_pinned_as_the_loaders_are():
    model, pinned = Net().cuda(), set()
    optimizer = torch.optim.AdamW(model.parameters())
    batches = iter(DataLoader([torch.ones(n, 8) for n in range(4, 40)], None, pin_memory=True))

    def batch():
        pinned.add((x := next(batches)).is_pinned())
        return x.cuda()

    result = tune(stepper(model, optimizer, batch=batch), model, optimizer, **only("fused_optimizer"))
    assert pinned == {True} and "vary in shape" in result.notes[0]


@pytest.mark.gpu
def test_on_a_gpu_every_quick_change_is_tried_and_the_run_goes_on_unchanged():
    def run(is_tuned):
        torch.manual_seed(0)
        layers = [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.Dropout(0.1), nn.Flatten(), nn.Linear(8 * 36, 10)]
        model = nn.Sequential(*layers).cuda()
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler(init_scale=256)
        batches = iter(DataLoader(torch.randn(64, 8, 8, 8), 8, shuffle=True))

        def step():
            with torch.autocast("cuda", torch.float16):
                loss = model(next(batches).cuda()).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        step()
        if is_tuned:
            found = statuses(tune(step, model, optimizer, skip=["compile"]))
            assert {"channels_last", "cudnn_benchmark", "fused_optimizer", "loader_pinning"} <= set(found)
            assert set(found.values()) <= {"kept", "no clear gain"}, found
            assert torch.backends.cudnn.allow_tf32 and not torch.backends.cudnn.benchmark
        step()
        return model.state_dict(), torch.rand(1, device="cuda")

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=1e-6)


@pytest.mark.gpu
def test_on_a_gpu_tf32_and_bf16_are_measured_and_left_off():
    model = nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True)
    batch = torch.randn(8192, 4096, device="cuda")
    result = tune(stepper(model, optimizer, batch=lambda: batch), model, optimizer, skip=["compile"])
    assert set(statuses(result)) == {"tf32", "bf16"} and result.changes == []
    assert all(trial.step_time_s for trial in result.trials), str(result)
    assert torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32
