"""Seeded random rotations."""

import numpy as np


def random_orthogonal(size: int, rng: np.random.Generator) -> np.ndarray:
    q, r = np.linalg.qr(rng.standard_normal((size, size)))
    return q * np.sign(np.diag(r))


def mean_preserving_orthogonal(size: int, rng: np.random.Generator) -> np.ndarray:
    """A rotation around the all-ones vector. It keeps mean and variance, so LayerNorm commutes with it."""
    axis = np.full(size, size**-0.5)
    axis[0] -= 1
    # The reflection that swaps the first coordinate with the direction of the all-ones vector.
    swap = np.eye(size) - 2 * np.outer(axis, axis) / (axis @ axis)
    rotation = np.eye(size)
    rotation[1:, 1:] = random_orthogonal(size - 1, rng)
    return swap @ rotation @ swap
