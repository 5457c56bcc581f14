"""The batches, steps and data of loops that announce nothing. A Linear of i x o on r rows is 2 r i o FLOPs."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.following import BATCH, FORWARD, TOKENS, followed, sgd, update
from tests.support.helpers import VOCAB, WIDTH, ids, loader, tiny_net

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


def test_an_update_through_data_is_seen_in_the_last_step_too():
    with followed() as run:
        model = tiny_net()
        for _ in range(4):
            model.zero_grad()
            model(ids()).mean().backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-0.1)
    assert run.flops == [BATCH] * 4
