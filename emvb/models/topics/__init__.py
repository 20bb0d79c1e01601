"""Latent Dirichlet allocation."""

from emvb.models.topics.model import LDA

__all__ = ["LDA"]
