"""The forward pass: a running softmax along each row of blocks."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from orthoattn.kernels.pallas_tpu.grid import Grid, Step
from orthoattn.kernels.pallas_tpu.logits import Block, Modifiers, Ref, dot
from orthoattn.kernels.pallas_tpu.plan import Plan, Tile

# Finite, so that a masked logit minus the maximum is minus infinity and never NaN.
_NO_MAXIMUM = -1e38


def forward(
    plan: Plan,
    q: Float[Array, "batch heads q_length size"],
    k: Float[Array, "batch kv_heads kv_length size"],
    v: Float[Array, "batch kv_heads kv_length size"],
    modifiers: Modifiers,
) -> tuple[Float[Array, "batch heads q_length size"], Float[Array, "batch heads 1 q_length"]]:
    """The output, and the base-2 log of each softmax's denominator: infinite for an empty row."""
    batch, heads, q_length, size = q.shape
    grid = Grid(plan, q, k)
    out, log_total = grid.call(
        _kernel,
        modifiers,
        inputs=[(q, grid.queries), (k, grid.keys), (v, grid.keys)],
        outputs=[
            (jax.ShapeDtypeStruct(q.shape, q.dtype), grid.queries),
            (jax.ShapeDtypeStruct((batch, heads, 1, q_length), jnp.float32), grid.query_row),
        ],
        scratch=[(1, plan.block_q), (1, plan.block_q), (size, plan.block_q)],
        name="orthoattn_forward",
        tiling=plan.sizes.forward,
        products=2,
    )
    return out, log_total


def _kernel(
    step: Step, inputs: Sequence[Ref], outputs: Sequence[Ref], scratch: Sequence[Ref]
) -> None:
    q_ref, k_ref, v_ref = inputs
    out_ref, log_total_ref = outputs
    maximum_ref, total_ref, sum_ref = scratch

    @pl.when(step.starts_row)
    def start_row() -> None:
        maximum_ref[...] = jnp.full(maximum_ref.shape, _NO_MAXIMUM, jnp.float32)
        total_ref[...] = jnp.zeros(total_ref.shape, jnp.float32)
        sum_ref[...] = jnp.zeros(sum_ref.shape, jnp.float32)

    @step.if_visible
    def accumulate(block: Block) -> None:
        def start(tile: Tile) -> Array:
            return block.logits(tile, k_ref[tile.keys], q_ref[tile.queries])

        v_t = v_ref[...].T
        for (keys, queries), logits in block.tiles(step.plan.sizes.forward, start):
            old_maximum = maximum_ref[:, queries]
            maximum = jnp.maximum(old_maximum, logits.max(axis=0, keepdims=True))
            weights, decay = jnp.exp2(logits - maximum), jnp.exp2(old_maximum - maximum)
            maximum_ref[:, queries] = maximum
            total = weights.sum(axis=0, keepdims=True)
            total_ref[:, queries] = decay * total_ref[:, queries] + total
            values = dot(v_t[:, keys], weights.astype(v_t.dtype))
            sum_ref[:, queries] = decay * sum_ref[:, queries] + values

    @pl.when(step.ends_row)
    def end_row() -> None:
        total = total_ref[...]
        empty = total == 0
        if step.refs.q_ids is not None:
            # Dropping padded queries once a row is cheaper than masking each of their logits.
            empty |= step.refs.q_ids[...] == 0
        out_ref[...] = (sum_ref[...] * jnp.where(empty, 0, 1 / total)).astype(out_ref.dtype).T
        log_total_ref[...] = jnp.where(empty, jnp.inf, maximum_ref[...] + jnp.log2(total))
