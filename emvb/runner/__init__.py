"""Experiments: a function over a grid of settings, run in parallel, kept, and written up."""

import lazy_loader

# A worker that runs tiny cells should not wait for pandas and Matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
