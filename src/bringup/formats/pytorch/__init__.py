"""PyTorch models. This file imports no torch; the others do, and are imported only when needed.

An FX graph is held as an onnx-ir model in the domain `DOMAIN`, one node for each call. So cutting,
recording, shrinking and the search are the same code for both, and workers rebuild the FX graph.
"""

DOMAIN = "bringup.fx"
EFFECTS = "Effects"  # A last node that is no call. Its outputs are the rest of what `call_twice` returns.
# Keys of metadata.
IN_PLACE = "bringup.in_place"  # If present, calls write to their inputs as they did in the program.
EFFECT = "bringup.effect"  # On an output of a whole program that is not one of its results.
RESULTS = "bringup.results"  # For each tensor that the program returns, its place among the outputs.
RANDOM = "bringup.random"
LAYOUT = "bringup.layout"
NOISE = "bringup.noise"  # If present, eager PyTorch adds noise. It holds the backend's `rounding`.
