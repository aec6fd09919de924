"""Helpers that depend on no other part of the package but `exceptions` and `outputs`."""
