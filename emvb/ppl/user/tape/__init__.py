"""PyTensor graphs as straight-line NumPy programs, which need no compiler.

Compiling a graph takes longer than most fits, and gives a function of one point. A tape is ready
at once, and runs on many values of θ and of the latent variables together. Since its shapes are
known, it also tells which elements of an output depend on which elements of an input.
"""
