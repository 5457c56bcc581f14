"""What keeps our own failures from harming a run: warnings, signal handlers, atomic writes and full memory."""
