"""Every Python process that a test starts runs this first, since conftest.py puts the folder on its path.

Collecting garbage takes a third of the time in which torch and Lightning are imported and let go.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
