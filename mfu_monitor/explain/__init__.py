"""Explains where the rest of a step goes, and what to change.

`explainer` profiles a few steps. `trace` reads the result, `profile` sorts its time by kind of work, and `retiming`
tries faster variants of its matmuls. `analysis` then makes the `waterfall` and the `advice`, with no device at hand.
The advice rests on the `patterns` in a trace.

`attribution` sorts the same time by module, with the bytes that `traffic` finds for each operator. From that come the
table of `modules`, and the limits and the ceiling of the `roofline`.
"""
