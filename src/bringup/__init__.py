"""Find what an ML compiler gets wrong in a model, and shrink each fault to a reproducer.

Names are imported on first use, so that importing the package, or asking for `--help`, is quick.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
