from tests.helpers.mask_files import evaluate_files, masks  # noqa: F401
