"""Runs torch's own operator samples with and without the monitor, and lists every result that differs in any bit.

    python benchmarks/no_harm.py --device cuda --processes 16

Each operator runs with gradients, under `no_grad` and under `inference_mode`, each with and without autocast.
So does its in-place form. It is watched and listened to, as in a run's first step, or with `--heard` only listened to.
The arguments and their version counters are compared too.
The samples need `pip install expecttest`. It ends with status 1 if anything differs.
"""

import argparse
import contextlib
import functools
import itertools
import multiprocessing
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves, tree_map_only

from mfu_monitor.batches import info_of
from mfu_monitor.flops.listening.listener import Listener
from mfu_monitor.flops.watching.step import WatchedBatch
from mfu_monitor.timing.clock import Clock

GRADIENTS = {
    "grad": torch.enable_grad,
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
}
FORWARD_MODE = {"forward_ad": forward_ad.dual_level}
# Their results are memory that was never written.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "jiterator")


def all_operators():
    from torch.testing._internal import common_methods_invocations as tables

    # Optimizers are made of the `foreach` operators.
    names = ["op_db", *(f"foreach_{kind}_op_db" for kind in ("unary", "binary", "pointwise", "other"))]
    return [op for name in names for op in getattr(tables, name) if not op.name.startswith(UNDEFINED)]


@torch.inference_mode()
def plain(tensor):
    tensor = tensor.detach()
    return tensor.to_dense() if tensor.layout != torch.strided else tensor.resolve_conj().resolve_neg()


def copy_of(tensor):
    """With the same strides, since they choose the kernel."""
    if tensor.layout != torch.strided or tensor.is_conj() or 0 in tensor.stride():
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
    return copy.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def dual(tensor):
    is_differentiable = tensor.requires_grad and tensor.layout == torch.strided
    return forward_ad.make_dual(tensor, torch.randn_like(tensor)) if is_differentiable else tensor


def call(op, args, kwargs, gradients):
    if gradients == "forward_ad":
        args, kwargs = tree_map_only(torch.Tensor, dual, (args, kwargs))
        return tree_leaves(tree_map_only(torch.Tensor, forward_ad.unpack_dual, op(*args, **kwargs)))
    return tree_leaves(op(*args, **kwargs))


@functools.cache
def listener_of(device):
    return Listener(torch.nn.Module(), torch.empty(0, device=device).device, Clock())


def outcome(op, sample, device, gradients, autocast, monitored=None):
    """The results and the gradients, or the kind of error. `monitored` are the command's options."""
    watched, profiled = monitored and not monitored.heard, monitored and monitored.profiled
    listener = listener_of(device)
    args, kwargs = tree_map_only(torch.Tensor, copy_of, ((sample.input, *sample.args), sample.kwargs))
    leaves = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.requires_grad]
    batch = WatchedBatch(torch.nn.Module(), None)
    torch.manual_seed(0)
    try:
        with contextlib.ExitStack() as stack:
            if profiled:
                stack.enter_context(torch.autograd.profiler.profile())
            if monitored:
                stack.callback(listener.stop)
                listener.start()
                listener.begin(info_of(None), None)
            if watched:
                stack.callback(batch.stop)
                batch.start()
            with (GRADIENTS | FORWARD_MODE)[gradients](), torch.autocast(device, torch.bfloat16, autocast):
                results = call(op, args, kwargs, gradients)
            roots = [t for t in results if isinstance(t, torch.Tensor) and t.grad_fn is not None]
            if roots and gradients == "grad":
                seeds = [torch.randn_like(t) if t.layout == torch.strided else t.detach() for t in roots]
                results += torch.autograd.grad(roots, leaves, seeds, allow_unused=True)
    except Exception as error:
        return type(error).__name__
    if listener.operators.error:
        raise listener.operators.error
    if watched:
        batch.result()  # raises if the counting failed
    given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    return tree_map_only(torch.Tensor, plain, [*results, *given]), [t._version for t in given]


def same(a, b):
    if isinstance(a, str) or isinstance(b, str):
        return a == b
    try:
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    except (AssertionError, TypeError):
        return False
    return True


def check(op, options):
    """How many comparisons were made, and the modes in which one failed."""
    compared, differing = 0, set()
    for dtype in (torch.float32, torch.bfloat16, torch.complex64):
        if dtype not in op.supported_dtypes(options.device):
            continue
        trains = op.supports_autograd and dtype in op.supported_backward_dtypes(options.device)
        torch.manual_seed(0)
        samples = list(op.sample_inputs(options.device, dtype, requires_grad=trains))
        spread = samples[:: -(-len(samples) // options.samples) or 1]
        casts = (False, True) if dtype != torch.complex64 else (False,)
        forms = [op, op.inplace_variant] if op.inplace_variant else [op]
        modes = FORWARD_MODE if options.forward_mode else GRADIENTS
        for form, sample, gradients, autocast in itertools.product(forms, spread, modes, casts):
            case = form, sample, options.device, gradients, autocast
            expected = outcome(*case)
            compared += 1
            if same(expected, outcome(*case, options)):
                continue
            # Some kernels, such as those that add atomically, do not even repeat themselves.
            repeats = all(same(expected, outcome(*case)) for _ in range(10))
            if repeats and not any(same(expected, outcome(*case, options)) for _ in range(3)):
                differing.add(
                    f"{str(dtype).removeprefix('torch.')} {gradients}{' autocast' if autocast else ''}"
                )
    return compared, differing


def work(share, options):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    chosen = [op for op in all_operators() if not options.only or op.name in options.only]
    found = {}
    for op in chosen[share :: options.processes]:
        try:
            found[op.full_name] = check(op, options)
        except Exception as error:
            listener_of.cache_clear()
            found[op.full_name] = 0, {f"could not be checked: {error!r:.150}"}
        if modes := found[op.full_name][1]:
            print(f"{op.full_name}: {', '.join(sorted(modes))}", flush=True)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--samples", type=int, default=8, help="at most, for each operator and dtype")
    parser.add_argument(
        "--profiled", action="store_true", help="watch under a profiler, which takes another path"
    )
    parser.add_argument("--heard", action="store_true", help="listen without watching")
    parser.add_argument("--forward-mode", action="store_true", help="compare forward-mode gradients instead")
    parser.add_argument("--only", nargs="+", help="names of operators")
    options = parser.parse_args()
    found = {}
    with ProcessPoolExecutor(options.processes, multiprocessing.get_context("spawn")) as pool:
        for part in pool.map(work, range(options.processes), itertools.repeat(options)):
            found |= part
    compared, differing = sum(n for n, _ in found.values()), sum(bool(modes) for _, modes in found.values())
    print(
        f"torch {torch.__version__}, {options.device}: "
        f"{differing} of {len(found)} operators differ, in {compared:,} comparisons"
    )
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
