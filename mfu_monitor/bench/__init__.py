"""The sweeps of `mfu-monitor bench`: whole models, attention and matmuls."""
