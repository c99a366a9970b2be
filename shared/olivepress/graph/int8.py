"""Round a matrix to signed 8-bit codes."""

import numpy as np

from olivepress.basics.errors import OlivepressError

_SMALLEST_SCALE = 1e-30


def channel_scales(rows: np.ndarray, per_channel: bool, guard_pairs: bool) -> np.ndarray:
    """One for each row.

    An x86 processor without VNNI adds the products of two neighbouring codes in 16 bits, which saturate once the
    codes add up to more than 128. `guard_pairs` rules that out, at a cost of about a third of a bit.
    """
    if not np.isfinite(rows).all():
        raise OlivepressError("A weight holds values that are infinite or NaN.")
    peaks = np.abs(rows).max(1)
    if guard_pairs:
        peaks = np.maximum(peaks, np.abs(rows[:, 1:] + rows[:, :-1]).max(1, initial=0))
    return np.maximum((peaks if per_channel else np.full_like(peaks, peaks.max())) / 127, _SMALLEST_SCALE)


def round_channels(rows: np.ndarray, per_channel: bool, guard_pairs: bool) -> tuple[np.ndarray, np.ndarray]:
    scales = channel_scales(rows, per_channel, guard_pairs)
    return np.rint(rows / scales[:, None]).astype(np.int8), scales


def bound_pairs(codes: np.ndarray) -> np.ndarray:
    """For codes that were not rounded to the nearest, and so may pass what their scales allow."""
    codes = codes.astype(np.int16).clip(-127, 127)
    for first in (0, 1):
        left, right = codes[:, first:-1:2], codes[:, first + 1 :: 2]
        excess = left + right - (left + right).clip(-128, 128)
        left -= excess // 2
        right -= excess - excess // 2
    return codes
