"""Retraining on untrusted data, with proof.

The public names are those of ``__init__.pyi``. Each is imported when it is first used, so that
``import tempreg`` loads neither torch nor MLflow.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
