"""Probabilistic PCA and factor analysis: x = mean + loadings z + noise, with z ~ N(0, I)."""

from emvb.models.factors.model import PPCA, FactorAnalysis

__all__ = ["PPCA", "FactorAnalysis"]
