"""Defaults of `convert` that its `--help` shows. They stand apart so that the help imports no NumPy."""

DEFAULT_TEST_FRACTION = 0.2
DEFAULT_AGREEMENT = 0.5
DEFAULT_MIN_READERS = 1
DEFAULT_CROP_SIDE_MM = 64
