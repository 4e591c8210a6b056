"""Label-balanced client selection and per-class sample quotas for Flower."""

import lazy_loader

# The names in __init__.pyi load on first use: Flower is slow to import, and `select` needs none.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
