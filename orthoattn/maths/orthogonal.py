"""Random matrices, and the pieces of structured orthogonal maps."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray


def gaussian(key: PRNGKeyArray, rows: int, columns: int) -> Float[Array, "rows columns"]:
    """Samples N(0, 1/rows): the draw that `haar` orthogonalises, given the same key."""
    return jax.random.normal(key, (rows, columns), jnp.float32) * rows**-0.5


def haar(key: PRNGKeyArray, rows: int, columns: int) -> Float[Array, "rows columns"]:
    """Samples uniformly from the matrices with orthonormal columns (or rows, if it is wide)."""
    # A TPU would otherwise round the factorisation's products to bfloat16.
    with jax.default_matmul_precision("highest"):
        return jax.random.orthogonal(key, rows, m=columns, dtype=jnp.float32)


def hadamard(size: int) -> np.ndarray:
    """Sylvester's orthogonal Hadamard matrix, for a size that is a power of two."""
    index = np.arange(size)
    return (-1.0) ** np.bitwise_count(index[:, None] & index) / np.sqrt(size)


@jax.custom_vjp
def permute(x: Float[Array, "... n"], order: Int[Array, "n"]) -> Float[Array, "... n"]:
    """`x[..., order]`, whose gradient is the inverse gather and not a slow scatter."""
    return jnp.asarray(x).at[..., order].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _permute_back(order: Array, d_out: Array) -> tuple[Array, None]:
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype))
    return permute(d_out, inverse), None


permute.defvjp(lambda x, order: (permute(x, order), order), _permute_back)
