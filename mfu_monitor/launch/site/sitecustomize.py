"""Python runs this at start-up, since `mfu-monitor run` puts this folder on PYTHONPATH.

It may be any Python 3 of the machine, so this file prints nothing, and asks little of the language.
"""

import os
import sys


def _run_the_next_sitecustomize() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)  # the import that is running this file expects to find one


def _start() -> None:
    folder = os.environ.get("MFU_MONITOR_RUN")
    try:
        if folder and os.access(folder, os.W_OK):  # unless the launcher has ended, or is another user's
            from mfu_monitor.launch import startup

            startup.start(folder)
    except Exception as error:
        with open(os.path.join(str(folder), "notes"), "a", encoding="ascii") as notes:
            notes.write("no package " + ascii(sys.executable + " (" + repr(error) + ")") + "\n")


try:
    _run_the_next_sitecustomize()
finally:
    _start()
