"""What the three kernels share: the problem, a block's span of tiles, and bias and masks."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from orthoattn.kernels.pallas_gpu import schedule
from orthoattn.kernels.pallas_gpu.pipeline import Ref, plgpu


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """All of a call but q, k and v, whose lengths are multiples of `schedule.BLOCK`."""

    q_ids: Int[Array, "batch q_length"] | None
    kv_ids: Int[Array, "batch kv_length"] | None
    slopes: Float[Array, "heads"] | None  # Over `scale`: in the units of q kᵀ.
    scale: float = dataclasses.field(metadata={"static": True})  # Positive.
    causal: bool = dataclasses.field(metadata={"static": True})
    window: int | None = dataclasses.field(metadata={"static": True})  # Only if causal.
    offset: int = dataclasses.field(metadata={"static": True})  # The first query's position.
    interpret: bool = dataclasses.field(metadata={"static": True})
    fused: bool = dataclasses.field(metadata={"static": True})  # One backward kernel, not two.

    @property
    def gain(self) -> float:
        """Turns q kᵀ into a power of two, in the multiply-add that subtracts the maximum."""
        return self.scale * math.log2(math.e)

    def labels(self, q: Array, k: Array) -> tuple[dict[str, Array | None], dict[str, Array | None]]:
        """The segment ids and positions that travel with the queries, and with the keys."""
        q_at = kv_at = None
        if self.causal or self.slopes is not None:
            # Loaded, not computed: the compiler would keep an iota in registers, and spill.
            q_at = jnp.arange(q.shape[1], dtype=jnp.float32) + self.offset
            kv_at = jnp.arange(k.shape[1], dtype=jnp.float32)
        return {"q_ids": self.q_ids, "q_at": q_at}, {"kv_ids": self.kv_ids, "kv_at": kv_at}

    def spans(self, q: Array, k: Array, tile: int, *, of_keys: bool = False) -> Array:
        """The `Span` of each block of queries, or of keys."""
        some, every = schedule.classify(
            (q.shape[1], k.shape[1]),
            (tile, schedule.BLOCK) if of_keys else (schedule.BLOCK, tile),
            None if self.q_ids is None or self.kv_ids is None else (self.q_ids, self.kv_ids),
            self.offset if self.causal else None,
            self.window,
        )
        spans = schedule.spans(some.mT, every.mT) if of_keys else schedule.spans(some, every)
        return jnp.broadcast_to(spans, (q.shape[0], *spans.shape[1:]))


class Span(NamedTuple):
    """One row of `schedule.spans`. All warpgroups read the same, so they agree on the steps."""

    first: Array
    tiles: Array
    clear_start: Array
    clear_stop: Array

    @classmethod
    def read(cls, spans: Ref, batch: Array, block: Array) -> "Span":
        return cls(*(spans[batch, block, i] for i in range(4)))

    def needs_mask(self, tile: Array) -> Array:
        return (tile < self.clear_start) | (tile >= self.clear_stop)


class Tile(NamedTuple):
    """The buffers behind one tile of q kᵀ, or of its transpose if `q_axis` is 1."""

    problem: Problem
    queries: dict[str, Ref]
    keys: dict[str, Ref]
    q_axis: int
    slope: Array | None
    needs_mask: Array

    def add_bias(self, scores: Float[Array, "rows columns"]) -> Float[Array, "rows columns"]:
        if self.slope is None:
            return scores
        q_at, kv_at = self._pair("at", scores.shape)
        return scores - self.slope * jnp.abs(q_at - kv_at)

    def mask(self, x: Float[Array, "rows columns"], fill: float) -> Float[Array, "rows columns"]:
        """Padding still sees padding here: the forward pass discards those queries at its end."""
        causal, segmented = self.problem.causal, self.problem.q_ids is not None

        def masked(x: Array) -> Array:
            if causal:
                x = jnp.where(jnp.greater_equal(*self._pair("at", x.shape)), x, fill)
            if (window := self.problem.window) is not None:
                q_at, kv_at = self._pair("at", x.shape)
                # Not `q_at - kv_at < window`, which with ALiBi spills registers.
                x = jnp.where(q_at - window < kv_at, x, fill)
            if segmented:
                x = jnp.where(jnp.equal(*self._pair("ids", x.shape)), x, fill)
            return x

        return lax.cond(self.needs_mask, masked, lambda x: x, x) if causal or segmented else x

    def by_query(self, name: str, shape: tuple[int, ...]) -> Array:
        return spread(vector(self.queries[name], self.q_axis), shape, self.q_axis)

    def _pair(self, name: str, shape: tuple[int, ...]) -> tuple[Array, Array]:
        kv_axis = 1 - self.q_axis
        by_key = spread(vector(self.keys[f"kv_{name}"], kv_axis), shape, kv_axis)
        return self.by_query(f"q_{name}", shape), by_key


def vector(ref: Ref, axis: int) -> Array:
    """Loads one number for each row (axis 0) or column (axis 1) of a tile."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis))


def spread(x: Array, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcast_in_dim(x, shape, [axis])
