"""File formats: images, archives and tables. `reader.read_image` is the entry point for images."""
