"""Population-based training: the search of the method `auto`, which keeps most of its compute in the final model."""
