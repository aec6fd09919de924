"""Backends for the trials, locks and clock that the workers of a search share."""
