"""What users declare: a latent structure, a family and priors."""

from emvb.models.base import Model
from emvb.models.hmm import HMM
from emvb.models.mixture import KMeans, Mixture
from emvb.models.spec import Spec

__all__ = ["HMM", "KMeans", "Mixture", "Model", "Spec"]
