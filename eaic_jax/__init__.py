"""How complex a trained model really is, which model to keep, and how far to prune it."""

import lazy_loader

# The names are listed in __init__.pyi and load on first use, so `eaic --help` starts without JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
