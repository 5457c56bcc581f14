import copy
import random
import sys

import pytest
import torch
from torch import nn

from mfu_monitor import MFUCallback, MonitorWarning, count_flops
from mfu_monitor.workloads.demo import LanguageModel
from models import zoo
from tests.support.helpers import FLOPS_PER_TOKEN, PEAKS, Tiny, fit, ids, monitored, tiny_net

ESTIMATORS = ["operators", "thop", "fvcore"]


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_one_linear_layer(estimator):
    count = count_flops(
        nn.Linear(100, 50, bias=False), torch.randn(8, 100), estimator=estimator, backward=False
    )
    assert count.total == count.forward == 80_000
    assert ("approximate" in count.source) == (estimator != "operators")


def test_the_breakdown_and_its_text():
    net = nn.Sequential(nn.Conv1d(2, 4, 1), nn.Sequential(nn.Linear(5, 7)))
    count = count_flops(net, torch.randn(3, 2, 5))
    convolution, linear = 2 * 3 * 5 * 2 * 4, 2 * 3 * 4 * 5 * 7
    assert count.by_module == {
        "": 2 * convolution + 3 * linear,
        "0": 2 * convolution,
        "1": 3 * linear,
        "1.0": 3 * linear,
    }
    assert count.by_operator["aten::convolution_backward"] == convolution
    assert int(count) == 3000 and str(count).startswith("3,000 FLOPs")


def test_a_lightning_module_is_counted_by_its_training_step():
    assert count_flops(Tiny(), ids()).total == 32 * FLOPS_PER_TOKEN


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("convert", [torch.jit.script, lambda net: torch.jit.trace(net, torch.ones(3, 5))])
def test_torchscript(convert):
    net = convert(nn.Sequential(nn.Linear(5, 7)))
    weight = next(net.parameters())
    assert count_flops(net, torch.ones(3, 5)).total == 2 * 2 * 3 * 5 * 7
    assert next(net.parameters()) is weight and weight.grad is None


def test_lazy_modules():
    net = nn.LazyLinear(7)
    with pytest.raises(ValueError, match="lazy modules"):
        count_flops(net, torch.ones(3, 5))
    assert monitored(net, [torch.ones(3, 5)] * 3, net)[0].values("perf/step_flops") == [2 * 3 * 5 * 7] * 3


class Fragile(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.BatchNorm1d(4).eval()
        )
        self.calls = 0
        self.fails_without_grad = False

    def forward(self, x):
        self.calls += 1
        y = self.layers(x) * random.random()
        if self.fails_without_grad and not torch.is_grad_enabled():
            raise RuntimeError("not in this mode")
        return y


def everything(model):
    hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()]
    gradients = [p.grad for p in model.parameters()]
    modes = [m.training for m in model.modules()]
    return copy.deepcopy(
        (model.state_dict(), hooks, gradients, modes, model.calls, torch.get_rng_state(), random.getstate())
    )


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("fails", [False, True])
def test_counting_leaves_the_model_untouched(estimator, fails):
    model = Fragile()
    x = torch.randn(8, 4)
    model(x).sum().backward()
    model.fails_without_grad = fails
    before = everything(model)
    if fails and estimator != "operators":
        with pytest.raises(ValueError, match="not in this mode"):
            count_flops(model, x, estimator=estimator)
    else:
        assert count_flops(model, x, estimator=estimator).forward >= 2 * 8 * 16
    torch.testing.assert_close(everything(model), before, rtol=0, atol=0)
    Fragile().load_state_dict(model.state_dict(), strict=True)


@pytest.mark.parametrize("estimator", ["thop", "fvcore"])
def test_a_peer_in_the_callback_changes_no_weight(estimator):
    def run(name):
        torch.manual_seed(0)
        module = Tiny()
        callback = MFUCallback(estimator=name, **PEAKS)
        return fit(callback, module, [ids()] * 3), callback.summary(), module.state_dict()

    rows, summary, weights = run(estimator)
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN] * 3
    assert f"approximate: {estimator}" in summary.flops_source
    torch.testing.assert_close(weights, run("auto")[2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("estimator", "name", "skipped"), [("thop", "gpt2", "Conv1D"), ("fvcore", "vit", "scaled_dot_product")]
)
def test_peers_name_what_they_skipped(estimator, name, skipped):
    with pytest.warns(MonitorWarning, match=skipped):
        count = count_flops(*zoo.build(name), estimator=estimator)
    assert any(skipped in gap for gap in count.missing)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_peers_count_is_never_called_complete(estimator):
    count = count_flops(torch.nn.Linear(8, 16), torch.ones(2, 8), estimator=estimator)
    assert not count.missing and count.complete == (not count.approximate) == (estimator == "operators")


def test_a_missing_peer_names_the_extra_at_construction(monkeypatch):
    monkeypatch.setitem(sys.modules, "thop", None)
    with pytest.raises(ModuleNotFoundError, match=r"mfu-monitor\[counters\]"):
        MFUCallback(estimator="thop")


@pytest.fixture
def broken_watcher(monkeypatch):
    monkeypatch.setattr("mfu_monitor.flops.watching.watcher.internals.bind", None)


def test_auto_falls_back_to_thop(broken_watcher):
    net = tiny_net()
    with pytest.warns(MonitorWarning, match='estimator="thop" takes over') as caught:
        rows, _ = monitored(net, [ids()] * 4, lambda batch: net(batch).sum().backward())
    assert len(caught) == 1 and rows.steps("perf/mfu") == [1, 2, 3] and not rows.values("perf/total_flops")
    assert rows.values("perf/step_flops") == [32 * FLOPS_PER_TOKEN] * 3


def test_auto_falls_back_to_the_config_first(broken_watcher):
    model, batch = zoo.build("llama_gqa")
    with pytest.warns(MonitorWarning, match='estimator="formula" takes over'):
        rows = fit(MFUCallback(**PEAKS), LanguageModel(model), [batch] * 2)
    assert rows.values("perf/step_flops") == pytest.approx([207_618_048] * 2, rel=1e-3)


@pytest.mark.parametrize(
    "name", ["gpt2", "mixtral", "bert", "gemma2_sliding_window", "deepseek_latent_attention"]
)
def test_the_formula_agrees_with_the_operators(name):
    model, batch = zoo.build(name)
    by_operators = count_flops(model, batch).by_attention
    assert count_flops(model, batch, estimator="formula").by_attention == pytest.approx(
        by_operators, rel=1e-3
    )
    rows = fit(MFUCallback(estimator="formula", **PEAKS), LanguageModel(model), [batch])
    assert rows.values("perf/step_flops") == pytest.approx([zoo.reference_flops(name)], rel=1e-3)


@pytest.mark.parametrize(("name", "reason"), [("llama_lora", "frozen"), ("t5", "t5"), ("lstm", "config")])
def test_the_formula_is_refused_where_it_would_be_wrong(name, reason):
    model, batch = zoo.build(name)
    with pytest.warns(MonitorWarning, match=reason):
        rows = fit(MFUCallback(estimator="formula", **PEAKS), LanguageModel(model), [batch] * 2)
    assert len(rows.steps()) == 2 and not rows.values("perf/mfu")


@pytest.mark.parametrize("surgery", ["fewer layers", "another head", "a second head", "untied"])
def test_the_formula_is_refused_for_a_model_that_has_left_its_config(surgery):
    model, batch = zoo.build("gpt2")
    width, vocab = model.config.n_embd, model.config.vocab_size
    if surgery == "fewer layers":
        del model.transformer.h[1:]
    else:
        head = nn.Linear(width, 3 if surgery == "another head" else vocab, bias=False)
        setattr(model, "second" if surgery == "a second head" else "lm_head", head)
    if surgery == "untied":
        counted = count_flops(model, batch, estimator="formula")
        assert counted.total == pytest.approx(zoo.reference_flops("gpt2"), rel=1e-3)
    else:
        with pytest.raises(ValueError, match=r"config describes [\d,]+ parameters, but the model has"):
            count_flops(model, batch, estimator="formula")
