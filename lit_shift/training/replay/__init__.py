"""Replays a Classifier's training step as one CUDA graph. This has not run on a GPU.

The graph holds the forward pass, the backward pass, clipping and the optimizer's update.
`training_step` replays it and returns a loss that leads to no parameter. Lightning's own backward
pass and optimizer step then find no gradient and change nothing, while its counters, the scheduler
and the optimizer's hooks, such as the moving average, run as ever.

`callback.py` decides when to capture, `obstacles.py` says what forbids it, and `assumptions.py`
notices when a graph is out of date.
"""
