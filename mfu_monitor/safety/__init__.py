"""What keeps our own failures from harming a run: warnings, signal handlers and atomic writes."""
