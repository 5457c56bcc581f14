"""Freezing is heard of, and hearing of it changes nothing."""

import copy

import pytest
import torch
from torch import nn

from mfu_monitor import Monitor
from tests.support.features import needs_to_watch_compiled
from tests.support.helpers import PEAKS, monitored

WAYS = {
    "assignment": lambda layer, trained: setattr(layer.weight, "requires_grad", trained),
    "method": lambda layer, trained: layer.weight.requires_grad_(trained),
    "module": lambda layer, trained: layer.requires_grad_(trained),
    "class": lambda layer, trained: nn.Parameter.requires_grad_(layer.weight, trained),
}


class Traced(nn.Parameter):
    """As the weights of bitsandbytes are."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class Wrapped(torch.Tensor):
    """`nn.Parameter` hands such a tensor back in its own class, as it does a DTensor."""


@pytest.mark.parametrize(
    ("way", "kind"),
    [*((way, nn.Parameter) for way in WAYS), ("assignment", Traced), ("method", Traced), ("method", Wrapped)],
)
def test_one_weight_of_many_shows_in_the_next_step_although_the_graph_keeps_its_size(way, kind):
    net = nn.Sequential(*(nn.Conv1d(2, 2, 1, bias=False) for _ in range(40)))
    values = net[20].weight.data
    net[20].weight = nn.Parameter(values.as_subclass(Wrapped)) if kind is Wrapped else kind(values)

    def batches():
        for step in range(16):
            if step % 4 == 0:
                WAYS[way](net[20], step % 8 == 0)
            yield torch.ones(1, 2, 5)

    rows, _ = monitored(net, batches(), lambda x: net(x).sum().backward())
    product = 2 * 2 * 2 * 5
    trained = (3 * 40 - 1) * product  # the first layer's input needs no gradient
    assert rows.values("perf/step_flops") == ([trained] * 4 + [trained - product] * 4) * 2


def test_parameters_behave_as_before_and_are_torchs_own_afterwards():
    net, before = nn.Linear(2, 2), dict(vars(nn.Parameter))
    first, second = Monitor(net, **PEAKS).__enter__(), Monitor(net, **PEAKS).__enter__()
    first.close()
    assert net.weight.requires_grad_(False) is net.weight and not copy.deepcopy(net).weight.requires_grad
    with pytest.raises(RuntimeError, match="floating point"):
        nn.Parameter(torch.ones(1, dtype=torch.int8), requires_grad=False).requires_grad = True
    second.close()
    assert dict(vars(nn.Parameter)) == before


@needs_to_watch_compiled
@pytest.mark.parametrize("kind", [nn.Parameter, Traced])
@pytest.mark.parametrize("freezes", [False, True])
def test_compiled_code_that_reads_or_sets_the_flag_gets_the_same_graphs(kind, freezes):
    def graphs(is_monitored):
        torch.compiler.reset()
        net, seen = nn.Linear(2, 2), []
        net.weight = kind(net.weight.data)

        @torch.compile(backend=lambda graph, _: seen.append(len(graph.graph.nodes)) or graph)
        def step(x):
            y = x @ net.weight
            if freezes:
                net.weight.requires_grad = False
                net.weight.requires_grad_(True)
            return y.sin() if net.weight.requires_grad else y

        batches = [torch.ones(1, 2)] * 4
        if is_monitored:
            monitored(net, batches, step)
        else:
            list(map(step, batches))
        return seen

    try:
        plain = graphs(False)
    except torch._dynamo.exc.InternalTorchDynamoError:
        pytest.skip("this torch cannot compile the step without a monitor either")
    assert graphs(True) == plain != []
