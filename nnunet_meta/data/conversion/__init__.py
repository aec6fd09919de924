"""Writes a converter's `Source` as an nnU-Net raw dataset."""
