"""Batched augmentation on any device. Parameters are sampled on the host, separately from the tensor operations."""
