"""Linear regression three ways: least squares, EM on the evidence, and VB with gamma precisions."""

from emvb.models.regression.model import Regression

__all__ = ["Regression"]
