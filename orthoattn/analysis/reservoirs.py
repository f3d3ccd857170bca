"""What a reservoir forgets and remembers. The null is one with no recurrence."""

import numpy as np
from numpy.typing import ArrayLike

from orthoattn.errors import require


def forgetting(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    """The distance between two runs of states, [time, units], as a share of the first distance.

    Start one reservoir from two states, or two pasts, and give both the same input. With spectral
    radius ρ, an orthogonal one forgets at least as fast as ρᵗ.
    """
    distance = np.linalg.norm(np.asarray(first, float) - np.asarray(second, float), axis=-1)
    require(distance[0] > 0, "the two runs must start from different states")
    return distance / distance[0]


def memory_capacity(states: ArrayLike, inputs: ArrayLike, delays: int) -> np.ndarray:
    """The R² with which a linear readout recalls the input 0, 1, ... steps back.

    The sum is the memory capacity: at most the number of units, for independent inputs. Readouts
    are fitted on the first half of the time and scored on the second, so noise does not count.
    """
    states, inputs = np.asarray(states, float)[delays:], np.asarray(inputs, float).ravel()
    half = len(states) // 2
    require(half > states.shape[1], f"{states.shape[1]} units and {delays} delays need more steps")
    past = np.stack([inputs[delays - k : len(inputs) - k] for k in range(delays)], axis=1)
    features = np.c_[states, np.ones(len(states))]
    error = features[half:] @ np.linalg.lstsq(features[:half], past[:half])[0] - past[half:]
    return np.maximum(1 - np.mean(error**2, 0) / past[half:].var(0), 0)
