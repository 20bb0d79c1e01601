"""E-steps for several Markov chains that are coupled by what is observed."""
