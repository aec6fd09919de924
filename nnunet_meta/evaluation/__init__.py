"""Segmentation metrics by case and by patient, and paired tests between models."""
