"""Survival classes from tumor masks."""
