"""Loading, saving, walking and editing ONNX graphs, as onnx-ir's own objects.

Every edit returns a new model that shares the weights, and leaves the original alone.
"""

import lazy_loader

# These two are named as their modules are, so on first use they would lose the name to those.
from bringup.graph.load import load  # noqa: F401
from bringup.graph.save import save  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
