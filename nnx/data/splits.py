"""Holding rows out for validation."""

import numpy as np

from nnx.data.batches import all_rows
from nnx.errors import InputError


def split(
    total: int, fraction: float, seed: int | None, labels: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Training rows and validation rows, each in order. With no seed, validation is the tail.

    With `labels`, each class is held out in proportion.
    """
    rows, count = all_rows(total), round(total * fraction)
    if not 0 < count < total:
        raise InputError(
            f"validation_split: too few rows: {fraction} of {total} leaves "
            f"{total - count} to train on and {count} to validate; give more rows, "
            "another fraction, or validation_data"
        )
    if seed is None:
        return rows[:-count], rows[-count:]
    order = np.random.default_rng([seed, 2]).permutation(total)
    if labels is not None:
        _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        order = order[np.argsort(labels[order], kind="stable")]
        spare = order[sizes[labels[order]] > 1]  # a class's only row is kept for training
        order = spare if len(spare) >= count else order
    # Evenly spaced picks from rows sorted by class give each class its share.
    held = np.zeros(total, bool)
    held[order[((np.arange(count) + 0.5) * (len(order) / count)).astype(np.int64)]] = True
    return rows[~held], rows[held]
