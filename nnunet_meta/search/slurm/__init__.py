"""Submission of a search as a chain of SLURM jobs."""
