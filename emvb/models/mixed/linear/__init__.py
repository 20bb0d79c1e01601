"""The linear mixed model, whose effects have a Gaussian posterior."""
