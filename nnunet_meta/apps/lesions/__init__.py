"""Threshold-based detection of brain lesions."""
