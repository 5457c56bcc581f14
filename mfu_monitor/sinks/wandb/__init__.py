"""The wandb sink and the wandb dashboard."""
