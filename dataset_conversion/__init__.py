"""One converter for each kind that `nnunet-meta convert` accepts."""
