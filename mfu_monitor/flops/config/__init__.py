"""Parameters and training FLOPs from a model's config. Imports neither torch nor transformers."""
