"""Run logs to compare: 1,000 tokens and 2e13 FLOPs a step on a device of 100 TFLOP/s, unless a test says otherwise."""

import numpy as np

from tests.support.run_logs import header, step, write

WORKLOAD = {"model": "GPT", "parameters": 1000, "trained_parameters": 1000, "fingerprint": "aaaa"}


def log(name, seconds=1.0, *, count=40, head=None, after=(), **metrics):
    times = np.broadcast_to(seconds, np.shape(seconds) or count)
    steps = [step(number, float(own), **metrics) for number, own in enumerate(times)]
    return write(header(**{"workload": WORKLOAD} | (head or {})), *steps, *after, name=name)


def noisy(random, correlation, count=200, noise=0.02):
    """Step times around 1 s: a first-order autoregression with a standard deviation of `noise`."""
    values = [random.standard_normal()]
    for shock in random.standard_normal(count - 1):
        values.append(correlation * values[-1] + (1 - correlation**2) ** 0.5 * shock)
    return 1 + noise * np.array(values)
