"""Where records go: the run log and the console."""
