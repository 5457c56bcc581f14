"""Explains a trace that the user recorded. `trace_file` reads it without torch, so a bad one is refused at once."""
