"""PyTorch models. This file imports no torch; the others do, and are imported only when needed.

An FX graph is held as an onnx-ir model in the domain `DOMAIN`, one node for each call. So cutting,
recording, shrinking and the search are the same code for both, and workers rebuild the FX graph.
"""

DOMAIN = "bringup.fx"
# Keys of metadata: of a node, of a value, and of a model.
RANDOM = "bringup.random"
LAYOUT = "bringup.layout"
NOISE = "bringup.noise"  # If present, eager PyTorch adds noise. It holds the backend's `rounding`.
