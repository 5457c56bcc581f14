"""Loops that announce nothing. A Linear of i x o on r rows is 2 r i o FLOPs, and so is each of its two gradients."""

import copy
import gc
import random
import threading
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_monitor import Monitor, count_flops
from mfu_monitor.torch_compat.internals import graphs_compiled
from tests.support.following import BATCH, FORWARD, TOKENS, followed, sgd, update
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, VOCAB, WIDTH, ids, loader, read_log, tiny_net
from tests.support.hugging_face import llama

pytestmark = pytest.mark.usefixtures("no_page")


def test_accumulation_is_found_with_a_short_last_group():
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for index, batch in enumerate(loader([ids()] * 11), start=1):
            model(batch).mean().backward()
            if index % 4 == 0 or index == 11:
                update(optimizer)
        model(ids()).mean().backward()  # which no update follows
    assert run.tokens == [4 * TOKENS, 4 * TOKENS, 3 * TOKENS]
    assert run.samples == [16, 16, 12]
    assert run.flops == [4 * BATCH, 4 * BATCH, 3 * BATCH]
    assert run.summary.warnings == ()


def test_the_same_tensor_counts_in_each_micro_batch():
    batch = ids()
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(3):
            for _ in range(3):
                model(batch).mean().backward()
            update(optimizer)
    assert run.tokens == [3 * TOKENS] * 3


@pytest.mark.parametrize("block", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("student_trains_in_eval_mode", [False, True])
def test_a_teacher_that_runs_first_counts_and_is_not_the_model(block, student_trains_in_eval_mode):
    with followed() as run:
        teacher = nn.Sequential(nn.Embedding(VOCAB, 3 * WIDTH), nn.Linear(3 * WIDTH, VOCAB)).eval()
        student = tiny_net().train(not student_trains_in_eval_mode)
        optimizer = sgd(student)
        for _ in range(5):
            batch = ids()
            with block():
                target = teacher(batch)
            (student(batch) - target.clone()).square().mean().backward()
            update(optimizer)
    assert run.flops == [BATCH + 3 * FORWARD] * 5
    assert run.tokens == [TOKENS] * 5


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(12, 6), nn.Linear(6, 12)

    def encode(self, images):
        return self.encoder(images)


def test_frozen_encoders_count_and_sampling_with_them_does_not(clock):
    with followed() as run:
        vae, text, unet = (
            Autoencoder().requires_grad_(False),
            tiny_net().requires_grad_(False),
            nn.Linear(6, 6),
        )
        optimizer = sgd(unet)
        for step, (images, captions) in enumerate(loader([(torch.rand(4, 12), ids())] * 9)):
            latents = vae.encode(images)
            unet(latents + text(captions).mean()).mean().backward()
            clock.advance(1)
            update(optimizer)
            if step % 4 == 3:  # as a pipeline does, with the model still in training mode
                with torch.no_grad():
                    latents = torch.rand(1, 6) + text(ids(1)).mean()
                    for _ in range(5):
                        latents = unet(latents)
                    vae.decoder(latents)
                clock.advance(3)
    assert run.flops == [2 * 4 * 12 * 6 + FORWARD + 2 * (2 * 4 * 6 * 6)] * 9
    assert run.samples == [4] * 9
    assert run.summary.time_outside_steps == {"validation": pytest.approx(6 / 15)}


def evaluate(model, batches, clock, *, switches, block):
    model.train(not switches)
    with block():
        for batch in batches:
            model(batch)
            clock.advance(10)
    model.train()


@pytest.mark.parametrize("load", [list, loader])
@pytest.mark.parametrize("batches", [1, 2, 3, 7])
@pytest.mark.parametrize(
    ("switches", "block"),
    [(True, torch.no_grad), (True, torch.inference_mode), (False, torch.no_grad), (True, nullcontext)],
)
def test_evaluation_is_left_out(clock, load, batches, switches, block):
    # Before the first step, only a loader or a third call tells that from a reference pass.
    at_start = switches or load is loader or batches > 2
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for epoch in range(3):
            if epoch or at_start:
                evaluate(model, load([ids() for _ in range(batches)]), clock, switches=switches, block=block)
            for batch in load([ids() for _ in range(3)]):
                model(batch).mean().backward()
                clock.advance(1)
                update(optimizer)
        evaluate(model, load([ids() for _ in range(batches)]), clock, switches=switches, block=block)
    assert run.flops == [BATCH] * 9 and run.tokens == [TOKENS] * 9
    assert [row["perf/step_time_s"] for row in run.rows] == [1] * 9
    left_out = 10 * batches * (3 + at_start)
    assert run.summary.time_outside_steps == {"validation": pytest.approx(left_out / (left_out + 9))}
    assert run.summary.warnings == ()


def test_evaluating_an_averaged_copy_is_left_out_and_its_updates_are_not_saves(clock):
    with followed() as run:
        model = tiny_net()
        average = copy.deepcopy(model).eval()
        optimizer = sgd(model)
        for step in range(8):
            model(ids()).mean().backward()
            update(optimizer)
            average.load_state_dict(model.state_dict())
            clock.advance(1)
            if step % 4 == 2:
                evaluate(average, [ids(), ids()], clock, switches=True, block=torch.no_grad)
    assert run.flops == [BATCH] * 8
    assert set(run.summary.time_outside_steps) == {"validation"}


def test_a_script_that_forgets_to_switch_back_is_still_training():
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(3):
            for _ in range(3):
                model(ids()).mean().backward()
                update(optimizer)
            model.eval()
            with torch.no_grad():
                model(ids()), model(ids())
    assert run.flops == [BATCH] * 9


def test_evaluation_in_the_middle_of_accumulation(clock):
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for index in range(1, 13):
            model(ids()).mean().backward()
            if index % 3 == 0:
                update(optimizer)
            if index % 4 == 0:
                evaluate(model, loader([ids()] * 2), clock, switches=True, block=torch.no_grad)
            else:
                clock.advance(1)
    assert run.flops == [3 * BATCH] * 4
    assert max(row["perf/step_time_s"] for row in run.rows) <= 3


def test_the_model_s_own_passes_without_gradients_count_where_they_serve_the_step():
    """Self-conditioning comes at random and has the step's data. A weak view has other data, and comes each time."""
    repeats = [1, 0, 0, 2, 0, 1, 3, 0]
    with followed() as conditioned:
        model = tiny_net()
        optimizer = sgd(model)
        for times in repeats:
            batch = ids()
            with torch.no_grad():
                for _ in range(times):
                    model(batch)
            model(batch).mean().backward()
            update(optimizer)
    assert conditioned.flops == [BATCH + times * FORWARD for times in repeats]
    with followed() as viewed:
        for _ in range(5):
            with torch.no_grad():
                model(ids())
            model(ids()).mean().backward()
            update(optimizer)
    assert viewed.flops == [BATCH + FORWARD] * 5 and viewed.tokens == [TOKENS] * 5


def test_both_passes_of_a_preference_pair_bring_tokens():
    with followed() as run:
        model = tiny_net()
        reference = copy.deepcopy(model).eval()
        optimizer = sgd(model)
        for _ in range(4):
            chosen, rejected = ids(4, 8), ids(4, 4)
            with torch.no_grad():
                base = reference(chosen).mean() - reference(rejected).mean()
            (model(chosen).mean() - model(rejected).mean() - base).backward()
            update(optimizer)
    assert run.tokens == [48] * 4 and run.flops == [48 * FLOPS_PER_TOKEN * 4 // 3] * 4


def test_a_forward_that_is_called_directly_and_a_recurrent_cell():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.cell = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, batch):
            state = 0
            for column in self.table(batch).unbind(1):
                state = self.cell(column + state)
            return state

    lengths = [3, 9, 4, 12, 5]
    with followed() as run:
        model = Recurrent()
        optimizer = sgd(model)
        for batch in loader([ids(4, length) for length in lengths]):
            model.forward(batch).mean().backward()
            update(optimizer)
    assert run.tokens == [4 * length for length in lengths]
    assert run.flops == [6 * 4 * length * WIDTH * WIDTH for length in lengths]


@pytest.mark.parametrize("load", [list, loader])
@pytest.mark.parametrize("critic_steps", [1, 3])
def test_a_gan_s_iteration_is_one_step(load, critic_steps):
    g, d = 2 * 4 * 3 * 5, 2 * 4 * 5 * 1  # each one's forward pass
    with followed() as run:
        generator, critic = nn.Linear(3, 5), nn.Linear(5, 1)
        of_generator, of_critic = sgd(generator), sgd(critic)
        for index, real in enumerate(load([torch.rand(4, 5) for _ in range(6)])):
            critic(real).mean().backward()
            fake = generator(torch.rand(4, 3))
            critic(fake.detach()).mean().backward()
            update(of_critic)
            if index % critic_steps == critic_steps - 1:
                critic(fake).mean().backward()
                update(of_generator)
    expected = [
        2 * d + g + 2 * d + (3 * d + g if i % critic_steps == critic_steps - 1 else 0) for i in range(6)
    ]
    assert run.flops == expected and run.samples == [4] * 6


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_beside_adamw_is_one_step_and_its_products_are_not_the_model_s(clock):
    with followed() as run:
        model = tiny_net()
        muon = torch.optim.Muon([model[2].weight])
        adamw = torch.optim.AdamW([model[0].weight, model[2].bias])
        adamw.register_step_pre_hook(lambda *_: clock.advance(1))
        for _ in range(5):
            model(ids()).mean().backward()
            update(muon, adamw)
    assert run.flops == [BATCH] * 5
    assert run.summary.data_wait_fraction == 0 and run.summary.step_time_median_s == 1


def test_an_optimizer_that_never_steps_does_not_hold_steps_back():
    with followed() as run:
        model, unused = tiny_net(), nn.Linear(2, 2)
        optimizer, _idle = sgd(model), sgd(unused)
        for _ in range(5):
            for _ in range(2):
                model(ids()).mean().backward()
            update(optimizer)
    assert run.tokens == [2 * TOKENS] * 5


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_is_a_step(fused):
    with followed() as run:
        model = tiny_net()
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
        for step in range(6):
            for micro in range(2):
                loss = model(ids()).mean() * (torch.inf if step in (0, 3, 5) else 1)
                if not micro:
                    optimizer.zero_grad()
                scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 8
    assert run.tokens == [2 * TOKENS] * 6 and run.flops == [2 * BATCH] * 6


def test_closures_use_their_data_once():
    with followed() as run:
        model, batch, calls = tiny_net().eval(), ids(), []
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def closure():
            calls[-1] += 1
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            return loss

        for _ in range(3):
            calls.append(0)
            optimizer.step(closure)
    assert min(calls) > 1
    assert run.tokens == [TOKENS] * 3 and run.flops == [count * BATCH for count in calls]


def test_gradients_that_are_assigned_and_updates_by_hand():
    with followed() as assigned:
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(4):
            weights = list(model.parameters())
            for weight, gradient in zip(
                weights, torch.autograd.grad(model(ids()).mean(), weights), strict=True
            ):
                weight.grad = gradient
            update(optimizer)
    assert assigned.flops == [BATCH] * 4
    del optimizer
    with followed() as by_hand:
        for index in range(1, 9):
            model(ids()).mean().backward()
            if index % 2 == 0:
                with torch.no_grad():
                    for weight in model.parameters():
                        weight -= 0.01 * weight.grad
                        weight.grad.zero_()
    assert by_hand.flops == [2 * BATCH] * 4


def test_optimizers_that_step_inside_backward():
    with followed() as run:
        model = tiny_net()
        optimizers = {weight: torch.optim.SGD([weight], lr=0.1) for weight in model.parameters()}
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(lambda weight: update(optimizers[weight]))
        for _ in range(4):
            model(ids()).mean().backward()
    assert run.flops == [BATCH] * 4


def test_a_frozen_model_whose_input_is_trained():
    with followed() as run:
        model, prompt = nn.Linear(6, 2).requires_grad_(False), torch.rand(4, 6, requires_grad=True)
        optimizer = torch.optim.SGD([prompt], lr=0.1)
        for _ in range(3):
            for _ in range(2):
                model(prompt).mean().backward()
            update(optimizer)
    assert run.flops == [2 * 2 * (2 * 4 * 6 * 2)] * 3


def test_a_loop_inside_a_module_s_forward():
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = tiny_net()
            self.optimizer = sgd(self.model)

        def forward(self):
            for batch in loader([ids()] * 5):
                self.model(batch).mean().backward()
                update(self.optimizer)

    with followed() as run:
        Trainer()()
    assert run.tokens == [TOKENS] * 5 and run.flops == [BATCH] * 5


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_begins_no_batch(reentrant):
    with followed() as run:
        table, head = nn.Embedding(VOCAB, WIDTH), nn.Linear(WIDTH, VOCAB)
        optimizer = sgd(table, head)
        for _ in range(4):
            checkpoint(head, table(ids()), use_reentrant=reentrant).mean().backward()
            update(optimizer)
    assert run.tokens == [TOKENS] * 4 and run.flops == [BATCH] * 4


class Slow(torch.utils.data.Dataset):
    def __init__(self, clock):
        self.clock, self.transform = clock, nn.Linear(2, 2)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.transform(torch.ones(2))
        self.clock.advance(1)
        return ids()


@pytest.mark.parametrize("fetches", ["before forward", "before backward", "before the update"])
def test_a_loader_s_wait_is_timed_wherever_it_is(clock, fetches):
    with followed() as run:
        model, batches = tiny_net(), iter(loader(Slow(clock)))
        optimizer, batch = sgd(model), ids()
        for _ in range(8):
            batch = next(batches) if fetches == "before forward" else batch
            loss = model(batch).mean()
            batch = next(batches) if fetches == "before backward" else batch
            clock.advance(2)
            loss.backward()
            batch = next(batches) if fetches == "before the update" else batch
            update(optimizer)
            clock.advance(1)
    assert run.summary.step_time_median_s == 4 and run.summary.data_wait_fraction == 0.25
    assert run.summary.between_batches_fraction == 0.25 and run.tokens == [TOKENS] * 8


def saved_by_torch(state):
    from torch import save

    save(state, "model.pt")


def saved_by_safetensors(state):
    from safetensors.torch import save_file

    save_file(state, "model.safetensors")


def saved_in_shards(state):
    from torch.distributed.checkpoint import save

    save(state, checkpoint_id="shards")


@pytest.mark.filterwarnings("ignore::UserWarning:torch.distributed")
@pytest.mark.parametrize("save", [saved_by_torch, saved_by_safetensors, saved_in_shards])
def test_a_save_is_left_out_with_what_prepares_it(clock, save):
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for step, batch in enumerate(loader([ids()] * 6)):
            model(batch).mean().backward()
            clock.advance(1)
            update(optimizer)
            if step == 3:
                evaluate(model, [ids()], clock, switches=True, block=torch.no_grad)
            if step in (2, 3):
                clock.advance(2 * (step == 2))
                save(model.state_dict())
                clock.advance(1)
    assert [row["perf/step_time_s"] for row in run.rows] == [1] * 6
    assert run.summary.time_outside_steps == {"validation": 0.5, "checkpoint": 0.2}


def compiled_parts(model, optimizer, what):
    def whole(batch):
        model(batch).mean().backward()
        update(optimizer)

    def compile(function):
        return torch.compile(function, backend="aot_eager")

    if what == "whole step":
        return compile(whole)
    if what == "in place":
        model.compile(backend="aot_eager")
    forward = {"model": compile(model), "function": compile(lambda x: model(x))}.get(what, model)
    steps = {"optimizer": compile(optimizer.step), "update": compile(lambda: optimizer.step())}
    step = steps.get(what, optimizer.step)

    def train(batch):
        forward(batch).mean().backward()
        step()
        optimizer.zero_grad()

    return train


@pytest.mark.parametrize("what", ["model", "in place", "function", "optimizer", "update", "whole step"])
def test_compiled_code_is_counted_and_compiles_as_it_would(what):
    def train():
        torch.compiler.reset()
        torch.manual_seed(0)
        before, model = graphs_compiled(), tiny_net()
        step = compiled_parts(model, sgd(model), what)
        for _ in range(5):
            step(ids())
        return graphs_compiled() - before, model[2].weight.tolist()

    alone = train()
    with followed() as run:
        assert train() == alone
    assert run.tokens == [TOKENS] * 5 and run.flops == [BATCH] * 5 and run.summary.warnings == ()


def test_a_compiled_batch_may_end_inside_the_next_call_s_blocks():
    torch.compiler.reset()
    with followed() as run:
        model = torch.compile(tiny_net(), backend="aot_eager")
        optimizer = sgd(model)
        for _ in range(3):
            model(ids()).mean().backward()
            with torch.autocast("cpu"):
                evaluate(
                    model, [ids()], SimpleNamespace(advance=id), switches=True, block=torch.inference_mode
                )
            checkpoint(model, ids(), use_reentrant=False).mean().backward()
            checkpoint(model, ids(), use_reentrant=False).mean().backward()
            update(optimizer)
    assert run.flops == [3 * BATCH] * 3 and run.summary.warnings == ()
    assert [peak.dtype for peak in run.summary.peaks] == ["fp32"]


def test_each_of_several_trainings_is_a_run_and_its_model_is_let_go():
    def train(steps):
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(steps):
            model(ids()).mean().backward()
            update(optimizer)
        return weakref.ref(model[2].weight)

    with followed() as run:
        first = train(3)
        gc.collect(), gc.collect()  # where the optimizer is in a cycle, the first only closes the meter
        assert first() is None
        train(4)
    assert [row["step"] for row in run.rows] == [0, 1, 2, 0, 1, 2, 3] and run.summary.steps == 4


def test_a_new_optimizer_for_each_epoch_is_one_run():
    def epoch():
        optimizer = sgd(model)
        for _ in range(3):
            model(ids()).mean().backward()
            update(optimizer)

    with followed() as run:
        model = tiny_net()
        for _ in range(4):
            epoch()
    assert [row["step"] for row in run.rows] == list(range(12)) and run.summary.steps == 12
    assert sum(record["type"] == "header" for record in run.records) <= 2


def test_a_loop_on_another_thread():
    def train():
        for _ in range(4):
            model(ids()).mean().backward()
            update(optimizer)

    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
    assert run.flops == [BATCH] * 4


def test_a_script_s_own_monitor_is_the_only_one():
    with followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        count_flops(model, ids())
        model(ids())
        with Monitor(model, run_log="own.jsonl", tokens_per_batch=7, **PEAKS) as monitor:
            for _ in range(4):
                with monitor.step():
                    model(ids()).mean().backward()
                    update(optimizer)
    assert run.tokens == [7] * 4
    assert [record["type"] for record in read_log("own.jsonl")] == [record["type"] for record in run.records]


def test_a_failure_of_ours_costs_one_warning(monkeypatch):
    monkeypatch.setattr("mfu_monitor.launch.loop.steps.Steps.update", lambda *_: 1 / 0)
    with pytest.warns(UserWarning, match="monitoring has stopped") as caught, followed() as run:
        model = tiny_net()
        optimizer = sgd(model)
        for _ in range(4):
            model(ids()).mean().backward()
            update(optimizer)
    assert len(caught) == 1 and run.rows == []


def test_closing_leaves_nothing_behind():
    def state():
        places = (
            nn.Module,
            torch.optim.Optimizer,
            torch.inference_mode,
            torch.amp.GradScaler,
            torch.serialization,
        )
        return (
            nn.Module.__call__.__code__,
            torch.autograd._engine_run_backward,
            [dict(vars(p)) for p in places],
        )

    model = tiny_net()
    optimizer = sgd(model)
    before = state()
    with followed() as run:
        model(ids()).mean().backward()
        update(optimizer)
    assert state() == before and not optimizer._optimizer_step_post_hooks and run.flops == [BATCH]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_habits_is_counted_and_changes_no_weight(seed):
    def train():
        draw = random.Random(seed)
        torch.manual_seed(seed)
        model, teacher = tiny_net(), tiny_net().eval() if draw.random() < 0.5 else None
        optimizers = [sgd(model)] if draw.random() < 0.5 else [sgd(model[0]), sgd(model[2])]
        load, switches, expected = draw.choice([list, loader]), draw.random() < 0.5, []
        for step in range(10):
            batches = [ids(draw.randint(1, 4), draw.randint(2, 9)) for _ in range(draw.randint(1, 3))]
            for batch in load(batches):
                if teacher:
                    with torch.no_grad():
                        teacher(batch)
                model(batch).mean().backward()
            update(*optimizers)
            expected.append(sum(map(torch.numel, batches)))
            if step % 3 == 1:
                held_out = load([ids() for _ in range(draw.randint(1, 4))])
                evaluate(model, held_out, SimpleNamespace(advance=id), switches=switches, block=torch.no_grad)
            if draw.random() < 0.3:
                torch.save(model, "whole.pt")
        per_token = FLOPS_PER_TOKEN * (4 if teacher else 3) // 3
        return expected, per_token, model[2].weight.tolist(), torch.get_rng_state().tolist()

    tokens, per_token, *alone = train()
    with followed() as run:
        assert list(train()[2:]) == alone
    assert run.tokens == tokens and run.flops == [count * per_token for count in tokens]


def test_accumulation_after_one_pass_of_a_teacher_and_a_loss_in_chunks():
    with followed() as run:
        model, teacher = tiny_net(), tiny_net()
        optimizer = sgd(model)
        for _ in range(4):
            batch = ids()
            with torch.no_grad():
                teacher(batch)
            for part in batch.chunk(2):
                hidden = model[0](part)
                cut = hidden.detach().requires_grad_()
                for chunk in cut.chunk(2, dim=1):
                    model[2](chunk).mean().backward()
                hidden.backward(cut.grad)
            update(optimizer)
    assert run.tokens == [TOKENS] * 4 and run.samples == [4] * 4 and run.flops == [BATCH + FORWARD] * 4


def test_an_optimizer_that_sits_out_every_other_step():
    with followed() as run:
        model = tiny_net()
        rare, usual = sgd(model[0]), sgd(model[2])
        for step in range(6):
            model(ids()).mean().backward()
            update(*[rare] * (step % 2), usual)
    assert run.tokens == [TOKENS] * 6


def test_evaluation_with_gradients_after_every_step_never_becomes_a_habit(clock):
    with followed() as run:
        model, graph = tiny_net(), ids()
        optimizer = sgd(model)
        for _ in range(8):
            model(graph).mean().backward()
            update(optimizer)
            evaluate(model, [graph], clock, switches=True, block=nullcontext)
    assert run.flops == [BATCH] * 8 and run.summary.step_time_p90_s == 0


def test_an_attack_in_eval_mode_is_a_part_of_the_step():
    forward = 2 * 4 * 6 * 2
    with followed() as run:
        model = nn.Linear(6, 2)
        optimizer = sgd(model)
        for _ in range(4):
            images = torch.rand(4, 6, requires_grad=True)
            (gradient,) = torch.autograd.grad(model.eval()(images).mean(), images)
            model.train()((images + gradient).detach()).mean().backward()
            update(optimizer)
    assert run.flops == [4 * forward] * 4 and run.samples == [4] * 4


def test_a_frozen_encoder_that_only_some_steps_use():
    forward, uses = 2 * 4 * 6 * 6, [0, 0, 0, 1, 0, 1, 1, 0]
    with followed() as run:
        model, encoder = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
        optimizer = sgd(model)
        for is_used, images in zip(uses, loader([torch.rand(4, 6)] * 8), strict=True):
            model(encoder(images.flip(0)) if is_used else images).mean().backward()
            update(optimizer)
    assert run.flops == [(2 + is_used) * forward for is_used in uses]


def test_samples_are_the_rows_that_are_trained_on():
    with followed() as acting:
        model = nn.Linear(6, 2)
        optimizer = sgd(model)
        for _ in range(4):
            with torch.no_grad():
                model(torch.rand(1, 6))
            model(torch.rand(5, 6)).mean().backward()
            update(optimizer)
    with followed() as summing:
        batches = iter(loader([torch.rand(4, 6) for _ in range(12)]))
        for _ in range(4):
            sum(model(next(batches)).mean() for _ in range(3)).backward()
            update(optimizer)
    assert acting.samples == [5] * 4 and summing.samples[1:] == [12] * 3


def test_compiled_helpers_begin_no_batch():
    torch.compiler.reset()
    halve = torch.compile(lambda tensors: torch._foreach_mul_(tensors, 0.5), backend="eager")
    with followed() as run:
        model = nn.Linear(6, 2)
        optimizer, averages = sgd(model), [torch.ones(9, 9)]
        for _ in range(5):
            model(torch.rand(4, 6)).mean().backward()
            halve([model.weight.grad])
            update(optimizer)
            halve(averages)
    assert run.samples == [4] * 5 and run.flops == [2 * (2 * 4 * 6 * 2)] * 5 and run.summary.warnings == ()


@pytest.mark.parametrize("every", [1, 2])
def test_rollouts_count_if_they_come_before_every_step_and_are_named_if_not(every, recwarn):
    with followed() as run:
        model = llama()
        optimizer = sgd(model)
        for step in range(10):
            if step % every == 0:
                text = model.eval().generate(ids(2, 3), min_new_tokens=4, max_new_tokens=4, pad_token_id=0)
                with torch.no_grad():
                    model(text)
            model.train()(text).logits.mean().backward()
            update(optimizer)
    generated = [row.get("perf/step_generated_tokens") for row in run.rows[1:]]
    assert generated == [8 if every == 1 else None] * 9 and run.tokens == [14] * 10
    assert any("rollouts" in message for message in run.summary.warnings) == (every == 2)


def test_a_student_is_another_run_although_its_teacher_lives():
    with followed() as run:
        teacher = tiny_net()
        first = sgd(teacher)
        for _ in range(3):
            teacher(ids()).mean().backward()
            update(first)
        student = tiny_net()
        second = sgd(student)
        teacher.eval()
        for batch in loader([ids()] * 4):
            with torch.no_grad():
                teacher(batch)
            student(batch).mean().backward()
            update(second)
    assert [row["step"] for row in run.rows] == [0, 1, 2, 0, 1, 2, 3]
    assert [row["perf/step_flops"] for row in run.rows[4:]] == [BATCH + FORWARD] * 3


def test_an_update_through_data_is_seen_in_the_last_step_too():
    with followed() as run:
        model = tiny_net()
        for _ in range(4):
            model.zero_grad()
            model(ids()).mean().backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.1)
    assert run.flops == [BATCH] * 4
