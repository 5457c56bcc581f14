"""Each private torch API in torch_compat does what we take it to do."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_monitor.torch_compat import autograd, call_stack, dynamo, internals, modes
from mfu_monitor.torch_compat.dispatch import Operator, PassiveMode
from mfu_monitor.torch_compat.patching import Patches
from tests.support.features import Orthogonalising

aten = torch.ops.aten


class Notes(PassiveMode):
    def __init__(self, look):
        super().__init__()
        self.look = look
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if internals.operator_name(func) == "aten::mm":
            self.seen.append(self.look())
        return func(*args, **kwargs or {})


def test_operators_are_named_and_bound():
    x = torch.ones(2)
    assert internals.operator_name(aten.mm) == internals.operator_name(aten.mm.out) == "aten::mm"
    assert internals.operator_name(torch.ops.higher_order.cond) == "higher_order::cond"
    assert internals.bind(aten.add.Tensor, (x, 2), {"alpha": 3}) == {"self": x, "other": 2, "alpha": 3}
    assert internals.written_tensors(aten.add_.Tensor, (x, x + 1), {}) == [x]
    matmul, mm = Operator(aten.matmul.default, "aten::matmul"), Operator(aten.mm.default, "aten::mm")
    assert matmul.is_composite((x, x), {}) and not mm.is_composite((x, x), {})
    assert matmul.run((x, x), {}, inside=Notes(None)) == 2
    assert internals.stored_values(torch.eye(3).to_sparse()) == 3


def test_only_real_subclasses_dispatch_themselves():
    jagged = type(torch.nested.nested_tensor([torch.ones(1, 2)], layout=torch.jagged))
    kinds = (torch.Tensor, nn.Parameter, internals.FakeTensor, jagged)
    assert [internals.dispatches_itself(kind) for kind in kinds] == [False, False, False, True]


def test_phases_and_modules_are_read_off_the_stack():
    layer = nn.Linear(2, 2, bias=False)
    with Notes(lambda: (call_stack.current_phase(), call_stack.current_module() is layer)) as notes:
        checkpoint(layer, torch.ones(1, 2, requires_grad=True), use_reentrant=True).sum().backward()
        Orthogonalising(layer.parameters()).step()
    assert notes.seen[:4] == [
        ("forward", True),
        ("recompute", True),
        ("backward", False),
        ("backward", False),
    ]
    assert set(notes.seen[4:]) == {("optimizer", False)}


def test_a_node_has_the_number_that_was_next_when_it_was_made():
    number = autograd.next_node_number()
    passes = []
    y = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
    with Patches() as patches, Notes(lambda: autograd.node_number(autograd.running_node())) as notes:
        autograd.on_backward(patches, passes.append)
        y.backward()
    assert autograd.output_shapes(y.grad_fn) == [(1, 1)]
    assert notes.seen == [number]
    assert passes == [((y,), (), False, True)]
    assert internals.storage_ids(y) == internals.storage_ids(y[0]) != internals.storage_ids(y + 1)


def test_compiled_calls_are_heard_and_still_compiled():
    def double(x):
        return x * 2

    def hear(call):
        events.append((call.function, call.args, call.hides_kernels))
        call.on_exit(lambda: events.append("left"))

    events = []
    x = torch.ones(1)
    graphs = internals.graphs_compiled()
    with Patches() as patches:
        dynamo.on_compiled_call(patches, hear)
        modes.attach(Notes(None), patches)
        torch.compile(double, backend="aot_eager")(x)
    assert events == [(double, (x,), False), "left"] and internals.graphs_compiled() == graphs + 1


def test_cuda_graphs_are_known_to_hide_kernels():
    heard = []
    with Patches() as patches:
        dynamo.on_compiled_call(patches, heard.append)
        torch.compile(lambda: None, mode="reduce-overhead")()
    assert heard[0].hides_kernels
    layer = nn.Linear(1, 1)
    assert dynamo.unwrap_compiled(torch.compile(layer)) is layer
