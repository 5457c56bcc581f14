"""A monitored loop in which a test can act after each step."""

from mfu_monitor import Monitor
from tests.support.helpers import PEAKS, ids, tiny_net


def loop(steps, after_step, in_step=lambda step: None, net=None, **options):
    net = net or tiny_net()
    with Monitor(net, **PEAKS, **options) as monitor:
        for step in range(steps):
            with monitor.step(ids()):
                net(ids())
                in_step(step)
            after_step(step)
    return monitor
