"""The `nnunet_meta` logger. It prints progress messages to stdout, unless it already has a handler."""

import logging
import sys

logger = logging.getLogger("nnunet_meta")

if not logger.handlers:
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.INFO)
    logger.propagate = False
