"""How libraries say that memory has run out. It needs no torch, so that the launcher can read a script's last words."""

import re

MESSAGES = re.compile(
    r"out of memory|can('t|not) allocate memory|not enough memory|std::bad_alloc|_ALLOC(ATION)?_FAILED"
    r"|CUDNN_STATUS_NOT_SUPPORTED\. This error may appear if you passed in a non-contiguous"  # cuDNN's disguise
    r"|(GET|FIND) was unable to find an engine|Unable to find a valid cuDNN algorithm",  # no room for a workspace
    re.IGNORECASE,
)
