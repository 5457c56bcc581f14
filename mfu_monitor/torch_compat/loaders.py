"""The methods in which a torch DataLoader makes its caller wait. Accelerate's and Fabric's loaders call them too."""

from __future__ import annotations

from torch.utils.data import dataloader

from mfu_monitor.torch_compat.patching import F, untraced

# The first starts the workers. Both are looked up on the class, so a patch also reaches an iterator that exists.
FETCHING_METHODS: tuple[tuple[type, str], ...] = (
    (dataloader.DataLoader, "__iter__"),
    (dataloader._BaseDataLoaderIter, "__next__"),
)


def skipped_by_dynamo(function: F) -> F:
    """Makes Dynamo skip a patch, as it skips the methods. `torch.compiler.disable` would add a call each time."""
    vars(function)["_torchdynamo_disable"] = True
    return untraced(function)
