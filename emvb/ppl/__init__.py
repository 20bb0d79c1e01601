"""The only package that imports PyMC and PyTensor. Nothing imports it until it is needed."""
