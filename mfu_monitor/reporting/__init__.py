"""Where records go: the run log, the console, wandb and the HTML report."""
