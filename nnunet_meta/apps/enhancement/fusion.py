"""Fusion of registered images by the AC energy of their 8x8 DCT blocks."""

from collections.abc import Sequence

import numpy as np

from nnunet_meta.apps.enhancement.slices import compute_block_variances, expand_blocks
from nnunet_meta.io.geometry import Voxels

BLOCK_SIZE = 8


def fuse_stacks(stacks: Sequence[Voxels]) -> Voxels:
    """Select each block from the stack of slices that has the most AC energy in its 3x3 neighborhood of blocks.

    The DCT is orthonormal, so a block's AC energy is 64 times its variance, and the inverse of the selected
    coefficients is the selected block. Neither transform has to be computed.
    """
    energies = np.array([[compute_block_variances(plane, BLOCK_SIZE) for plane in stack] for stack in stacks])
    is_best = energies == energies.max(axis=0)
    # Where all images tie, as in the background, each gets a vote, so none gains.
    padded = np.pad(is_best.view(np.uint8), [(0, 0), (0, 0), (1, 1), (1, 1)])
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    votes = rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]
    # The block's own energy breaks a tied vote.
    source_indices = (2 * votes + is_best).argmax(axis=0)
    result = stacks[0].astype(np.result_type(*stacks))
    for index, stack in enumerate(stacks[1:], 1):
        np.copyto(result, stack, where=expand_blocks(source_indices == index, BLOCK_SIZE, stack.shape))
    return result
