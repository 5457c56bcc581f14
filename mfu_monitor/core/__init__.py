"""The meter, which follows batches and steps, and the aggregation of what it records."""
