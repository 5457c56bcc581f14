"""Which passes without a backward pass belong to a step, and which are left out with the checkpoints."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests.support.following import BATCH, FORWARD, TOKENS, evaluate, followed, sgd, update
from tests.support.helpers import FLOPS_PER_TOKEN, VOCAB, WIDTH, ids, loader, tiny_net
from tests.support.hugging_face import llama

pytestmark = pytest.mark.usefixtures("no_page")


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
