"""Train one network that holds many different, near-optimal ways to solve a task."""

import lazy_loader

# The exports in __init__.pyi load on first use, so that `manyways --help` does not import JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
