"""Histogram equalization, fusion and super-resolution of scans."""
