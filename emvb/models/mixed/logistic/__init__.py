"""The logistic mixed model, whose effects take quadrature, a bound or draws."""
