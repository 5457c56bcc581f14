"""A watched step computes the same bits as a plain one, in no more memory."""

import functools

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor, count_flops
from tests.support.helpers import (
    PEAKS,
)
from tests.support.unharmed import assert_same_weights


@torch.library.custom_op("no_harm::project", mutates_args=())
def project(x: torch.Tensor) -> torch.Tensor:
    return (x @ x.T @ x).float()


def autocast(x):
    return torch.autocast(x.device.type, torch.bfloat16)


def einsum_teacher(layer, x):
    with autocast(x), torch.inference_mode():
        target = torch.einsum("bi,oi->bo", layer(x), layer.weight)
    return layer(x) - target.clone()


def item_in_inference(layer, x):
    with torch.inference_mode():
        scale = x.mean().item()
    return layer(x) * scale


def bilinear(layer, x):
    with autocast(x):
        return nn.functional.bilinear(x, x, layer.weight[None].expand(2, -1, -1))


def custom_operator(layer, x):
    with autocast(x):
        return layer(project(x))


def distances(layer, x):
    with autocast(x):
        return torch.cdist(layer(x).repeat(8, 1), x.repeat(8, 1))


def learned_fill_value(layer, x):
    wide = x.repeat(1, 256) * torch.arange(4096, device=x.device).sin()
    return wide.masked_fill(wide > 0, layer.bias[0]) * 10 + wide.cos()


def spectral_penalty(layer, x):
    weight = layer.weight.detach()
    return layer(x) * torch.linalg.svdvals(weight)[0] * torch.linalg.eigvalsh(weight + weight.T)[-1]


def complex_inverse(layer, x):
    return layer(x) * torch.linalg.pinv(torch.complex(x, x.flip(0))).imag.sum()


@pytest.mark.filterwarnings("ignore:mfu-monitor")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "forward",
    [
        *(einsum_teacher, item_in_inference, bilinear, custom_operator, distances),
        *(learned_fill_value, spectral_penalty, complex_inverse),
    ],
)
def test_watching_changes_no_bit(forward, device):
    assert_same_weights(lambda: (layer := nn.Linear(16, 16), functools.partial(forward, layer)), device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_autograd_still_notices_a_weight_that_an_optimizer_changed(device):
    layer = nn.Linear(4, 4, device=device)
    x = torch.ones(2, 4, device=device, requires_grad=True)
    optimizer = torch.optim.Adam(layer.parameters(), foreach=True)
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x):
        late = layer(x).sum()
        layer(x).sum().backward()
        optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            late.backward()


@pytest.mark.parametrize(
    "pick",
    [lambda z, i: z[i, i], lambda z, i: z.gather(1, i[:, None]), lambda z, i: z[:, 0] * z[:, 1]],
)
def test_the_gradient_of_a_few_logits_takes_no_more_memory(pick):
    layer = nn.Linear(2, 4096, bias=False)
    x = torch.ones(256, 2)

    def large_allocations():
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            pick(layer(x), torch.arange(256)).sum().backward()
        events = profile.kineto_results.events()
        return sum(event.name() == "[memory]" and event.nbytes() == 4 * 256 * 4096 for event in events)

    alone = large_allocations()
    with Monitor(layer, **PEAKS) as monitor, monitor.step(x):
        assert large_allocations() == alone > 0
    assert monitor.metrics["perf/step_flops"] == 2 * 2 * 256 * 2 * 4096


def test_a_checkpoint_is_still_seen_to_recompute_from_a_node_that_runs_unwatched():
    layer = nn.Linear(16, 16, bias=False)
    count = count_flops(
        layer,
        torch.rand(4, 16),
        step=lambda x: torch.utils.checkpoint.checkpoint(lambda: layer(x).prod(), use_reentrant=False),
    )
    assert (count.total, count.recomputed) == (2 * 2 * 4 * 256, 2 * 4 * 256)
