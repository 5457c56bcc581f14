"""Tokens and samples come from the model's inputs where the batch does not tell them, or tells too few."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import T5Config, T5ForConditionalGeneration

from mfu_monitor import MonitorWarning
from tests.support.helpers import VOCAB, WIDTH, ids, monitored, tiny_net
from tests.support.hugging_face import llama

STEPS = 4  # two are watched and two are not


def sizes(model, batch, step, steps=STEPS):
    """The tokens and samples of a step, which must be the same in all."""
    rows, summary = monitored(model, [batch] * steps, step)
    assert not summary.warnings
    tokens, totals = rows.values("perf/step_tokens"), rows.values("perf/total_samples")
    assert len(tokens) in (0, steps) and len(set(tokens)) <= 1
    assert totals == [totals[0] * (n + 1) for n in range(steps)]
    return tokens[0] if tokens else None, totals[0]


def images():
    return torch.randn(4, WIDTH)


def compiled(model, backend):
    torch.compiler.reset()
    return torch.compile(model, backend=backend) if backend else model


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("refilled", [False, True])
@pytest.mark.parametrize("has_batch", [False, True])
def test_micro_batches_that_the_step_fetches_itself(backend, refilled, has_batch):
    model, buffer = compiled(tiny_net(), backend), ids()

    def step(_):
        for _ in range(3):
            model(buffer.copy_(ids()) if refilled else ids()).sum().backward()

    assert sizes(model, buffer if has_batch else None, step) == (96, 12)


@pytest.mark.parametrize("backend", [None, "eager"])
def test_micro_batches_of_images(backend):
    model = compiled(nn.Linear(WIDTH, 2), backend)
    assert sizes(model, images(), lambda _: [model(images()).sum().backward() for _ in range(3)]) == (
        None,
        12,
    )


def test_a_batch_that_is_cut_into_pieces_counts_once():
    model = tiny_net()
    assert sizes(model, ids(), lambda x: [model(piece).sum().backward() for piece in x.chunk(2)]) == (32, 4)


@pytest.mark.parametrize("has_batch", [False, True])
@pytest.mark.parametrize("is_text", [False, True])
def test_two_passes_over_one_batch_count_once(has_batch, is_text):
    """As SAM makes them, here after a teacher's."""
    model, x = (tiny_net(), ids()) if is_text else (nn.Linear(WIDTH, 2), images())

    def step(_):
        with torch.no_grad():
            model(x)
        for _ in range(2):
            model(x[:]).sum().backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight.add_(weight.grad, alpha=0.01)

    assert sizes(model, x if has_batch else None, step) == (32 if is_text else None, 4)


def test_accumulation_over_one_tensor_counts_it_each_time():
    model, x = tiny_net(), ids()
    assert sizes(model, x, lambda _: [model(x).sum().backward() for _ in range(3)]) == (96, 12)


def test_an_adversarys_attempts_are_no_samples():
    model = nn.Linear(WIDTH, 2)

    def step(x):
        for _ in range(3):
            x = x.detach().requires_grad_()
            x = x + torch.autograd.grad(model(x).sum(), x)[0].sign()
        model(x.detach().clamp(-1, 1)).sum().backward()

    assert sizes(model, images(), step) == (None, 4)


def test_a_generators_noise_is_no_samples():
    model = nn.Linear(2, WIDTH)
    assert sizes(model, images(), lambda _: [model(torch.randn(4, 2)).sum().backward() for _ in "GD"]) == (
        None,
        4,
    )


@pytest.mark.parametrize("has_batch", [False, True])
@pytest.mark.parametrize("target_length", [3, 8])
def test_an_encoder_decoder_counts_the_encoders_tokens(has_batch, target_length):
    config = T5Config(
        vocab_size=VOCAB, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    model, batch = T5ForConditionalGeneration(config), {"input_ids": ids(), "labels": ids(4, target_length)}
    assert sizes(model, batch if has_batch else None, lambda _: model(**batch).loss.backward(), 3) == (32, 4)


def test_text_that_is_tokenised_inside_the_step():
    model, mask = llama(), torch.arange(8) < torch.tensor([[8], [5], [2], [1]])
    rows, _ = monitored(
        model, [["text"] * 4] * 3, lambda _: model(ids(), attention_mask=mask).logits.sum().backward()
    )
    assert rows.values("perf/step_tokens") == [32] * 3
    assert rows.values("perf/step_real_tokens") == [16] * 3
    assert rows.values("perf/total_samples") == [4, 8, 12]


def test_packed_documents_without_a_batch():
    model, positions = llama(), torch.tensor([[0, 1, 2, 0, 1, 0, 1, 2]])
    step = lambda _: model(ids(1, 8), position_ids=positions).logits.sum().backward()  # noqa: E731
    assert sizes(model, None, step) == (8, 3)


def test_a_model_that_is_checkpointed_whole():
    model, anchor = tiny_net(), torch.ones(1, requires_grad=True)

    def step(_):
        checkpoint(lambda x, _: model(x), ids(), anchor, use_reentrant=True).sum().backward()

    assert sizes(model, None, step) == (32, 4)


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, WIDTH)
        self.net = nn.Linear(WIDTH, 2)

    def forward(self, x, classes):
        return self.net(x + self.embed(classes).view_as(x))


@pytest.mark.parametrize("backend", [None, "eager"])
@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_class_labels_are_no_tokens(backend, shape):
    model, batch = compiled(Conditional(), backend), (images(), torch.randint(10, shape))
    assert sizes(model, batch, lambda batch: model(*batch).sum().backward()) == (None, 4)


def test_one_line_says_why_there_are_no_tokens():
    model = nn.Linear(WIDTH, 2)
    with pytest.warns(MonitorWarning, match="tokens are not counted.*no nn.Embedding") as said:
        rows, _ = monitored(model, [["text"] * 4] * STEPS, lambda _: model(images()).sum().backward())
    assert len(said) == 1 and not rows.values("perf/step_tokens")
