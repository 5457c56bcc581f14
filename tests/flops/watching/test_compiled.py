import copy
import functools
import random

import lightning
import pytest
import torch
import torchmetrics
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from mfu_monitor import MFUCallback, Monitor, MonitorWarning, count_flops
from mfu_monitor.torch_compat import dynamo
from mfu_monitor.workloads.gpt import GPT, GPTConfig
from models import zoo
from tests.support.features import WATCHES_COMPILED, needs_to_watch_compiled
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, Tiny, fit, ids, monitored


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Backend:
    """Compiles with AOTAutograd, and counts its graphs and their runs."""

    def __init__(self):
        self.graphs = self.runs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        compiled = aot_eager(graph, inputs)

        def run(*args):
            self.runs += 1
            return compiled(*args)

        return run


WIDTH, LENGTH, ROWS = 64, 128, 2
GPT_FLOPS = ROWS * LENGTH * (6 * (12 * WIDTH**2 + 256 * WIDTH) + 12 * WIDTH * LENGTH)
MASKED_OUT = ROWS * 12 * WIDTH * LENGTH * (LENGTH - 1) // 2


def small_gpt(device="cpu", checkpointed=False):
    torch.manual_seed(0)
    model = GPT(GPTConfig(layers=1, width=WIDTH, heads=2, vocab=256, context=LENGTH)).to(device)
    if checkpointed:
        model.blocks[0] = Checkpointed(model.blocks[0])
    batch = torch.randint(256, (ROWS, LENGTH), device=device)
    return model, {"input_ids": batch, "labels": batch}


class Checkpointed(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=False)


def whole(model, **options):
    return torch.compile(model, **options)


def per_block(model, **options):
    for block in model.blocks:
        getattr(block, "block", block).compile(**options)
    return model


def forward_only(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model


def free_function(model, **options):
    return torch.compile(lambda **batch: model(**batch), **options)


def train(model, call, batch, steps=5, watch=True, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    device = next(model.parameters()).device.type

    def step(batch):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            output = call(**batch)
        getattr(output, "loss", output).backward()
        optimizer.step()
        optimizer.zero_grad()

    if watch:
        return monitored(model, [batch] * steps, step, **options)
    for _ in range(steps):
        step(batch)


@pytest.mark.parametrize(
    ("wrap", "checkpointed"),
    [
        (whole, False),
        (whole, True),
        (per_block, False),
        (per_block, True),
        (forward_only, False),
        (free_function, False),
    ],
)
def test_the_count_is_the_eager_one_and_the_graphs_run_as_without_us(wrap, checkpointed):
    def run(watch):
        torch.compiler.reset()
        model, batch = small_gpt(checkpointed=checkpointed)
        backend = Backend()
        result = train(model, wrap(model, backend=backend, fullgraph=True), batch, watch=watch)
        return result, (backend.graphs, backend.runs, model.state_dict(), torch.get_rng_state())

    (rows, summary), state = run(True)
    torch.testing.assert_close(state, run(False)[1], rtol=0, atol=0)
    assert rows.values("perf/step_flops") == [GPT_FLOPS] * 5
    assert (summary.hfu > summary.mfu) == checkpointed and summary.warnings == ()
    assert summary.mfu_by_attention["masked"] / summary.mfu == pytest.approx(1 - MASKED_OUT / GPT_FLOPS)
    # The step that compiles does not show what the compiler recomputes, so one more may be watched.
    assert "replayed" in summary.flops_source and summary.steady_steps >= (2 if checkpointed else 3)


def test_the_default_compiler():
    model = nn.Sequential(nn.Linear(16, 32, bias=False), nn.Linear(32, 8, bias=False))
    compiled = torch.compile(model)
    gradient = torch.ones(4, 8)
    rows, summary = monitored(model, [torch.randn(4, 16)] * 4, lambda x: compiled(x).backward(gradient))
    assert (
        rows.values("perf/step_flops") == [2 * 4 * (2 * 16 * 32 + 3 * 32 * 8)] * 4 and summary.warnings == ()
    )


@pytest.mark.parametrize(
    "name",
    ["llama_padded", "llama_checkpointed", "llama_checkpointed_reentrant", "llama_lora", "resnet", "mixtral"],
)
def test_hugging_face_models(name):
    model, batch = zoo.build(name)
    eager = count_flops(model, batch).by_attention
    try:
        rows, summary = train(model, torch.compile(model, backend="eager"), batch, steps=3)
    except torch._dynamo.exc.TorchRuntimeError as error:
        if "_grouped_mm" not in str(error):
            raise
        pytest.skip("this transformers' experts do not compile in fp32, with or without a monitor")
    assert rows.values("perf/step_flops") == pytest.approx([zoo.reference_flops(name)] * 3, rel=1e-3)
    # Without a grouped matmul, routing reads values. Only watching or the formula can count that.
    assert summary.warnings == () or (name == "mixtral" and not WATCHES_COMPILED)
    assert summary.mfu_by_attention.get("masked", 0) / summary.mfu in (
        0,
        pytest.approx(eager["masked"] / eager["full"]),
    )


def test_a_compiled_call_whose_output_is_detached_has_no_backward():
    generator, critic = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    compiled = torch.compile(generator, backend="aot_eager")
    step = lambda x: critic(compiled(x).detach()).sum().backward()  # noqa: E731
    rows, _ = monitored(nn.ModuleList([generator, critic]), [torch.randn(4, 8)] * 3, step)
    assert rows.values("perf/step_flops") == [3 * 2 * 4 * 8 * 8] * 3


@needs_to_watch_compiled
def test_a_step_that_is_compiled_with_its_backward_and_optimizer_is_not_run_twice():
    def run(watch):
        torch.compiler.reset()
        model, batch = small_gpt()
        backend = Backend()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

        @torch.compile(backend=backend)
        def step(batch):
            model(**batch).backward()
            optimizer.step()
            optimizer.zero_grad()

        flops = None
        if watch:
            with Monitor(model, **PEAKS) as monitor:
                for _ in range(4):
                    with monitor.step(batch):
                        step(batch)
            flops = monitor.metrics["perf/total_flops"], monitor.summary().steps
        else:
            for _ in range(4):
                step(batch)
        return flops, (backend.graphs, backend.runs, model.state_dict())

    flops, state = run(True)
    assert flops == (4 * GPT_FLOPS, 4)
    torch.testing.assert_close(state, run(False)[1], rtol=0, atol=0)


HISTORY = []


@functools.cache
def cached_ones(size):
    return torch.ones(size)


class Busy(Tiny):
    """A step with every side effect that a replay must not repeat."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)
        self.mean = torchmetrics.MeanMetric()
        self.seen = 0
        self.losses = []
        self.register_buffer("steps", torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.seen += 1
        self.steps += 1
        HISTORY.append(None)
        loss = (
            (self.norm(self.net(batch)) * cached_ones(50) + torch.rand(1) + random.random()).square().mean()
        )
        self.losses.append(loss.detach())
        self.mean.update(loss.detach())
        torch.compiler.disable(self.log)("loss", loss)  # Dynamo fails inside `log`, with or without us
        return loss


@pytest.mark.filterwarnings("ignore:Dynamo")
def test_a_replay_of_a_compiled_lightning_module_leaves_no_trace():
    def run(callback):
        torch.compiler.reset()
        lightning.seed_everything(0, verbose=False)
        HISTORY.clear()
        module = Busy()
        rows = fit(callback, torch.compile(module, backend="eager"), [ids()] * 3)
        state = module.state_dict(), module.seen, module.losses, module.mean.compute(), len(HISTORY)
        return rows, copy.deepcopy((*state, rows.values("loss"), torch.get_rng_state(), random.random()))

    callback = MFUCallback(**PEAKS)
    rows, state = run(callback)
    assert "replayed" in callback.summary().flops_source and type(cached_ones(50)) is torch.Tensor
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN] * 3
    torch.testing.assert_close(state, run(lightning.Callback())[1], rtol=0, atol=0)


def branching(model):
    """Reads a value in its forward, which a replay cannot."""

    def call(**batch):
        output = model(**batch)
        loss = getattr(output, "loss", output)
        return loss if loss.item() > 0 else -loss

    return torch.compile(call, backend="aot_eager")


@needs_to_watch_compiled
def test_a_loss_that_is_left_on_the_side_has_its_backward():
    net = nn.Linear(8, 8, bias=False)
    losses = []
    call = torch.compile(lambda x: losses.append(net(x).sum()), backend="aot_eager")
    rows, _ = monitored(net, [torch.randn(4, 8)] * 2, lambda x: (call(x), losses.pop().backward()))
    assert rows.values("perf/step_flops") == [2 * 2 * 4 * 8 * 8] * 2


@needs_to_watch_compiled
def test_where_a_replay_fails_the_watched_count_stands():
    model, batch = small_gpt()
    rows, summary = train(model, branching(model), batch, steps=3)
    assert rows.values("perf/step_flops") == [GPT_FLOPS] * 3 and "replayed" not in summary.flops_source


@needs_to_watch_compiled
def test_where_watching_cannot_be_trusted_either_the_count_says_so():
    model, batch = small_gpt(checkpointed=True)
    with pytest.warns(MonitorWarning, match="incomplete.*compiled code"):
        rows, _ = train(model, branching(model), batch, steps=3)
    assert rows.values("perf/flops_incomplete") == [1] * 3
    assert rows.values("perf/step_flops") == pytest.approx([GPT_FLOPS] * 3)  # without the recomputation


@needs_to_watch_compiled
def test_or_the_config_formula_takes_over(monkeypatch):
    monkeypatch.setattr(dynamo, "template_kernels_loaded", lambda: True)  # as on a GPU
    model, batch = zoo.build("llama_gqa")
    rows, summary = train(model, branching(model), batch, steps=3)
    assert rows.values("perf/step_flops") == pytest.approx([207_618_048] * 3, rel=1e-3)
    assert "formula from the llama config" in summary.flops_source


def padding_backend(graph, inputs):
    """Pads each product's sizes to multiples of 8, as Inductor does on a GPU where it finds that quicker."""

    def padded(a, b):
        a8, b8 = (nn.functional.pad(x, (0, -x.shape[-1] % 8, 0, -x.shape[-2] % 8)) for x in (a, b))
        return (a8 @ b8)[..., : a.shape[-2], : b.shape[-1]]

    for node in graph.graph.find_nodes(op="call_function", target=torch.matmul):
        node.target = padded
    graph.recompile()
    return aot_eager(graph, inputs)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stack", [(), (3,)], ids=["mm", "bmm"])
def test_the_compiler_s_padding_is_neither_model_work_nor_recomputation(device, stack):
    model = nn.ParameterList([torch.randn(*stack, 18, 50)]).to(device)
    options = {"backend": padding_backend} if device == "cpu" else {"options": {"force_shape_pad": True}}
    call = torch.compile(lambda x: torch.matmul(x, model[0]).float().mean(), **options)
    x = torch.randn(*stack, 33, 18, device=device)
    rows, summary = train(model, call, {"x": x}, steps=8)
    assert rows.values("perf/step_flops") == [4 * x.numel() * 50] * 8
    assert summary.hfu == summary.mfu and summary.warnings == ()


class Flex(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attend = attend

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.attend(q, k, v, block_mask=mask).float().square().mean()


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", ["function", "model"])
def test_flex_attention_on_the_gpu(compiled):
    document = torch.arange(LENGTH, device="cuda") // 32
    mask = create_block_mask(
        lambda b, h, q, k: document[q] == document[k], None, None, LENGTH, LENGTH, "cuda"
    )
    batch = {"x": torch.randn(ROWS, LENGTH, WIDTH, device="cuda"), "mask": mask}

    def run(watch):
        torch.manual_seed(0)
        model = Flex(torch.compile(flex_attention) if compiled == "function" else flex_attention).cuda()
        call = torch.compile(model) if compiled == "model" else model
        return train(model, call, batch, watch=watch, attention="masked"), model.state_dict()

    (rows, summary), weights = run(True)
    assert rows.values("perf/step_flops") == [ROWS * LENGTH * (4 * 3 * WIDTH**2 + 12 * WIDTH * 32)] * 5
    assert summary.warnings == () and summary.left_out == {"warm-up": 2}
    torch.testing.assert_close(weights, run(False)[1], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("wrap", "checkpointed", "options"),
    [
        (whole, False, {}),
        (whole, True, {"fullgraph": True}),
        (per_block, True, {}),
        (whole, False, {"mode": "reduce-overhead"}),
    ],
    ids=["default", "fullgraph", "per-block", "reduce-overhead"],
)
def test_inductor_on_the_gpu(wrap, checkpointed, options):
    model, batch = small_gpt("cuda", checkpointed)
    check_on_the_gpu(model, wrap(model, **options), batch, GPT_FLOPS, checkpointed)


@pytest.mark.gpu
def test_max_autotune_on_the_gpu():
    model = nn.Linear(128, 128, bias=False).cuda()
    # So that no matmul stays in sight.
    with torch._inductor.config.patch(max_autotune_gemm_backends="TRITON"):
        call = torch.compile(lambda x: model(x).float().square().mean(), mode="max-autotune")
        check_on_the_gpu(model, call, {"x": torch.randn(128, 128, device="cuda")}, 4 * 128**3, False)


def check_on_the_gpu(model, call, batch, flops, checkpointed):
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(2):  # the second monitor meets graphs that are already compiled and recorded
        rows, summary = train(model, call, batch)
        assert rows.values("perf/step_flops") == pytest.approx([flops] * 5, rel=1e-6)
        assert (summary.hfu > summary.mfu) == checkpointed and summary.warnings == ()
    assert counters["stats"]["unique_graphs"] == 1 and not counters["inductor"]["cudagraph_skips"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(model, call, batch, steps=1, watch=False)
    assert any("CompiledFunction" in event.name for event in profile.events())


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("width", [8, 6])
def test_an_output_that_the_loss_ignores_has_no_backward(used, width):
    heads = nn.ModuleList([nn.Linear(8, 8, bias=False), nn.Linear(4, width, bias=False)])
    both = torch.compile(lambda x: (heads[0](x), heads[1](x[:, :4])), backend="aot_eager")
    rows, _ = monitored(heads, [torch.randn(3, 8)] * 3, lambda x: both(x)[used].sum().backward())
    forward = [2 * 3 * 8 * 8, 2 * 3 * 4 * width]
    assert rows.values("perf/step_flops") == [sum(forward) + forward[used]] * 3
