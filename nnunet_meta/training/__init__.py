"""The trainer that reads a recipe, and its parts."""
