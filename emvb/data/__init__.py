"""Input and output: from arrays, frames and files to `Data`, and from columns to CSV."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
