"""LocateAnything-3B in JAX: an image and a few words in, labelled boxes out."""

import lazy_loader

__version__ = "0.2.0"

# The names are listed in __init__.pyi, and imported on first use, so `--help` never waits for JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
