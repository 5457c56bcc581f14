"""The FLOPs of each operator and library kernel, from its arguments."""
