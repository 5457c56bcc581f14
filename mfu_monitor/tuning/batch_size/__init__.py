"""The search for the batch size with the highest throughput."""
