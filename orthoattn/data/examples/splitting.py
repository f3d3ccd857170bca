"""Holds examples out of the training split, where no file is named for validation or testing."""

import logging
from collections.abc import Callable, Mapping, Sized
from typing import TypeVar

import numpy as np

from orthoattn.data.config import DataConfig
from orthoattn.data.discovery import SPLITS
from orthoattn.data.examples.dataset import shuffled
from orthoattn.errors import require

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Sized)


def hold_out(
    splits: Mapping[str, S],
    select: Callable[[S, np.ndarray], S],
    *,
    valid_fraction: float,
    test_fraction: float = 0.0,
) -> dict[str, S]:
    """Adds the missing splits. `select(split, indices)` gives some examples of a split.

    They are drawn at random, since files are often sorted by label, and alike for every seed.
    The test examples are drawn first, so they do not depend on `valid_fraction`.
    """
    result = dict(splits)
    if "train" not in splits:
        return result
    size = len(splits["train"])
    left = shuffled(size)
    for name, key, fraction, default in (
        ("test", "examples.test_fraction", test_fraction, 0),
        ("valid", "data.valid_fraction", valid_fraction, DataConfig.valid_fraction),
    ):
        if name in splits and fraction not in (0, default):
            logger.warning("%s has no effect: the data has its own %s split", key, name)
        elif name not in splits and fraction:
            held, left = np.split(left, [max(1, round(size * fraction))])
            require(len(left), f"{key}={fraction} leaves none of the {size} examples to train on")
            result[name] = select(splits["train"], np.sort(held))
    if len(left) < size:
        result["train"] = select(splits["train"], np.sort(left))
    return {name: result[name] for name in SPLITS if name in result}
