"""Distributions for a row given its component. Each works in every model."""

from emvb.families.base import Family
from emvb.families.custom import Custom, from_scipy
from emvb.families.discrete import Bernoulli, Binomial, Categorical, Multinomial
from emvb.families.gamma import Gamma
from emvb.families.gaussian import Gaussian, LogNormal
from emvb.families.negative_binomial import NegativeBinomial
from emvb.families.product import Product
from emvb.families.rates import Exponential, Poisson
from emvb.families.student import StudentT

__all__ = [
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Custom",
    "Exponential",
    "Family",
    "Gamma",
    "Gaussian",
    "LogNormal",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "Product",
    "StudentT",
    "from_scipy",
]
