"""Counts a config by building its model on the meta device, and running one training step there on shapes alone.

Start at count.py. It takes the model from building.py and a sample from inputs.py, and step.py applies the operator
formulas to the step.
"""
