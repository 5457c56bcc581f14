"""Parameters and training FLOPs from a model's config. Only meta/ imports torch and transformers."""
