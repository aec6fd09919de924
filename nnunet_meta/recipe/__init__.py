"""Recipes, their search spaces, and their resolution into nnU-Net plans."""
