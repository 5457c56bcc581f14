"""How a warning is shown."""

import linecache
import warnings

from mfu_monitor.safety.warn_once import warn


def test_a_warning_is_one_line_and_is_filtered_by_its_callers_module():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", module=__name__)
        for _ in range(2):
            warn("take care")
    (one,) = shown
    # Not through `formatwarning`, which plotly 6.0 replaces.
    assert str(one.message) == "mfu-monitor: take care" and not linecache.getline(one.filename, one.lineno)
