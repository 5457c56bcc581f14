"""Counts the FLOPs of a training step.

Start at estimator.py, which gives each batch its count. watching/ sees every operator of a few batches, and listening/
hears the heavy operators of the others. Both apply the formulas in formulas/. config/ counts from a model's config.
"""
