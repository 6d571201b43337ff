"""The tokens that an attention mask marks as padding. Nothing reads them, and they are often the worst."""

import re

import numpy as np

from bringup.values.arrays import Array, Feeds, Value, is_float

_MASK_NAME = re.compile(r"att\w*mask|input_mask", re.IGNORECASE)


def without_padding(outputs: Feeds, feeds: Feeds) -> Feeds:
    """Return the outputs with zeros for the vectors of those tokens.

    A NaN stays, since it would survive the user's own product with the mask.
    """
    masks = (value for name, value in feeds.items() if _MASK_NAME.search(name))
    mask = next((one for one in masks if isinstance(one, np.ndarray) and one.ndim == 2), None)
    if mask is None or mask.all() or not mask.any(1).all() or not np.isin(mask, (0, 1)).all():
        return outputs
    return {name: _masked(value, mask != 0) for name, value in outputs.items()}


def _masked(value: Value, is_token: Array) -> Value:
    """A matrix may have the mask's shape by chance, with classes in place of tokens."""
    if not isinstance(value, np.ndarray) or value.ndim < 3 or not is_float(value.dtype):
        return value
    if value.shape[:2] != is_token.shape:
        return value
    is_kept = is_token.reshape(is_token.shape + (1,) * (value.ndim - 2)) | ~np.isfinite(value)
    return np.where(is_kept, value, np.zeros((), value.dtype))
