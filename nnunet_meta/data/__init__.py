"""nnU-Net datasets: their directories, patients, splits and conversion."""
