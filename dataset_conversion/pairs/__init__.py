"""The converter for images and masks that are paired by path patterns, and its presets."""
