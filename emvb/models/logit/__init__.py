"""E-steps for binomial rows whose logits are linear in Gaussian effects.

The logistic mixed model and item response theory share them.
"""
