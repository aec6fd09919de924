"""Training data: the case cache, patch sampling, and the loader."""
