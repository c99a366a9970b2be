"""Round a matrix to its nearest codes, in pieces that stay in the processor's cache."""

import itertools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from olivepress.basics.errors import OlivepressError
from olivepress.graph.nbits import pack

_WEIGHTS_IN_CACHE = 1 << 17
_TINY = np.float32(1e-30)


def round_blocks(
    weight: np.ndarray, bits: int, block: int, symmetric: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From [outputs, inputs] in any memory order: packed codes, and scales and zero points as [outputs, blocks]."""
    outputs, inputs = weight.shape
    blocks = -(-inputs // block)
    codes = np.empty((outputs, blocks, block * bits // 8), np.uint8)
    scales, zeros = np.empty((outputs, blocks), np.float32), np.empty((outputs, blocks), np.uint8)
    # A piece follows the order in memory: whole rows, or a few blocks of many rows.
    height = max(1, _WEIGHTS_IN_CACHE // (inputs if weight.flags.c_contiguous else block))
    width = blocks if weight.flags.c_contiguous else max(1, height // outputs)

    def round_piece(corner: tuple[int, int]) -> None:
        left, top = corner
        rows, span = slice(top, top + height), slice(left, left + width)
        piece = weight[rows, span.start * block : span.stop * block].astype(np.float32, copy=False)
        if piece.shape[1] % block:
            piece = np.pad(piece, ((0, 0), (0, -piece.shape[1] % block)))
        levels, scales[rows, span], zeros[rows, span] = _round(piece.reshape(len(piece), -1, block), bits, symmetric)
        codes[rows, span] = pack(levels, bits)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(round_piece, itertools.product(range(0, blocks, width), range(0, outputs, height))))
    return codes, scales, zeros


def _round(blocks: np.ndarray, bits: int, symmetric: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    top, middle = 2**bits - 1, 2 ** (bits - 1)
    low, high = np.minimum(blocks.min(-1), 0), np.maximum(blocks.max(-1), 0)
    if not np.isfinite(high - low).all():
        raise OlivepressError("has values that are infinite or NaN")
    if symmetric:
        # There is one more negative code than positive, and the scale's sign turns it to the longer side.
        step = np.where(high > -low, high, np.minimum(low, -_TINY)) / -middle
        zeros = np.full_like(low, middle)
    else:
        step = np.maximum(high - low, _TINY) / top
        zeros = np.rint(-low / step)
    levels = blocks * (1 / step)[..., None]
    np.rint(levels, out=levels)
    if symmetric:
        np.clip(levels, -middle, middle - 1, out=levels)
    else:
        np.clip(levels, -zeros[..., None], top - zeros[..., None], out=levels)
    # Given the codes, least squares finds a better scale than the one that chose them.
    scales = np.einsum("rbk,rbk->rb", blocks, levels) / np.einsum("rbk,rbk->rb", levels, levels).clip(min=1)
    levels += middle if symmetric else zeros[..., None]
    return levels.astype(np.uint8), scales, zeros
