"""Holds the patches of torch and the uses of its private APIs, which let us follow a run without changing it."""
