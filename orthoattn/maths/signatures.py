"""Path signatures: the iterated integrals of a path through points joined by straight lines.

A signature is a tuple of levels 1 to `depth`. Level n has shape [..., channels, ..., channels],
with n channel axes, so project a wide path to about 16 channels first. Signatures do not depend on
the speed along a path. They do depend on its shape: they are not invariant under homotopy.
"""

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array

from orthoattn.errors import require

Signature = tuple[Array, ...]
_MAX_TERMS = 2**24


def _outer(a: Array, b: Array, batch_axes: int) -> Array:
    batch, left, right = a.shape[:batch_axes], a.shape[batch_axes:], b.shape[batch_axes:]
    return a.reshape(*batch, *left, *[1] * len(right)) * b.reshape(*batch, *[1] * len(left), *right)


def _product(a: Signature, b: Signature) -> Signature:
    """The truncated tensor product of two series that have no constant term."""
    axes = a[0].ndim - 1
    return tuple(
        sum((_outer(a[i], b[n - i - 1], axes) for i in range(n)), jnp.zeros_like(a[n]))
        for n in range(len(a))
    )


@jax.jit
def chen(first: Signature, second: Signature) -> Signature:
    """Chen's identity: the signature of one path followed by another."""
    return tuple(a + b + c for a, b, c in zip(first, second, _product(first, second), strict=True))


@functools.partial(jax.jit, static_argnames="depth")
def signature(path: ArrayLike, depth: int = 2) -> Signature:
    """The signature of each path in [..., points, channels].

    >>> signature(jnp.array([[0, 0], [1, 0], [1, 1]]))[1].tolist()
    [[0.5, 1.0], [0.0, 0.5]]
    """
    path = jnp.asarray(path) * 1.0
    require(
        path.ndim >= 2 and path.shape[-2] >= 2,
        f"expected [..., points, channels] with two or more points, not {path.shape}",
    )
    require(
        depth > 0 and path.shape[-1] ** depth <= _MAX_TERMS,
        f"depth must be positive, and {path.shape[-1]} to its power at most {_MAX_TERMS:,}",
    )
    steps = jnp.moveaxis(jnp.diff(path, axis=-2), -2, 0)
    levels = [steps]  # A straight segment Δ has the levels Δ^⊗n / n!.
    for n in range(2, depth + 1):
        levels.append(_outer(levels[-1], steps, steps.ndim - 1) / n)
    while (count := len(levels[0])) > 1:  # Joins neighbours in pairs, so in logarithmic depth.
        pairs = chen(*(tuple(x[i : count - count % 2 : 2] for x in levels) for i in (0, 1)))
        levels = [jnp.concatenate([a, x[2 * len(a) :]]) for a, x in zip(pairs, levels, strict=True)]
    return tuple(level[0] for level in levels)


@functools.partial(jax.jit, static_argnames="depth")
def log_signature(path: ArrayLike, depth: int = 2) -> Signature:
    """The signature's logarithm, as tensors. Level 2 holds the signed areas swept."""
    total = power = levels = signature(path, depth)
    for n in range(2, depth + 1):
        power = _product(power, levels)
        total = tuple(t - (-1) ** n * p / n for t, p in zip(total, power, strict=True))
    return total
