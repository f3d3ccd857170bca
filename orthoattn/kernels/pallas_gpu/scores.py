"""What the three kernels share: the problem, a block's span of tiles, and bias and masks."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from orthoattn.kernels.pallas_gpu import schedule
from orthoattn.kernels.pallas_gpu.pipeline import Index, Ref, plgpu


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """All of a call but q, k and v, whose lengths are multiples of `schedule.BLOCK`."""

    q_ids: Int[Array, "batch q_length"] | None
    kv_ids: Int[Array, "batch kv_length"] | None
    slopes: Float[Array, "heads"] | None  # Over `scale`: in the units of q kᵀ.
    scale: float = dataclasses.field(metadata={"static": True})  # Positive.
    causal: bool = dataclasses.field(metadata={"static": True})
    offset: int = dataclasses.field(metadata={"static": True})  # The first query's position.
    interpret: bool = dataclasses.field(metadata={"static": True})

    @property
    def gain(self) -> float:
        """Turns q kᵀ into a power of two, in the multiply-add that subtracts the maximum."""
        return self.scale * math.log2(math.e)

    def spans(self, q: Array, k: Array, tile: int, *, of_keys: bool = False) -> Array:
        """The `Span` of each block of queries, or of keys."""
        some, every = schedule.classify(
            (q.shape[1], k.shape[1]),
            (tile, schedule.BLOCK) if of_keys else (schedule.BLOCK, tile),
            None if self.q_ids is None or self.kv_ids is None else (self.q_ids, self.kv_ids),
            self.offset if self.causal else None,
        )
        spans = schedule.spans(some.mT, every.mT) if of_keys else schedule.spans(some, every)
        return jnp.broadcast_to(spans, (q.shape[0], *spans.shape[1:]))


class Span(NamedTuple):
    """One row of `schedule.spans`. All warpgroups read the same, so they agree on the steps."""

    first: Array
    count: Array
    clear_start: Array
    clear_stop: Array

    @classmethod
    def read(cls, spans: Ref, batch: Array, block: Array) -> "Span":
        return cls(*(spans[batch, block, i] for i in range(4)))

    def needs_mask(self, tile: Array) -> Array:
        return (tile < self.clear_start) | (tile >= self.clear_stop)


def adjust(
    problem: Problem,
    scores: Float[Array, "rows columns"],
    *,
    q_axis: int,
    distance: Index,
    slope: Array | None,
    needs_mask: Array,
    ids: tuple[Ref | None, Ref | None],
) -> Float[Array, "rows columns"]:
    """Adds ALiBi to a tile of q kᵀ (or, with `q_axis=1`, its transpose) and masks it with -inf.

    `distance` is the first query's index minus the first key's; `ids` are the rows' and columns'.
    Padding is not hidden from padding here: the forward pass discards those queries at its end.
    """
    shape, distance = scores.shape, distance + problem.offset

    def iota(axis: int) -> Array:
        return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)

    def mask(scores: Array) -> Array:
        if problem.causal:
            scores = jnp.where(iota(q_axis) + distance >= iota(1 - q_axis), scores, -jnp.inf)
        if ids[0] is not None:
            same = spread(vector(ids[0], 0), shape, 0) == spread(vector(ids[1], 1), shape, 1)
            scores = jnp.where(same, scores, -jnp.inf)
        return scores

    if slope is not None:
        # Only the rows' term varies, so that no step converts a whole tile from integers.
        rows = iota(0) + (distance if q_axis == 0 else -distance)
        scores -= slope * jnp.abs(rows.astype(jnp.float32) - iota(1).astype(jnp.float32))
    if not problem.causal and ids[0] is None:
        return scores
    return lax.cond(needs_mask, mask, lambda scores: scores, scores)


def vector(ref: Ref, axis: int) -> Array:
    """Loads one number for each row (axis 0) or column (axis 1) of a tile."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1 - axis))


def spread(x: Array, shape: tuple[int, ...], axis: int) -> Array:
    return lax.broadcast_in_dim(x, shape, [axis])
