"""E-steps of latent Dirichlet allocation: its proportions as a q, a point, or integrated out."""
