"""Position biases, described by a few numbers a head and never stored as T x T.

A distance is the query's position minus the key's: positive for keys in the past.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ALiBi:
    """Adds `-slope * |distance|` to each head's logits. The slopes get no gradient."""

    slopes: Float[Array, "heads"]

    @classmethod
    def for_heads(cls, num_heads: int) -> "ALiBi":
        """The geometric slopes of Press et al. (2022), for any number of heads."""
        base = 2 ** int(math.log2(num_heads))
        exponents = np.concatenate([np.arange(base) + 1, np.arange(num_heads - base) + 0.5])
        return cls(jnp.asarray(2.0 ** (-8 * exponents / base), jnp.float32))

    @property
    def num_heads(self) -> int:
        return self.slopes.shape[-1]

    def at(self, distance: Int[Array, "q kv"]) -> Float[Array, "heads q kv"]:
        return -jax.lax.stop_gradient(self.slopes)[:, None, None] * jnp.abs(distance)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class T5Bias:
    """Adds a trained number a head for each bucket of distances (Raffel et al., 2020).

    Half of the buckets hold one distance each, and the rest widen logarithmically up to
    `max_distance`. If `bidirectional`, past and future keys get half of the table each;
    otherwise future keys share bucket 0.
    """

    table: Float[Array, "buckets heads"]
    max_distance: int = dataclasses.field(default=128, metadata={"static": True})
    bidirectional: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def num_heads(self) -> int:
        return self.table.shape[-1]

    def buckets(self) -> np.ndarray:
        """The bucket of each distance from `-max_distance` to `max_distance`."""
        distance = np.arange(-self.max_distance, self.max_distance + 1)
        count = self.table.shape[0] // (2 if self.bidirectional else 1)
        exact = count // 2
        if not 0 < exact < self.max_distance:
            raise ValueError(
                f"a T5 table of {self.table.shape[0]} buckets does not suit "
                f"max_distance={self.max_distance}"
            )
        reach = np.abs(distance) if self.bidirectional else np.maximum(distance, 0)
        growth = np.log(np.maximum(reach, 1) / exact) / np.log(self.max_distance / exact)
        # The epsilon keeps a distance that lies exactly on a boundary in the upper bucket.
        wide = np.minimum(exact + (growth * (count - exact) + 1e-9).astype(int), count - 1)
        future = count * (distance < 0) if self.bidirectional else 0
        return np.where(reach < exact, reach, wide) + future

    def at(self, distance: Int[Array, "q kv"]) -> Float[Array, "heads q kv"]:
        by_distance = self.table[self.buckets()].T
        index = jnp.clip(distance, -self.max_distance, self.max_distance) + self.max_distance
        return by_distance[:, index]


PositionBias = ALiBi | T5Bias
