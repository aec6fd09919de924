"""Tests that a package which adds a network can run on it. They need pytest."""
