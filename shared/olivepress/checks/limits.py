"""The KL limit for a bundle that names none."""

from pathlib import Path

from olivepress.bundle import contents

# By the bits of the narrowest weights, as a share of the limit for 4. docs/bundles.md has what sound ones reach.
_SHARE_BY_BITS = {8: 0.1, 16: 0.02}


def default_max_kl(bundle: Path, for_four_bits: float) -> float:
    return round(for_four_bits * _SHARE_BY_BITS.get(contents.narrowest_bits(bundle), 1), 6)
