"""A clock for tuning, on which a step takes what the model says it does."""

import ctypes


class Clock(ctypes.Structure):
    """Its time is no Python attribute, which would be put back with the model that holds it."""

    _fields_ = (("now", ctypes.c_double),)

    def perf_counter(self):
        self.now += 1e-9  # no step takes no time at all
        return self.now

    monotonic = perf_counter

    def install(self, assign=setattr):
        from mfu_monitor.options import Options
        from mfu_monitor.timing import clock, runs
        from mfu_monitor.tuning import examples, feeds, runner
        from mfu_monitor.tuning.tune import rig, tuner

        for module in (clock, runs, examples, feeds, runner, rig, tuner):
            assign(module, "time", self)
        assign(
            runner, "Options", lambda: Options(peak_tflops=1e-6, mamf_tflops=1e-6)
        )  # or it would measure them
        return self
