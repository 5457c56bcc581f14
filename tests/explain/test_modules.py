"""Time, FLOPs and bytes by module, and the ceiling: in real runs, and in traces whose times are made up."""

import gc
import json
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from mfu_monitor import MFUCallback, Monitor
from mfu_monitor.explain import explainer, modules
from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.attribution import attribute
from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Capture, Recording
from mfu_monitor.explain.profile import profile_of, time_spent
from mfu_monitor.explain.recorder import Recorder
from mfu_monitor.explain.trace import Trace
from mfu_monitor.explain.traffic import bytes_moved
from mfu_monitor.schema.records import Work
from mfu_monitor.torch_compat.internals import graphs_compiled
from tests.support.helpers import PEAKS, Tiny, fit, ids, python, read_log

pytestmark = pytest.mark.filterwarnings("ignore::mfu_monitor.safety.warn_once.MonitorWarning")

CPU = torch.device("cpu")
ROWS, WIDTH, BLOCKS, CLASSES = 256, 128, 3, 96
MIX = 2 * ROWS * WIDTH * WIDTH  # the FLOPs of one product
MLP = 2 * 2 * MIX
HEAD = 2 * ROWS * WIDTH * CLASSES


@pytest.fixture(autouse=True)
def _rows_that_do_not_depend_on_time(monkeypatch):
    monkeypatch.setattr(explainer.gc, "collect", lambda *_: 0)  # slow among all that the suite has imported
    for name, value in {"MAX_ROWS": 99, "_WORTH_A_ROW": 0, "_WORTH_SPLITTING": 0}.items():
        monkeypatch.setattr(modules, name, value)


@pytest.fixture
def none_is_odd(monkeypatch):
    monkeypatch.setattr(modules, "_ODD", 1e9)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH))

    def forward(self, x):
        return x + self.mlp(self.mix(x))


class Net(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(BLOCKS))
        self.head = nn.Linear(WIDTH, CLASSES)
        self.call = call

    def forward(self, x):
        for block in self.layers:
            x = self.call(block, x)
        return self.head(x)


def rows_of(model, forward=None):
    batch = torch.randn(ROWS, WIDTH, device=next(model.parameters()).device, requires_grad=True)
    # The update of small weights alone is so short that it counts as the host's time.
    large, its_gradient = batch.new_zeros(2**18), batch.new_zeros(2**18)
    optimizer = torch.optim.SGD([*model.parameters(), large])
    with Monitor(model, explain=True, **PEAKS) as monitor:
        for _ in range(11):
            with monitor.step(batch):
                (forward or model)(batch).square().mean().backward()
                large.grad = its_gradient
                optimizer.step()
                optimizer.zero_grad()
    explanation = monitor.summary().explanation
    assert sum(row.seconds for row in explanation.modules) <= 1.000001 * explanation.step_time_s
    return {row.name: row for row in explanation.modules}


def flops_of(rows):
    return {name: round(row.flops) for name, row in rows.items() if row.flops}


def test_two_models_in_a_list_are_not_folded_as_repeats(none_is_odd):
    net, critic = Net(), nn.Sequential(nn.Linear(CLASSES, 64), nn.ReLU())
    rows = flops_of(rows_of(nn.ModuleList([net, critic]), lambda x: critic(net(x))))
    assert rows["Net.head"] == 3 * HEAD and rows["Net.layers.*.mlp"] == 3 * BLOCKS * MLP
    of_critic = [flops for name, flops in rows.items() if name.startswith("Sequential")]
    assert of_critic == [3 * 2 * ROWS * CLASSES * 64]


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_forward_and_backward_are_sorted_by_module(none_is_odd, device):
    rows = rows_of(Net().to(device))
    # Backward has two products for each of forward's.
    expected = {"layers.*.mix": 3 * BLOCKS * MIX, "layers.*.mlp": 3 * BLOCKS * MLP, "head": 3 * HEAD}
    assert flops_of(rows) == expected
    mlp = rows["layers.*.mlp"]
    assert mlp.count == BLOCKS and mlp.forward_s > 0 and mlp.backward_s > 0 and mlp.recompute_s == 0
    assert rows["(optimizer)"].update_s > 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_its_modules(none_is_odd, reentrant, device):
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        rows = rows_of(Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant)).to(device))
    expected = {"layers.*.mix": 4 * BLOCKS * MIX, "layers.*.mlp": 4 * BLOCKS * MLP, "head": 3 * HEAD}
    assert flops_of(rows) == expected
    assert rows["layers.*.mlp"].recompute_s > 0 and rows["head"].recompute_s == 0


def test_a_compiled_block_is_one_row_and_is_not_compiled_again(none_is_odd):
    torch.compiler.reset()
    model, before = Net(), graphs_compiled()
    for block in model.layers[:2]:
        block.compile(backend="aot_eager", fullgraph=True)
    model.layers[2] = torch.compile(model.layers[2], backend="aot_eager", fullgraph=True)
    head = torch.compile(lambda x: x.sin(), backend="aot_eager", fullgraph=True)
    rows = rows_of(model, lambda x: head(model(x)))
    assert graphs_compiled() == before + 2
    assert flops_of(rows) == {"layers.*": 3 * BLOCKS * (MIX + MLP), "head": 3 * HEAD}
    assert "<lambda>()" in rows


def test_other_models_are_named_by_their_class(none_is_odd):
    student, teachers = nn.Linear(WIDTH, WIDTH), [Block().requires_grad_(False) for _ in range(2)]
    rows = rows_of(student, lambda x: student(x) - sum(teacher(x.detach()) for teacher in teachers))
    by_root = {}
    for name, flops in flops_of(rows).items():
        root = name.split(".")[0].removesuffix(" itself")
        by_root[root] = by_root.get(root, 0) + flops
    assert by_root == {"Linear": 3 * MIX, "Block": MIX + MLP, "Block#2": MIX + MLP}


def test_any_name_stays_text():
    model = nn.Sequential(OrderedDict({'a"\\\x1b[2J (b)': nn.Linear(WIDTH, WIDTH)}))
    assert flops_of(rows_of(model)) == {"a???[2J (b)": 3 * MIX}


def test_lightning():
    callback = MFUCallback(explain=True, **PEAKS)
    model = Tiny()
    fit(callback, model, [ids(64, 32)] * 10)
    (head,) = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    rows = {row.name: row for row in callback.summary().explanation.modules}
    assert flops_of(rows) == {head: 6 * 64 * 32 * 16 * 50}


_SCRIPT = """
import torch
from torch import nn

model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(2)))
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.randn(14, 256, 256):
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_the_launcher(tmp_path):
    (tmp_path / "train.py").write_text(_SCRIPT)
    options = "--explain", "--run-log", "run.jsonl", "--peak-tflops", "1", "--mamf-tflops", "1"
    done = python("-m", "mfu_monitor", "run", *options, "train.py", timeout=120)
    assert done.returncode == 0, done.stderr
    (record,) = [line for line in read_log("run.jsonl") if "waterfall" in line]
    # The first layer's input needs no gradient.
    found = {row["name"]: round(row["flops"]) for row in record["modules"] if row["flops"]}
    assert found == {"*": 5 * 2 * 256**3}


def test_the_ranges_are_no_operators_and_leave_nothing_behind():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.namespace)
            return operator(*args, **(kwargs or {}))

    seen, model = [], Net()
    code, callbacks = nn.Module._call_impl.__code__, list(gc.callbacks)
    recorder = Recorder(CPU, model)
    with Seen():
        model(torch.ones(1, WIDTH))
    with pytest.raises(RuntimeError):
        model(torch.ones(1))
    assert "module layers.2.mlp.0 (Linear)" in recorder.finish() and set(seen) == {"aten"}
    rows_of(model)
    assert nn.Module._call_impl.__code__ is code and gc.callbacks == callbacks


def test_another_profiler_may_start_inside_a_module():
    theirs = torch.profiler.profile()
    model = Net(lambda block, x: theirs.start() or x if block is model.layers[1] else block(x))
    recorder = Recorder(CPU, model)
    model(torch.ones(1, WIDTH))
    theirs.stop()
    names = [event.name for event in theirs.events()]
    assert recorder.displaced and names.count("aten::linear") == 4
    assert not any("mfu_monitor" in name for name in names)


def test_a_recording_that_begins_in_compiled_code_compiles_nothing_more():
    torch.compiler.reset()
    model, recorders = Block(), []

    @torch.compiler.disable
    def begin(wanted):
        if wanted:
            recorders.append(Recorder(CPU, model))

    step = torch.compile(lambda x, wanted: begin(wanted) or model(x), backend="eager")
    step(torch.ones(1, WIDTH), [])
    before = graphs_compiled()
    step(torch.ones(1, WIDTH), [True])
    recorders[0].discard()
    assert graphs_compiled() == before


def _size(*tensors):
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


_A, _IMAGE, _FILTER = torch.ones(6, 10), torch.ones(2, 3, 9, 9), torch.ones(5, 3, 3, 3)
_HEADS = [torch.ones(2, 3, 8, 16) for _ in range(3)]


@pytest.mark.parametrize(
    ("name", "call", "inputs"),
    [
        ("mul", torch.mul, (_A.bfloat16(), torch.ones(4, 1, 10))),
        ("add", torch.add, (_A, torch.ones(10).expand(6, 10))),
        ("add_", torch.Tensor.add_, (_A.clone(), _A)),
        ("gt", torch.gt, (_A, _A.clone())),
        ("sum", lambda a: a.sum(0), (_A,)),
        ("_softmax", lambda a: a.softmax(1), (_A,)),
        ("copy_", lambda a: a.bfloat16(), (_A,)),
        ("addmm", torch.addmm, (torch.ones(7), _A, torch.ones(10, 7))),
        ("bmm", torch.bmm, (torch.ones(3, 4, 5), torch.ones(3, 5, 6))),
        ("convolution", lambda a, b: torch.conv2d(a, b, stride=2, padding=1), (_IMAGE, _FILTER)),
        ("_scaled_dot_product_flash_attention_for_cpu", nn.functional.scaled_dot_product_attention, _HEADS),
    ],
)
def test_bytes_are_those_of_the_inputs_and_the_result(name, call, inputs):
    recorder = Recorder(CPU)
    result = call(*inputs)
    trace = Trace(recorder.finish(), Recording(device_type="cpu", weights=(1.0,)))
    operator = next(found for found in trace.operators if found.name == f"aten::{name}")
    assert bytes_moved(operator) == _size(*inputs, result)


class MadeUp:
    """A GPU's trace of three steps, in which the host launches each kernel just as the one before has ended."""

    def __init__(self):
        self.events, self.now = [], 0.0

    def event(self, category, name, start, **args):
        self.events.append(
            {
                "ph": "X",
                "cat": category,
                "name": name,
                "ts": start,
                "dur": self.now - start,
                "tid": 1,
                "args": args,
            }
        )

    def call(self, module, name, shapes, us, wait_us=0):
        start, identity = self.now, len(self.events) + 1
        self.now += wait_us + us
        inputs = {
            "Input Dims": shapes,
            "Input type": ["c10::BFloat16"] * len(shapes),
            "External id": identity,
        }
        self.event("user_annotation", f"mfu_monitor: module {module}", start)
        self.event("cpu_op", name, start + wait_us, **inputs)
        self.event("kernel", "kernel", start + wait_us, **{"External id": identity})

    def explain(self, calls, step_us, flops, gb_per_s=1000.0, masked_out_flops=0.0, last=None, **work):
        for step in (calls, calls, last or calls):
            self.event("user_annotation", BATCH_START, self.now - 0.001)
            for call in step:
                self.call(*call)
            self.event("user_annotation", BATCH_END, self.now - 0.003)
            self.event("user_annotation", STEP_END, self.now - 0.002)
        recording = Recording(
            device_type="cuda", weights=(0.0, 0.5, 0.5), flops=flops, masked_out_flops=masked_out_flops
        )
        trace = Trace(json.dumps({"traceEvents": self.events}), recording)
        spent = list(time_spent(trace))
        # The device has a peak of 100 TFLOP/s, and a MAMF of 80.
        step = Work(
            **{"flops": flops, "peak_s": flops / 100e12, "mamf_s": flops / 80e12, "seconds": step_us / 1e6}
            | work
        )
        capture = Capture(recording=recording, retimings={}, steady=(step,), peak_gb_per_s=gb_per_s)
        return analyse(profile_of(trace, spent), capture, attribute(trace, spent))


# 2 GFLOP on 6 MB, which is 25 us at MAMF and 6 us at 1 TB/s; and 20 MFLOP on 2.04 MB, which is 2.04 us.
SQUARE = "square", "aten::mm", [[1000, 1000], [1000, 1000]], 40
THIN = "thin", "aten::mm", [[1000, 1000], [1000, 10]], 4
GELU = "gelu", "aten::gelu", [[1000, 1000]], 6
LATE = "late", "aten::gelu", [[1000, 1000]], 6, 44
FLOPS = 2e9 + 2e7


def test_limits_and_the_ceiling():
    explanation = MadeUp().explain([SQUARE, THIN, GELU, LATE], 100, FLOPS)
    found = {row.name: (row.seconds * 1e6, row.flops, row.bytes_moved) for row in explanation.modules}
    expected = {"late": (50, 0, 4e6), "square": (40, 2e9, 6e6), "gelu": (6, 0, 4e6), "thin": (4, 2e7, 2.04e6)}
    assert found == {name: pytest.approx(figures) for name, figures in expected.items()}
    assert [row.limit for row in explanation.modules] == ["host", "compute", "memory", "memory"]
    assert [row.limit for row in explanation.matmuls] == ["compute", "memory"]
    assert explanation.roofline.ceiling_mfu == pytest.approx(20.2 / (25 + 2.04))
    assert "Ceiling: 74.7% MFU, or 27.04 us a step" in str(explanation)


def test_idle_time_that_only_the_profiler_caused_limits_nothing():
    explanation = MadeUp().explain([SQUARE, LATE], 47, 2e9)
    late = explanation.modules[1]
    assert (late.limit, late.idle_s) == ("memory", pytest.approx(1e-6))


def test_the_ceiling_is_never_below_what_was_measured():
    beats_mamf = (*SQUARE[:3], 21)
    assert MadeUp().explain([beats_mamf, GELU], 27, 2e9).roofline.ceiling_mfu == pytest.approx(20 / 21)


def test_the_ceiling_skips_masked_pairs():
    roofline = MadeUp().explain([SQUARE], 40, 2e9, masked_out_flops=4e8).roofline
    assert roofline.ceiling_step_time_s == pytest.approx(1.6e9 / 80e12)


def test_what_is_not_known_is_said():
    explanation = MadeUp().explain([SQUARE, THIN, LATE], 94, FLOPS, gb_per_s=None)
    assert [row.limit for row in explanation.modules] == ["host", None, None]
    assert explanation.roofline.ceiling_mfu == pytest.approx(0.8) and "peak_gb_per_s=" in str(explanation)
    for work in ({"peak_s": float("nan")}, {"incomplete": 1.0}):
        explanation = MadeUp().explain([SQUARE], 40, 2e9, **work)
        assert explanation.roofline.ceiling_mfu is None and "ceiling is not known" in str(explanation)


def test_an_odd_block_is_named():
    calls = [(f"layers.{index}.mlp (MLP)", *SQUARE[1:3], 120 if index == 2 else 40) for index in range(5)]
    explanation = MadeUp().explain(calls, 280, 1e10)
    found = [(row.name, row.count, row.times_usual) for row in explanation.modules]
    assert found == [("layers.*.mlp", 4, None), ("layers.2.mlp", 1, pytest.approx(3))]
    assert "layers.2.mlp takes 3.0 times as long" in str(explanation)


def test_a_block_that_is_slow_once_is_not_odd():
    calls = [(f"layers.{index}", *SQUARE[1:]) for index in range(5)]
    explanation = MadeUp().explain(calls, 400, 1e10, last=[*calls[:4], (*calls[4], 400)])
    assert [row.name for row in explanation.modules] == ["layers.*"]


def test_only_blocks_of_one_class_are_folded():
    kinds = "Scan", "Scan", "Attention", "Scan"
    calls = [(f"layers.{index} ({kind})", *SQUARE[1:]) for index, kind in enumerate(kinds)]
    assert [row.name for row in MadeUp().explain(calls, 160, 8e9).modules] == ["layers.*(Scan)", "layers.2"]


def test_a_block_of_many_small_parts_stays_whole(monkeypatch):
    monkeypatch.setattr(modules, "MAX_ROWS", 3)
    calls = [(f"blocks.{index}.{part}", *SQUARE[1:]) for index in range(2) for part in "abcdef"]
    assert [row.name for row in MadeUp().explain(calls, 480, 24e9).modules] == ["blocks.*"]
