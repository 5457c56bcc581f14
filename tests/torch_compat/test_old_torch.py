"""The ways taken on a torch that lacks a feature. They run on every torch, with the feature hidden."""

import copy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.checkpoint import checkpoint

from mfu_monitor import MonitorWarning
from mfu_monitor.hardware.matmul import exact_precision
from mfu_monitor.timing.clock import CudaClock, EventClock, clock_for
from mfu_monitor.torch_compat import internals, modes
from mfu_monitor.torch_compat.dispatch import PassiveMode
from mfu_monitor.torch_compat.tf32 import allows_tf32
from mfu_monitor.tuning.distributed import NoCollectives
from models import zoo
from tests.support.features import WATCHES_COMPILED
from tests.support.helpers import monitored

LAYER = 2 * 4 * 8 * 8  # one matmul of a batch with a weight
STEP = 8 * LAYER  # three layers, of which the first needs no gradient for its input


@pytest.fixture(autouse=True)
def _cannot_watch_compiled(monkeypatch):
    monkeypatch.setattr(internals, "can_watch_compiled", lambda: False)
    torch.compiler.reset()
    # A new torch.compile also pins the dispatch keys that the mode had switched on. An old one does not.
    pin = torch._C._ForceDispatchKeyGuard

    def unpinned(*keys):
        return nullcontext() if sys._getframe(1).f_code.co_name == "compile_wrapper" else pin(*keys)

    if WATCHES_COMPILED:
        torch._dynamo.eval_frame.skip_code(unpinned.__code__)
        monkeypatch.setattr(torch._C, "_ForceDispatchKeyGuard", unpinned)
        for name in ("save", "restore"):  # from torch 2.14; `tuple` does nothing, and is not compiled
            monkeypatch.setattr(torch._C, f"_dynamo_{name}_local_dispatch_key_set", tuple, raising=False)


def is_watched():
    return any(isinstance(mode, PassiveMode) for mode in _get_current_dispatch_mode_stack())


class Compiler:
    """Keeps the code of each graph, and for each run, forward or backward, whether a mode was on."""

    def __init__(self):
        self.graphs = []
        self.runs = []

    def __call__(self, function):
        return torch.compile(function, backend=self.backend)

    def backend(self, graph, inputs):
        return aot_autograd(fw_compiler=self._compile)(graph, inputs)

    def _compile(self, graph, _):
        self.graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return make_boxed_func(lambda *args: (self.runs.append(is_watched()), graph(*args))[1])


class Net(nn.Module):
    def __init__(self, reads_a_value=False):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.reads_a_value = reads_a_value

    def forward(self, x):
        y = self.c(self.b(self.a(x))).sum()
        return -y if self.reads_a_value and y.item() > 1e9 else y


def module(net, compiler):
    return compiler(net)


def in_place(net, compiler):
    net.compile(backend=compiler.backend)
    return net


def function(net, compiler):
    return compiler(lambda x: net(x))


def between_eager_layers(net, compiler):
    middle = compiler(lambda x: net.b(x))
    return lambda x: net.c(middle(net.a(x))).sum()


def nested(net, compiler):
    inner = compiler(lambda x: net.c(net.b(x)))
    apart = torch.compiler.disable(lambda x: inner(x))
    return compiler(lambda x: apart(net.a(x)).sum())


def in_a_checkpoint(net, compiler, reentrant=False):
    last = compiler(lambda x: net.c(x))
    return lambda x: checkpoint(lambda y: last(net.b(y)), net.a(x), use_reentrant=reentrant).sum()


def in_a_reentrant_checkpoint(net, compiler):
    return in_a_checkpoint(net, compiler, reentrant=True)


def train(wrap, *, reads_a_value=False, whole_step=False, **options):
    """Under the monitor, after checking that graphs, their runs and the weights are as without it."""
    start = Net(reads_a_value)
    batches = [torch.randn(4, 8)] * 3
    states = []
    for watch in (False, True):
        torch.compiler.reset()
        net = copy.deepcopy(start)
        compiler = Compiler()
        call = wrap(net, compiler)
        update = torch.compiler.disable(torch.optim.SGD(net.parameters()).step)

        def step(x, call=call, update=update):
            call(x).backward()
            update()

        run = compiler(step) if whole_step else step
        result = monitored(net, batches, run, **options) if watch else [run(x) for x in batches]
        states.append((compiler.graphs, compiler.runs, [p.tolist() for p in net.parameters()]))
    assert states[0] == states[1] and len(compiler.runs) >= 6 and not any(compiler.runs)
    return result


@pytest.mark.parametrize(
    ("wrap", "recomputed"),
    [
        (module, 0),
        (function, 0),
        (between_eager_layers, 0),
        (nested, 0),
        (in_a_checkpoint, 2 * LAYER),
        (in_a_reentrant_checkpoint, 2 * LAYER),
    ],
)
def test_compiled_code_is_counted_by_a_replay_and_never_meets_the_mode(wrap, recomputed):
    rows, summary = train(wrap)
    assert rows.values("perf/step_flops") == [STEP] * 3 and summary.warnings == ()
    assert summary.hfu / summary.mfu == pytest.approx(1 + recomputed / STEP)


def test_without_a_replay_the_config_formula_takes_over():
    model, batch = zoo.build("llama_gqa")
    apart = torch.compiler.disable(lambda batch: model(**batch).loss)  # so that there is little to compile
    call = torch.compile(lambda batch: (loss := apart(batch)) * loss.item(), backend="eager")
    with pytest.warns(MonitorWarning, match='cannot watch compiled code.*estimator="formula" takes over'):
        rows, _ = monitored(model, [batch] * 2, lambda batch: call(batch).backward())
    assert rows.values("perf/step_flops") == pytest.approx([207_618_048] * 2, rel=1e-3)


@pytest.mark.parametrize("wrap", [module, in_place])
def test_and_without_a_config_thop(wrap):
    with pytest.warns(MonitorWarning, match='cannot watch compiled code.*estimator="thop" takes over'):
        rows, summary = train(wrap, reads_a_value=True)
    assert rows.values("perf/step_flops") == [9 * LAYER] * 2 and "approximate" in summary.flops_source


def test_a_step_that_is_compiled_whole_has_no_count_and_says_why():
    with pytest.warns(MonitorWarning) as caught:
        rows, _ = train(lambda net, _: net, whole_step=True)
    said = [str(warning.message) for warning in caught if warning.category is MonitorWarning]
    assert "runs backward itself" in said[0] and "flops_per_batch" in said[-1]
    assert len(rows.steps()) == 3 and not rows.values("perf/step_flops")


def test_a_side_calculation_that_cannot_be_replayed_only_leaves_the_count_incomplete():
    net = Net()
    check = torch.compile(lambda y: y.item(), backend="eager")

    def step(x):
        (loss := net(x)).backward()
        check(loss * 2)

    with pytest.warns(MonitorWarning, match="incomplete.*compiled code"):
        rows, _ = monitored(net, [torch.randn(4, 8)] * 2, step)
    assert rows.values("perf/step_flops") == [STEP] * 2 and rows.values("perf/flops_incomplete") == [1] * 2


def test_a_given_count_takes_its_dtype_from_the_autocast_around_the_call(pretend_device, clock):
    pretend_device("NVIDIA A100-SXM4-80GB")
    net = Net()
    call = torch.compile(net, backend="eager")
    step = torch.autocast("cpu", torch.bfloat16)(lambda x: (call(x), clock.advance(1)))
    rows, summary = monitored(net, [torch.randn(4, 8)] * 2, step, flops_per_batch=156e12, peak_tflops=None)
    assert rows.values("perf/mfu") == pytest.approx([0.5, 0.5]) and summary.warnings == ()


def test_two_modes_leave_together_and_come_back_in_order():
    compiler = Compiler()
    outer = NoCollectives()
    inner = NoCollectives()
    with modes.watching(outer), modes.watching(inner):
        compiler(lambda x: x.sin())(torch.ones(1, requires_grad=True)).backward()
        assert _get_current_dispatch_mode_stack() == [outer, inner]
    assert compiler.runs == [False, False] and not is_watched()


@pytest.mark.parametrize("allowed", [False, True])
def test_tf32_by_its_old_switches(monkeypatch, allowed):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(allow_tf32=allowed))
    monkeypatch.setattr(torch.backends, "cudnn", SimpleNamespace(allow_tf32=not allowed))
    assert allows_tf32("aten::mm") == allowed != allows_tf32("aten::convolution")

    before = "medium" if allowed else "highest"
    written = []
    monkeypatch.setattr(torch, "get_float32_matmul_precision", lambda: before)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", written.append)
    with exact_precision(torch.device("cuda"), "fp32" if allowed else "tf32"):
        pass
    assert written == ["highest" if allowed else "high", before]


@pytest.mark.parametrize(("version", "kind"), [("2.10.0+cu128", EventClock), ("2.11.0a0+git1", CudaClock)])
def test_the_cuda_clock_of_each_torch(monkeypatch, version, kind):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert type(clock_for(torch.device("cuda", 0))) is kind
