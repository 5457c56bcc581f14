"""Our FLOP count beside four other counters, on every model of models/zoo.py.

    python benchmarks/accuracy.py [--device cuda] [NAME ...]

Each cell is the error against the zoo's independent reference. Ours is what a bare MFUCallback logs.
thop and fvcore count a forward's multiply-adds, so theirs are multiplied by 2, and by 3 for backward.
"""

import argparse
import contextlib
import importlib.util
import io
import logging
import sys
import warnings
from pathlib import Path

import lightning
import torch
from lightning.fabric.utilities.throughput import measure_flops
from torch.utils.flop_counter import FlopCounterMode

from mfu_monitor import MFUCallback
from mfu_monitor.workloads.demo import LanguageModel

sys.path.insert(0, str(Path(__file__).parents[1]))
from models import zoo


class Positional(torch.nn.Module):
    def __init__(self, model, batch):
        super().__init__()
        self.model, self.batch = model, batch
        self.names = [name for name, value in batch.items() if torch.is_tensor(value)]
        self.inputs = tuple(batch[name] for name in self.names)

    def forward(self, *inputs):
        return self.model(**self.batch | dict(zip(self.names, inputs, strict=True))).loss


def ours(model, batch, device):
    trainer = lightning.Trainer(
        accelerator=device, devices=1, barebones=True, max_epochs=1, callbacks=MFUCallback(run_log=False)
    )
    trainer.fit(LanguageModel(model), torch.utils.data.DataLoader([batch], batch_size=None))
    return float(trainer.callback_metrics["perf/step_flops"])


def flop_counter_mode(model, batch, device):
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    return counter.get_total_flops()


def lightning_measure_flops(model, batch, device):
    """On the meta device, as its documentation advises."""
    bound = Positional(model.to("meta"), batch)
    return measure_flops(bound, lambda: bound(*(t.to("meta") for t in bound.inputs)), lambda loss: loss)


def thop(model, batch, device):
    import thop

    bound = Positional(model, batch)
    return 6 * thop.profile(bound, bound.inputs, verbose=False)[0]


def fvcore(model, batch, device):
    from fvcore.nn import FlopCountAnalysis

    bound = Positional(model, batch)
    return 6 * FlopCountAnalysis(bound, bound.inputs).total()


COUNTERS = {
    "mfu-monitor": ours,
    "FlopCounterMode": flop_counter_mode,
    "measure_flops": lightning_measure_flops,
    "thop": thop,
    "fvcore": fvcore,
}


def error(counter, name, device, expected):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return counter(*zoo.build(name, device=device), device) / expected - 1
    except ModuleNotFoundError:
        raise
    except Exception:
        return None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=list(zoo.CASES))
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    names = [name for name in args.names if not name.startswith("timm") or importlib.util.find_spec("timm")]
    print(f"| model | {' | '.join(COUNTERS)} |\n|---{'|--:' * len(COUNTERS)}|")
    right = [0] * len(COUNTERS)
    for name in names:
        expected = zoo.reference_flops(name)
        errors = [error(counter, name, args.device, expected) for counter in COUNTERS.values()]
        right = [n + (e is not None and abs(e) <= 0.01) for n, e in zip(right, errors, strict=True)]
        cells = ["fails" if e is None else "0" if abs(e) < 5e-4 else f"{e:+.1%}" for e in errors]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print(f"| **within 1%, of {len(names)}** | {' | '.join(f'**{n}**' for n in right)} |")


if __name__ == "__main__":
    main()
