"""Builds CUDA traces in the profiler's format, and explains them. Times are in microseconds."""

import itertools
import json
from contextlib import contextmanager

import msgspec

from mfu_monitor.explain.analysis import analyse
from mfu_monitor.explain.capture import BATCH_END, BATCH_START, STEP_END, Capture, Recording
from mfu_monitor.explain.profile import read_profile
from mfu_monitor.schema.records import Work

MAIN, AUTOGRAD = 11, 12
BF16, FP32 = "c10::BFloat16", "float"
NVJET = "nvjet_sm90_tst_192x192_64x4_2x1_v_bz_coopB_TNN"
ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::Functor<float> >(int)"
NCCL = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


class Cuda:
    """A host that runs far ahead of a device, whose kernels follow each other unless told otherwise."""

    def __init__(self):
        self.events, self.host, self.device, self.thread = [], 0.0, 1e6, MAIN
        self._ids, self._open = itertools.count(1), []

    def _add(self, cat, name, ts, dur, tid, args):
        self.events.append(
            {"ph": "X", "cat": cat, "name": name, "ts": ts, "dur": dur, "tid": tid, "args": args}
        )

    @contextmanager
    def op(self, name, *shapes, dtype=BF16, cat="cpu_op", args=None):
        start, self.host = self.host, self.host + 1
        self._open.append(next(self._ids))
        yield
        self.host += 1
        inputs = {"Input Dims": [list(s) for s in shapes], "Input type": [dtype] * len(shapes)}
        args = {"External id": self._open.pop(), **inputs, **(args or {})}
        self._add(cat, name, start, self.host - start - 0.5, self.thread, args)

    @contextmanager
    def backward(self):
        self.thread, numbers = AUTOGRAD, {"Sequence number": 7, "Fwd thread id": 1}
        with self.op("autograd::engine::evaluate_function: F", args=numbers), self.op("F", args=numbers):
            yield
        self.thread = MAIN

    def call(self, name, cat="cuda_runtime"):
        correlation = next(self._ids)
        self._add(cat, name, self.host, 0.5, self.thread, {"correlation": correlation})
        self.host += 1
        return correlation

    def kernel(self, name, dur, *, beside=None, correlation=None, linked=True, device=0, cat="kernel"):
        """`beside` starts it on another stream, that long before the last kernel's end."""
        args = {"device": device, "correlation": correlation or self.call("cuLaunchKernelEx", "cuda_driver")}
        if linked and self._open:
            args["External id"] = self._open[-1]
        start = self.device - (beside or 0)
        self._add(cat, name, start, dur, 7 if beside is None else 20, args)
        self._add("gpu_user_annotation", "ProfilerStep#1", start, 2 * dur, 7, {})
        self.device = max(self.device, start + dur)

    def run(self, name, dur, *shapes, kernel=ELEMENTWISE, **options):
        with self.op(name, *shapes, **options):
            self.kernel(kernel, dur)

    def mm(self, m, n, k, dur, **options):
        self.run("aten::mm", dur, (m, k), (k, n), kernel=NVJET, **options)

    def mark(self, name):
        with self.op(name, cat="user_annotation"):
            pass


def traced(batch, between=lambda cuda: None, **recorded):
    cuda = Cuda()
    for _ in range(3):
        between(cuda)
        cuda.mark(BATCH_START)
        batch(cuda)
        cuda.mark(BATCH_END)
        cuda.mark(STEP_END)
    cuda.call("cudaDeviceSynchronize")  # the profiler's own
    recording = Recording(device_type="cuda", weights=(0, 0.5, 0.5), steps=2, **recorded)
    return read_profile(json.dumps({"traceEvents": cuda.events}), recording), recording


def explained(found, step_us, retimings=None, host_s=None, peak_us=0.0, mamf_us=0.0, wait_us=0.0, **work):
    work = {"flops": 1.0, "peak_s": peak_us / 1e6, "mamf_s": mamf_us / 1e6, "wait_s": wait_us / 1e6} | work
    steady = (Work(seconds=step_us / 1e6, **work),) * 3
    capture = Capture(recording=found[1], retimings=retimings or {}, steady=steady, host_s=host_s)
    return analyse(found[0], msgspec.convert(json.loads(json.dumps(msgspec.to_builtins(capture))), Capture))


def parts(explanation):
    return {
        part.name: round(part.seconds * 1e6) for part in explanation.waterfall if abs(part.seconds) > 5e-7
    }


def gains(explanation):
    return [(advice.name, round(advice.saved_s * 1e6)) for advice in explanation.advice]


def tuned(cuda):
    cuda.mm(4096, 4096, 4096, 5000)
    cuda.run("aten::gelu", 4700)
    cuda.device += 100
    cuda.run("aten::_fused_adamw_", 200)
