"""Distributions over blocks of parameters, which serve as priors and as VB's posteriors."""

from emvb.priors.block import Beliefs, Block, Role
from emvb.priors.dirichlet import Beta, Dirichlet
from emvb.priors.distribution import IMPOSSIBLE, Curve, Distribution, Moments, Point
from emvb.priors.gamma import Gamma, InverseGamma
from emvb.priors.hierarchical import GivenPrecisions
from emvb.priors.matrix_normal import MatrixNormal
from emvb.priors.normal import Normal, ScaledNormal, WarpedNormal
from emvb.priors.wishart import InverseWishart

__all__ = [
    "IMPOSSIBLE",
    "Beliefs",
    "Beta",
    "Block",
    "Curve",
    "Dirichlet",
    "Distribution",
    "Gamma",
    "GivenPrecisions",
    "InverseGamma",
    "InverseWishart",
    "MatrixNormal",
    "Moments",
    "Normal",
    "Point",
    "Role",
    "ScaledNormal",
    "WarpedNormal",
]
