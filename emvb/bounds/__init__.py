"""The evidence ln p(x), and how far each bound falls short of it."""
